import importlib
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnres_fx.passes.graph import op_name
from attnres_fx.passes.norms import match_norm
from tests.graphs import aten_graph, dynamo_graph, export_graph, recorded_graph

D, EPS = 6, 1e-2


class Spelled(nn.Module):
    """`spelling(x, weight, bias, eps)` of a tensor that also has another user."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.eps = spelling, EPS
        self.weight, self.bias = nn.Parameter(torch.randn(D)), nn.Parameter(torch.randn(D))

    def forward(self, x):
        x = x.sin()
        return self.spelling(x, self.weight, self.bias, self.eps), x


def norm_in(gm):
    return match_norm(next(node for node in gm.graph.nodes if op_name(node) == "sin"))


def rms(x, eps, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def by_var_mean(x, w, b, eps):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) / (variance + eps).sqrt() * w + b


def by_deviation(x, w, b, eps):
    x = x.float() - x.float().mean(-1)[..., None]
    return b + w * (x * (eps + (x * x).mean(2, True)) ** -0.5)


# Each with (centered, eps, weight offset or None, has a bias).
NORMS = {
    "rms_op": (lambda x, w, b, e: F.rms_norm(x, (D,), w, e), (False, EPS, 0, False)),
    "layer_op": (lambda x, w, b, e: F.layer_norm(x, (D,), w, b, e), (True, EPS, 0, True)),
    "layer_op_offset": (lambda x, w, b, e: F.layer_norm(x, (D,), w + 1), (True, 1e-5, 1, False)),
    "gain_after_op": (lambda x, w, b, e: F.layer_norm(x, (D,), eps=e) * w + b, (True, EPS, 0, True)),
    "no_gain": (lambda x, w, b, e: rms(x, e), (False, EPS, None, False)),
    "casts": (lambda x, w, b, e: (rms(x.double(), e) * (1 + w.double())).type_as(x), (False, EPS, 1, False)),
    "gain_first": (
        lambda x, w, b, e: w * x / torch.sqrt(x.square().sum(-1, keepdim=True) / x.shape[-1] + e),
        (False, EPS, 0, False),
    ),
    "length": (lambda x, w, b, e: x / x.norm(dim=-1, keepdim=True) * D**0.5, (False, 0, None, False)),
    "in_place": (
        lambda x, w, b, e: (x * (x * x).mean(-1, True).add_(e).rsqrt_()).mul_(w),
        (False, EPS, 0, False),
    ),
    "var": (
        lambda x, w, b, e: (x - x.mean(-1, True)) * (1 / (x.var(-1, False, True) + e).sqrt()),
        (True, EPS, None, False),
    ),
    "deviation": (by_deviation, (True, EPS, 0, True)),
}


def statistic_escapes(x, w, b, eps):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    return x * scale, scale


def interrupted_by(action):
    def spelling(x, w, b, eps):
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        action(x[0])
        return x * scale

    return spelling


def statistic_without_gradient(x, w, b, eps):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    return x * scale


@torch.library.custom_op("test_norms::rms_norm", mutates_args=())
def namesake(x: torch.Tensor, shape: list[int], weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, shape, 1 + weight, eps)


namesake.register_fake(lambda x, *_: torch.empty_like(x))

NOT_NORMS = {
    "other_axis": lambda x, w, b, e: rms(x, e, 1),
    "two_axes": lambda x, w, b, e: F.layer_norm(x, (D, D)),
    "transposed": lambda x, w, b, e: F.rms_norm(x.transpose(1, 2), (D,)),
    "groups": lambda x, w, b, e: rms(x.unflatten(-1, (2, 3)), e).flatten(-2),
    "misaligned": lambda x, w, b, e: x * torch.rsqrt(x.pow(2).mean(-1) + e),
    "l2": lambda x, w, b, e: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + e),
    "eps_outside": lambda x, w, b, e: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + e),
    "unbiased": lambda x, w, b, e: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + e),
    "half_centered": lambda x, w, b, e: x * torch.rsqrt(x.var(-1, False, True) + e),
    "absolute": lambda x, w, b, e: x.square().sqrt() * torch.rsqrt(x.pow(2).mean(-1, True) + e),
    "gain_before": lambda x, w, b, e: rms(x * w, e),
    "alpha": lambda x, w, b, e: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, True), e, alpha=2)),
    "detached": lambda x, w, b, e: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + e),
    "rounded": lambda x, w, b, e: rms(x.to(torch.int32).float(), e),
    "shuffled": lambda x, w, b, e: rms(x[..., [1, 0, 2, 3, 4, 5]], e),
    "computed_gain": lambda x, w, b, e: F.rms_norm(x, (D,), w.exp(), e),
    "namesake": lambda x, w, b, e: namesake(x, [D], w, e),
    "statistic_escapes": statistic_escapes,
    "input_changes": interrupted_by(lambda row: row.add_(1)),
    "input_changes_by_operator": interrupted_by(lambda row: operator.ipow(row, 2)),
    "input_changes_by_flag": interrupted_by(lambda row: F.relu(row, True)),
    "statistic_without_gradient": statistic_without_gradient,
}


def dynamic_graph(module, inputs):
    return dynamo_graph(module, inputs, dynamic=True)


def assert_matches(gm, expected):
    norm = norm_in(gm)
    offset = None if norm.weight is None else norm.weight_offset
    assert (norm.centered, norm.eps, offset, norm.bias is not None) == expected
    assert any(user.op == "output" for user in norm.output.users)
    assert all(user in norm.nodes for node in norm.nodes - {norm.output} for user in node.users)


@pytest.mark.parametrize("capture", [recorded_graph, dynamo_graph, dynamic_graph, export_graph])
@pytest.mark.parametrize("name", NORMS)
def test_spellings(name, capture):
    spelling, expected = NORMS[name]
    assert_matches(capture(Spelled(spelling), [torch.randn(2, 3, D)]), expected)


@pytest.mark.parametrize("capture", [dynamo_graph, aten_graph])
@pytest.mark.parametrize("spelling", [by_var_mean, NORMS["layer_op"][0]])
def test_ops_that_return_tuples(spelling, capture):
    assert_matches(capture(Spelled(spelling), [torch.randn(1, 1, D)]), (True, EPS, 0, True))


@pytest.mark.parametrize("name", NOT_NORMS)
def test_other_mathematics_is_not_a_norm(name):
    # All sizes are equal, so that shapes cannot tell the axes apart.
    assert norm_in(dynamo_graph(Spelled(NOT_NORMS[name]), [torch.randn(D, D, D)])) is None


@pytest.mark.parametrize(
    "tail", [lambda y, w: y * w[:, None], lambda y, w: y * 2, lambda y, w: y * w.exp(), lambda y, w: y - w]
)
def test_match_ends_before_what_is_not_a_gain(tail):
    norm = norm_in(recorded_graph(Spelled(lambda x, w, b, e: tail(rms(x, e), w)), [torch.randn(D, D, D)]))
    assert (norm.weight, norm.bias, len(norm.nodes)) == (None, None, 5)


@pytest.mark.parametrize("function", [operator.and_, operator.or_, operator.is_])
def test_logical_operators_are_not_taken_for_writes(function):
    gm = recorded_graph(Spelled(NORMS["rms_op"][0]), [torch.randn(2, D)])
    source = next(node for node in gm.graph.nodes if op_name(node) == "sin")
    with gm.graph.inserting_after(source):
        flag = gm.graph.placeholder("flag")
    with gm.graph.inserting_after(flag):
        gm.graph.call_function(function, (flag, flag))
    assert match_norm(source)


def test_a_changed_symbolic_eps_recompiles():
    seen = []

    def backend(gm, _):
        seen.append(norm_in(gm).eps)
        return gm

    module = Spelled(NORMS["casts"][0])
    compiled = torch.compile(module, backend=backend, dynamic=True)
    for module.eps, tokens in ((0.25, 3), (0.25, 4), (0.5, 4)):
        compiled(torch.randn(2, tokens, D))
    assert seen == [0.25, 0.5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_default_eps_is_torchs(dtype):
    x = (1e-8 if dtype == torch.float64 else 1e-4) * torch.randn(2, D, dtype=dtype)
    norm = norm_in(recorded_graph(Spelled(lambda x, w, b, e: F.rms_norm(x, (D,))), [x]))
    torch.testing.assert_close(F.rms_norm(x, (D,), eps=norm.eps), F.rms_norm(x, (D,)))


LIBRARY_NORMS = [
    "llama.LlamaRMSNorm",
    "gemma.GemmaRMSNorm",
    "gemma3n.Gemma3nRMSNorm",
    "t5.T5LayerNorm",
    "cohere.CohereLayerNorm",
    "deberta.DebertaLayerNorm",
    "olmo.OlmoLayerNorm",
    "olmo2.Olmo2RMSNorm",
    "llama4.Llama4TextRMSNorm",
    "nemotron.NemotronLayerNorm1P",
    "timm.LayerNorm",
    "timm.LayerNormFp32",
    "timm.RmsNorm",
    "timm.RmsNormFp32",
]


@pytest.mark.parametrize("path", LIBRARY_NORMS)
def test_library_norms_compute_what_the_match_says(path):
    family, name = path.split(".")
    source = "timm.layers" if family == "timm" else f"transformers.models.{family}.modeling_{family}"
    module = getattr(importlib.import_module(source), name)(D)
    parameters = {name: nn.init.normal_(parameter) for name, parameter in module.named_parameters()}
    x = 0.003 * torch.randn(2, 3, D)  # small, so that eps matters

    norm = norm_in(recorded_graph(lambda x: module(x.sin()), [x]))

    expected = (F.layer_norm if norm.centered else F.rms_norm)(x.sin(), (D,), eps=norm.eps)
    if norm.weight is not None:
        expected = expected * (parameters["weight"] + norm.weight_offset)
    if norm.bias is not None:
        expected = expected + parameters["bias"]
    torch.testing.assert_close(module(x.sin()), expected)
