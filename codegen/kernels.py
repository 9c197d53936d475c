"""The plans as opaque ops, which autograd and the partitioner leave whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen import cpu, mix_plan, read_plan, score_plan, softmax_plan
from attnres_fx.codegen.launch import Runner, TritonRunner

_LIBRARY = torch.library.Library("attnres", "FRAGMENT")
PLANS: dict[Any, Callable[..., Any]] = {}

_PARAMETERS = "Tensor? far, Tensor? far_lse, Tensor query, Tensor? gain, Tensor? weight, Tensor? bias"
_SPEC = (
    "float eps, float scale, ScalarType? summed, ScalarType? raw, ScalarType? normed, "
    "bool centered, float norm_eps, float weight_offset"
)


def _dense(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


def stream_of(arguments: Sequence[Any]) -> Any:
    return (arguments[0] or arguments[1])[0]  # a read may have addends and no other source


def run_plan(runner: Callable[[torch.device], Runner], plan: Callable[..., Any], *arguments: Any) -> Any:
    dense = [list(map(_dense, value)) if isinstance(value, list) else _dense(value) for value in arguments]
    return plan(runner(stream_of(arguments).device), *dense)


def _define(plan: Callable[..., Any], schema: str) -> Any:
    name = plan.__name__
    _LIBRARY.define(name + schema, tags=torch.Tag.flexible_layout)
    _LIBRARY.impl(name, functools.partial(run_plan, TritonRunner, plan), "CUDA")
    _LIBRARY.impl(name, getattr(cpu, name), "CPU")
    torch.library.register_fake(f"attnres::{name}", functools.partial(run_plan, Runner, plan), lib=_LIBRARY)
    op = getattr(torch.ops.attnres, name).default
    PLANS[op] = plan
    return op


read_forward = _define(
    read_plan.read_forward,
    f"(Tensor[] sources, Tensor[] addends, {_PARAMETERS}, bool keep_stats, {_SPEC})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
)
read_backward = _define(
    read_plan.read_backward,
    f"(Tensor[] sources, {_PARAMETERS}, Tensor stats, Tensor? d_raw, Tensor[] d_normed, Tensor?[] d_later, "
    f"ScalarType? narrow, {_SPEC})"
    " -> (Tensor[], Tensor?, Tensor?, Tensor?, Tensor, Tensor?, Tensor?, Tensor?)",
)
mix_forward = _define(mix_plan.mix_forward, "(Tensor[] sources, Tensor weights) -> Tensor[]")
mix_backward = _define(
    mix_plan.mix_backward,
    "(Tensor[] sources, Tensor weights, Tensor[] d_fars, Tensor?[] d_later) -> (Tensor[], Tensor)",
)
softmax_forward = _define(softmax_plan.softmax_forward, "(Tensor[] scores) -> (Tensor, Tensor[])")
softmax_backward = _define(
    softmax_plan.softmax_backward, "(Tensor[] d_lses, Tensor weights, Tensor d_weights) -> Tensor"
)
score_forward = _define(
    score_plan.score_forward,
    "(Tensor[] sources, Tensor[] terms, int[] sizes, float eps) -> (Tensor[], Tensor)",
)
score_backward = _define(
    score_plan.score_backward,
    "(Tensor[] sources, Tensor directions, Tensor[] scores, Tensor rstds, Tensor[] d_scores, "
    "Tensor[] d_later) -> (Tensor[], Tensor)",
)
