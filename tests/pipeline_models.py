"""Models for the pipeline tests, and a way to run a function on several ranks."""

import datetime
import functools
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import attnres_fx
from tests import reference

VOCAB, WIDTH, TOKENS, BATCH = 11, 16, 6, 2
STREAM_BYTES = BATCH * TOKENS * WIDTH * 8
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Sublayer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)
        self.query = nn.Parameter(torch.randn(width))
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(width))

    def forward(self, x, mask):
        update = self.dropout(self.down(self.up(self.norm(x)).tanh()))
        return update if mask is None else update * mask


class Net(nn.Module):
    """AttnRes by hand. With `read=reference.read` nothing in it uses the package."""

    def __init__(self, writes=8, block_size=3, *, tied=False, dropout=0.0, vocab=VOCAB, read=attnres_fx.read):
        super().__init__()
        self.block_size, self.read = block_size, read
        self.embed = nn.Embedding(vocab, WIDTH)
        self.layers = nn.ModuleList(Sublayer(WIDTH, dropout) for _ in range(writes))
        self.head = nn.Linear(WIDTH, vocab, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        sources, mask = [x], None if mask is None else mask.unsqueeze(-1).to(x.dtype)
        for index, layer in enumerate(self.layers):
            update = layer(x, mask)
            sources.append(sources.pop() + update if index % self.block_size else update)
            x = self.read(sources, layer.query, layer.gain)
        return self.head(x)


def twins(*args, cls=Net, **options):
    """A float64 model, and one with the same weights that computes the reference read."""
    models = []
    for read in (attnres_fx.read, reference.read):
        torch.manual_seed(0)
        models.append(cls(*args, read=read, **options).double())
    return models


def llama(layers=4, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": VOCAB}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **options))


def tokens(microbatches=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCAB, (microbatches * BATCH, TOKENS), generator=generator)


def loss_fn(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def parameters_of(stages):
    return [parameter for stage in stages for parameter in stage.submod.parameters()]


def assert_gradients_match(modules, whole, tolerance=1e-10):
    for module in modules:
        for name, parameter in module.named_parameters():
            actual, expected = parameter.grad, whole.get_parameter(name).grad
            assert (actual is None) == (expected is None), name
            if actual is not None:
                actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
                assert reference.relative_error(actual, expected) < tolerance, name


def join(rank, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    address, timeout = (Path(folder) / "rendezvous").as_uri(), datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", address, timeout, ranks, rank)


def _run_rank(rank, ranks, folder, function, kwargs):
    torch.set_num_threads(1)
    join(rank, ranks, folder)
    function(**kwargs)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(ranks):
    """Makes a test run in that many processes, forked from a server that has paid for the imports."""

    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            if dist.is_initialized() and multiprocessing.parent_process():
                return function(**kwargs)
            multiprocessing.set_forkserver_preload(["tests.pipeline_preload"])
            with tempfile.TemporaryDirectory() as folder:
                arguments = (ranks, folder, test, kwargs)
                torch.multiprocessing.start_processes(_run_rank, arguments, ranks, start_method="forkserver")

        return test

    return decorate
