"""Inductor lowerings. On CUDA an op's plan emits Triton launches; on the CPU its formula becomes loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnres_fx.codegen import cpu
from attnres_fx.codegen.kernels import (
    PLANS,
    mix_backward,
    mix_forward,
    read_backward,
    read_forward,
    stream_of,
)
from attnres_fx.codegen.launch import MANY_TOKENS, Buffer, Launch, Runner, Size, rows_and_width
from attnres_fx.internals import lowering

LEAST_COMPILED = 1 << 15  # elements in a stream


class _InductorRunner(Runner):
    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer:
        return lowering.empty(shape, dtype, self.device)

    def _align(self, buffer: Buffer) -> Buffer:
        return lowering.aligned(buffer)

    def launch(self, launch: Launch) -> None:
        warps = [launch.warps]
        if lowering.is_autotuning():
            warps += [count for count in (launch.warps // 2, launch.warps * 2) if 1 <= count <= 16]
        lowering.launch(launch.kernel, launch.programs, launch.arguments, tuple(warps), launch.stages)

    def ceil_div(self, size: Size, divisor: int) -> Size:
        return lowering.ceil_div(size, divisor)

    def expected(self, tokens: Size) -> int:
        return _expected(tokens)


def _expected(tokens: Size) -> int:
    return MANY_TOKENS if getattr(tokens, "free_symbols", None) else int(tokens)


def _lower(op: Any, plan: Callable[..., Any], *arguments: Any) -> Any:
    device = lowering.device_of(arguments)
    if device.type == "cuda":
        return plan(_InductorRunner(device), *lowering.contiguous(arguments))
    if _needs_loops(op, stream_of(arguments)):
        return lowering.inline(getattr(cpu, plan.__name__), arguments)
    return lowering.call(op, arguments)


def _needs_loops(op: Any, stream: Buffer) -> bool:
    """Scores are matmuls already. Their softmax and a toy's backward pass are not worth compiling."""
    if op not in (read_forward, read_backward, mix_forward, mix_backward):
        return False
    tokens, width = rows_and_width(stream)
    toy = _expected(tokens) * width < LEAST_COMPILED
    return not (toy and lowering.is_training())


@functools.cache
def register_lowerings() -> None:
    for op, plan in PLANS.items():
        lowering.register(op, functools.partial(_lower, op, plan))
