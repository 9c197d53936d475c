"""Runs the plans on the CPU: the reads and mixes in C++ that Inductor builds once, the scores as matmuls."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from attnres_fx.codegen.launch import Launch, Runner
from attnres_fx.internals.inductor import load_library
from attnres_fx.ops import wide_dtype, without_autocast

_NUMBER, _KINDS = 1, {torch.float32: 2, torch.float64: 3, torch.bfloat16: 4, torch.float16: 5}
_VALUE = struct.Struct("qQd")  # kind, address and number: `Value` in cpu_kernels.cpp
_GRAIN = 1 << 15  # elements that are worth a thread


@functools.cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_name("cpu_kernels.cpp").read_text()
    return load_library(f"// Built for {torch.backends.cpu.get_cpu_capability()}.\n{source}")


class CpuRunner(Runner):
    def launch(self, launch: Launch) -> None:
        named = {**launch.settings, **launch.arguments, "programs": launch.programs}
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        numbers = {name: value for name, value in named.items() if isinstance(value, int | float)}
        values = [_VALUE.pack(_KINDS[tensor.dtype], tensor.data_ptr(), 0) for tensor in tensors.values()]
        values += [_VALUE.pack(_NUMBER, 0, number) for number in numbers.values()]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors.values())
        threads = min(self.processors, 1 + next(iter(tensors.values())).numel() // _GRAIN)
        kernel = getattr(_library(), launch.name)
        kernel(" ".join([*tensors, *numbers]).encode(), b"".join(values), is_double, threads)

    @property
    def processors(self) -> int:
        return torch.get_num_threads()


def score_forward(sources: Sequence[Tensor], terms: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    wide, width = wide_dtype(sources), sources[0].shape[-1]
    directions = torch.stack(list(terms)).sum(0, dtype=wide)
    dots, lengths = [], []
    with without_autocast(directions):
        for source in sources:
            value = source.to(wide).reshape(-1, width)
            dots.append(value @ directions.T)
            lengths.append(torch.linalg.vector_norm(value, dim=-1))
        rstds = (torch.stack(lengths).square() / width + eps).rsqrt()
        return torch.stack(dots) * rstds.unsqueeze(-1), rstds


def score_backward(
    sources: Sequence[Tensor], directions: Tensor, d_dots: Tensor, shrinks: Tensor, d_later: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    (reads, width), wide = directions.shape, directions.dtype
    d_sources, d_directions = [], directions.new_zeros(reads, width)
    for source, d_dot, shrink, later in zip(sources, d_dots.to(wide), shrinks, d_later, strict=True):
        value = source.to(wide).reshape(-1, width)
        d_value = torch.addcmul(later.reshape(-1, width), value, shrink.unsqueeze(-1), value=-1)
        d_sources.append(d_value.addmm_(d_dot, directions).view(source.shape).to(source.dtype).contiguous())
        d_directions.addmm_(d_dot.T, value)
    return d_sources, d_directions
