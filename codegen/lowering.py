"""Inductor lowerings: each op's plan runs on Inductor's buffers and emits its Triton launches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnres_fx.codegen.kernels import PLANS
from attnres_fx.codegen.launch import MANY_TOKENS, Buffer, Launch, Runner, Size
from attnres_fx.internals import lowering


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
        return MANY_TOKENS if getattr(tokens, "free_symbols", None) else int(tokens)


def _lower(op: Any, plan: Callable[..., Any], *arguments: Any) -> Any:
    device = lowering.device_of(arguments)
    if device.type != "cuda":
        return lowering.call(op, arguments)
    return plan(_InductorRunner(device), *lowering.contiguous(arguments))


@functools.cache
def register_lowerings() -> None:
    for op, plan in PLANS.items():
        lowering.register(op, functools.partial(_lower, op, plan))
