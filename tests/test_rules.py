"""The baseline rules against their equations and against other packages, on equal weights.

A package's module holds the read before a sublayer and the write after it, so its weights go to two
neighbouring rules.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from attnres_fx.rules import RULES, Site

WIDTH, STREAMS, EPS = 16, 4, 1e-12
BASELINES = sorted(RULES.keys() - {"attnres"})


def build(name, writes=3):
    return nn.ModuleList(RULES[name](Site(i, writes, WIDTH, 1, "sum", EPS)) for i in range(writes))


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def assign(module, **values):
    for name, value in values.items():
        parameter = module.get_parameter(name)
        parameter.data = value.detach().reshape(parameter.shape).clone()


def sublayer(rules, streams):
    """The streams after a sublayer that sits between two rules, and the read after it."""
    read = rules[0].read((streams,))
    output, (streams,) = rules[1](read.sin(), read, (streams,))
    return streams, output


def assert_same(ours, theirs, streams):
    probes = [torch.randn_like(tensor) for tensor in ours]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(outputs, streams, probes) for outputs in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.fixture
def streams():
    return torch.randn(2, 5, STREAMS, WIDTH, requires_grad=True)


def test_highway_follows_its_equation():
    rule = randomised(build("highway")[0]).double()
    h, f = torch.randn(2, 3, WIDTH, dtype=torch.float64)
    g = 1 / (1 + torch.exp(-(h @ rule.weight.T + rule.bias)))
    torch.testing.assert_close(rule(f, h, ())[0], (1 - g) * h + g * f)


def test_hc_matches_hyper_connections(streams):
    package = pytest.importorskip("hyper_connections.hyper_connections")
    theirs, rules = randomised(package.HyperConnections(STREAMS, dim=WIDTH)), build("hc", 2)
    static, dynamic, scale = theirs.static_alpha, theirs.dynamic_alpha_fn.T, theirs.dynamic_alpha_scale
    norm = 1 + theirs.norm.gamma
    assign(rules[0].reading, static=static[:, 0], dynamic=dynamic[0], scale=scale)
    assign(rules[0], read_norm=norm)
    assign(rules[1].mixing, static=static[:, 1:], dynamic=dynamic[1:], scale=scale)
    assign(
        rules[1].writing,
        static=theirs.static_beta,
        dynamic=theirs.dynamic_beta_fn,
        scale=theirs.dynamic_beta_scale,
    )
    assign(rules[1], write_norm=norm)

    read, write = theirs(streams.transpose(1, 2).flatten(0, 1))  # it keeps the streams in the batch
    after = write(read.sin())
    _, reduce = package.get_expand_reduce_stream_functions(STREAMS)
    expected = after.unflatten(0, (-1, STREAMS)).transpose(1, 2), reduce(after)
    assert_same(sublayer(rules, streams), expected, streams)


def test_mhc_matches_deepseek_v4(streams):
    package = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = SimpleNamespace(
        hc_mult=STREAMS, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=EPS, hidden_size=WIDTH
    )
    theirs, head = (
        randomised(package.DeepseekV4HyperConnection(config)),
        randomised(package.DeepseekV4HyperHead(config)),
    )
    rules, sizes = build("mhc", 2), [STREAMS, STREAMS, STREAMS**2]
    parts = rules[0].reading, rules[1].writing, rules[1].mixing
    for part, weight, bias, scale in zip(
        parts, theirs.fn.split(sizes), theirs.base.split(sizes), theirs.scale, strict=True
    ):
        assign(part, weight=weight, bias=bias, scale=scale)
    assign(rules[1].reading, weight=head.hc_fn, bias=head.hc_base, scale=head.hc_scale)

    gates, matrix, read = theirs(streams)
    after = torch.einsum("btn,btd->btnd", gates, read.sin()) + matrix.mT @ streams
    assert_same(sublayer(rules, streams), (after, head(after)), streams)


def test_gated_residual_matches_qwen4_exp(streams):
    package = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config = SimpleNamespace(hc_count=STREAMS, hc_lowrank=WIDTH // 8, rms_norm_eps=EPS, hidden_size=WIDTH)
    theirs, head = (randomised(package.Qwen4ExpTextGatedResidual(config, writes)) for writes in (True, False))
    rules = build("gated_residual", 2)
    for rule, module in zip(rules, (theirs, head), strict=True):
        down, up = module.input_mix_weight_down.weight, module.input_mix_weight_up.weight
        assign(rule, read_norm=1 + module.hc_norm.weight, down=down, up=up)
    assign(rules[1], write_norm=1 + theirs.hc_norm.weight, writing=theirs.block_inject_weight.weight)

    read, _, gates = theirs(streams.flatten(-2))
    after = streams + torch.einsum("btn,btd->btnd", gates, read.sin())
    assert_same(sublayer(rules, streams), (after, head(after.flatten(-2))), streams)


def run(rules, embedding, update_dtype=None):
    read, state = embedding, ()
    for rule in rules:
        read, state = rule(read.sin().to(update_dtype or read.dtype), read, state)
    return read


def test_hc_starts_as_copies_of_the_plain_stream():
    plain = embedding = torch.randn(3, WIDTH)
    for _ in range(6):
        plain = plain + plain.sin()
    torch.testing.assert_close(run(build("hc", 6), embedding), STREAMS * plain)


@pytest.mark.parametrize("name", BASELINES)
def test_every_parameter_is_initialised_and_used(name):
    with torch.device("meta"):
        rules = build(name)
    rules.to_empty(device="cpu")
    for rule in rules:
        for parameter in rule.parameters():
            nn.init.constant_(parameter, torch.nan)
        rule.reset_parameters()
    run(rules, torch.randn(3, WIDTH)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in rules.parameters())


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize(
    ("parameters", "stream", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.float32, True),
    ],
)
def test_low_precision_follows_fp32(name, parameters, stream, autocast):
    rules, embedding = build(name), torch.randn(3, WIDTH)
    expected = run(rules, embedding)
    with torch.autocast("cpu", enabled=autocast):
        read = run(rules.to(parameters), embedding.to(stream), torch.bfloat16)
    assert read.dtype == stream
    assert (read - expected).norm() < 0.03 * expected.norm()
