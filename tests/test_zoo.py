"""Third-party architectures, against a reference that follows the stream by its values."""

import copy
import itertools
import re
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import attnres_fx
from attnres_fx import errors
from attnres_fx.applied import named_rules
from tests.models import depth_of, randomise
from tests.reference import relative_error
from tests.zoo import ZOO

PLAIN = [name for name, case in ZOO.items() if case.kind in ("pre_norm", "parallel", "raw_read")]
PLAIN.remove("timm_convnext")
REASONS = {
    "scaled_stream": r"scaled.* in module .*\.py:\d+",
    "edited_stream": r"edited.*\.py:\d+",
    "post_norm": "post_norm=True",
    "multi_stream": "several streams|edited|no residual chain",
    "native_attnres": "needs no apply",
    "not_transformer": "no residual chain",
    "raw_read": "not its last dimension",
}
# What each add on the stream is, in turn: a write, a part of the next write, or the input of a branch.
ADDS = {"cohere": "pw", "longcat_flash": "wwwpw", "zamba2": "wbww"}
# T5's sublayers (block.0.layer.0) and Swin's stages (which have blocks) start no chain.
FIRST_LAYER = re.compile(r"(^|\.)(layers|(?<!\d\.)layer|blocks|transformer_blocks|block|h)\.0$")


class HandRewrite(TorchFunctionMode):
    """Runs an untouched model as AttnRes: a write is an add with an operand equal to the stream."""

    def __init__(self, plain, rewritten, adds):
        super().__init__()
        self.rewritten, self.adds, self.chains = rewritten, itertools.cycle(adds), itertools.count()
        self.stream, self.parts = None, 0
        for path, module in plain.named_modules():
            if FIRST_LAYER.search(path) and not hasattr(module, "blocks"):
                module.register_forward_pre_hook(self.start, with_kwargs=True)

    def start(self, module, args, kwargs):
        self.stream = args[0] if args else kwargs["hidden_states"]
        self.stream = getattr(module, "pre_ln", torch.clone)(self.stream)  # RWKV's embedding norm
        self.depth = depth_of(self.rewritten, self.stream.double(), next(self.chains))

    def is_stream(self, value):
        if self.stream is None or not isinstance(value, torch.Tensor) or value.numel() != self.stream.numel():
            return False
        return value.shape[-1] == self.stream.shape[-1] and torch.equal(
            value.flatten(), self.stream.flatten().to(value)
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not torch.Tensor.add or not any(map(self.is_stream, args)):
            return result
        update = args[1] if self.is_stream(args[0]) else args[0]
        if getattr(update, "shape", None) != result.shape or (role := next(self.adds)) == "b":
            return result
        self.parts = self.parts + update.double().reshape(self.depth.embedding.shape)
        if role == "w":
            result, self.parts = self.depth(self.parts).to(result).reshape(result.shape), 0
        self.stream = None if len(self.depth.writes) == len(self.depth.queries) else result
        return result


@pytest.fixture(autouse=True)
def without_fla(monkeypatch):
    """Given fla, transformers 5.17 calls its Triton kernels on the CPU too."""
    monkeypatch.setitem(sys.modules, "fla", None)


def run(model, inputs):
    torch.manual_seed(0)
    output = model(**inputs)
    leaves = tree_leaves(dict(output) if hasattr(output, "keys") else output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def assert_same(actual, expected, tolerance):
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < tolerance


@pytest.mark.parametrize("name", PLAIN)
def test_plain_streams_are_rewritten(name):
    model, inputs = ZOO[name].build()
    for weight in model.parameters():
        if weight.abs().max() < 1e-4:  # a zero head or LayerScale would hide the reads
            torch.nn.init.normal_(weight, std=0.02)
    half = next(model.parameters()).itemsize == 2
    tolerance = 0.03 if half else 2e-5
    plain = copy.deepcopy(model)
    attnres_fx.apply(model, blocks=4 if name == "llama" else 2)
    writes = {rule.site.chain: rule.site.writes for _, rule in named_rules(model)}
    assert sorted(writes.values(), reverse=True) == ZOO[name].chains

    outputs = run(model, inputs)
    assert_same(outputs, run(plain, inputs), tolerance)
    outputs[0].sum().backward()
    assert name == "opt_layerdrop" or all(query.grad is not None for query in attnres_fx.queries(model))

    randomise(model.eval())
    inputs = ZOO[name].build(train=False)[1]
    with torch.no_grad():
        outputs, before = run(model, inputs), run(plain.eval(), inputs)
        with HandRewrite(plain, model, ADDS.get(name, "w")):
            assert_same(outputs, run(plain, inputs), tolerance)
    assert relative_error(outputs[0], before[0]) > tolerance


@pytest.mark.parametrize("name", [name for name in ZOO if name not in PLAIN])
def test_other_streams_are_refused(name):
    model, inputs = ZOO[name].build()
    with pytest.raises(errors.ChainError, match=REASONS[ZOO[name].kind]):
        attnres_fx.apply(model, inputs)
    assert not named_rules(model)


@pytest.mark.parametrize("name", [name for name, case in ZOO.items() if case.kind == "post_norm"])
def test_post_norm_streams_are_rewritten_on_request(name):
    model, inputs = ZOO[name].build()
    queries = attnres_fx.queries(randomise(attnres_fx.apply(model, post_norm=True, blocks=2)))
    run(model, inputs)[0].backward(torch.randn_like(run(model, inputs)[0]))
    assert len(queries) == sum(ZOO[name].chains) and all(query.grad.any() for query in queries)


def test_hidden_states_are_the_reads():
    model, inputs = ZOO["llama_hidden_states"].build(train=False)
    reads = []
    for _, rule in named_rules(randomise(attnres_fx.apply(model, inputs, blocks=2))):
        rule.register_forward_hook(lambda module, args, output: reads.append(output[0]))
    hidden = model(**inputs).hidden_states
    torch.testing.assert_close(list(hidden[1:]), [reads[1], reads[3], model.model.norm(reads[5])])
