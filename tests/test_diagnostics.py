import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnres_fx
from attnres_fx.diagnostics import diagnose, plain_twin
from attnres_fx.diagnostics.twin import unrewritten
from attnres_fx.rules import RULES
from tests import reference

WIDTH, WRITES, BLOCK = 12, 5, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    def __init__(self, checkpointing=None):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(WRITES))
        self.checkpointing = checkpointing

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, **self.checkpointing) if self.checkpointing else layer(x)
        return x


def inputs(tokens=7):
    return torch.randn(2, tokens, WIDTH, dtype=torch.float64, requires_grad=True)


def learned(checkpointing=None):
    model = attnres_fx.apply(Stack(checkpointing).double(), inputs(), block_size=BLOCK)
    for layer in model.layers:
        nn.init.normal_(layer.attnres_0.query, std=0.5)
        nn.init.normal_(layer.attnres_0.gain, 1, 0.3)
    return model


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def by_hand(model, x, plain=False):
    rules = [layer.attnres_0 for layer in model.layers]
    depth = reference.Depth(x, [rule.query for rule in rules], [rule.gain for rule in rules], BLOCK)
    outputs, streams, weights = [], [x], []
    for layer, rule in zip(model.layers, rules, strict=True):
        outputs.append(layer.branch(streams[-1]))
        streams.append(streams[-1] + outputs[-1] if plain else depth(outputs[-1]))
        sources = torch.stack([x, *(sum(outputs[i : i + BLOCK]) for i in range(0, len(outputs), BLOCK))])
        keys = rule.gain * sources / (sources.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        weights.append((keys @ rule.query).softmax(0).mean((1, 2)).tolist())
    gradients = torch.autograd.grad(streams[-1].sin().sum(), outputs)
    magnitudes = {"stream": streams[1:], "output": outputs, "gradient": gradients}
    return {name: list(map(rms, tensors)) for name, tensors in magnitudes.items()}, weights


def recorded(model, *batches):
    with diagnose(model) as depth:
        for x in batches:
            model(x).sin().sum().backward()
    (chain,) = depth.chains
    return chain


SAVE_MATMULS = functools.partial(
    create_selective_checkpoint_contexts,
    [torch.ops.aten.mm.default, torch.ops.aten.mv.default, torch.ops.aten.addmm.default],
)


@pytest.mark.parametrize(
    "checkpointing",
    [
        None,
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SAVE_MATMULS},
    ],
    ids=["plain", "reentrant", "non-reentrant", "selective"],
)
def test_record_matches_the_definition_over_unequal_batches(checkpointing):
    model, x = learned(checkpointing), inputs()
    magnitudes, weights = by_hand(model, x)
    chain = recorded(model, x[:, :2], x[:, 2:])
    assert chain.modules == [f"layers.{index}" for index in range(WRITES)]
    assert chain.weights == [pytest.approx(row) for row in weights]
    for name, expected in magnitudes.items():
        assert getattr(chain, name) == pytest.approx(expected)


def test_plain_twin_shows_plain_residuals_and_leaves_the_model_alone():
    model, x = learned(), inputs()
    before = model(x)
    model.forward = torch.compile(model.forward, backend="eager")
    twin = plain_twin(torch.compile(model, backend="eager"), x)
    chain = recorded(twin, x)
    for name, expected in by_hand(model, x, plain=True)[0].items():
        assert getattr(chain, name) == pytest.approx(expected)
    assert chain.weights == []
    assert all(weight.grad is None for weight in model.parameters())
    assert {w.data_ptr() for w in twin.parameters()} < {w.data_ptr() for w in model.parameters()}
    assert torch.equal(model(x), before)


def test_unrewritten_twin_is_the_original():
    model, x = Stack().double(), inputs()
    twin = unrewritten(attnres_fx.apply(copy.deepcopy(model), x, mix="mean"))
    assert list(map(type, twin.modules())) == list(map(type, model.modules()))
    assert [vars(part).keys() for part in twin.modules()] == [vars(part).keys() for part in model.modules()]
    assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_is_recorded_without_changing_its_result(rule):
    x = inputs()
    model = attnres_fx.apply(Stack().double(), x, rule=rule)
    with torch.no_grad(), diagnose(model) as depth:
        output = model(x)
    (chain,) = depth.chains
    assert torch.allclose(output, model(x))
    assert chain.stream[-1] == pytest.approx(rms(output))
    assert all(map(math.isnan, chain.gradient))


def test_compiled_model_is_recorded_and_pays_nothing_when_off():
    model, x = learned(), inputs()
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(step) or graph(*args)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    seen = []
    for step in range(1, 5):
        with diagnose(compiled, step=step, every=2) as depth:
            compiled(x)
        seen.append(len(depth.chains))
    assert (seen, runs, len(graphs)) == ([0, 1, 0, 1], [1, 3], 1)
    assert not any(module._forward_hooks for module in model.modules())


def test_an_error_in_the_block_removes_the_hooks():
    model = learned()
    with pytest.raises(ZeroDivisionError), diagnose(model):
        raise ZeroDivisionError
    assert not any(module._forward_hooks for module in model.modules())


def test_bad_arguments_name_the_fix():
    with pytest.raises(attnres_fx.AttnResError, match="plain_twin"), diagnose(Stack()):
        pass
    with pytest.raises(attnres_fx.AttnResError, match="every=0"), diagnose(learned(), every=0):
        pass


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model, x = learned(), inputs()
    with SummaryWriter(tmp_path) as writer, diagnose(model, writer=writer, step=30, every=10) as depth:
        model(x).sum().backward()
    events = EventAccumulator(str(tmp_path)).Reload()
    (scalar,) = events.Scalars("depth_0_gradient/write_003")
    assert (scalar.step, scalar.value) == (30, pytest.approx(depth.chains[0].gradient[2]))
    assert set(events.Tags()["images"]) == {"depth_0/mixing", "depth_0/magnitudes"}
