"""A kernel launch as data. A plan makes launches; a `Runner` runs them, lowers them or only allocates."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from attnres_fx.internals.inductor import has_triton, load_module

Buffer = Any  # a contiguous tensor, or Inductor's stand-in for one: it has `shape` and `dtype`
Size = Any  # an int, a SymInt or a SymPy expression

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DOT_ROWS = 16  # the least that `tl.dot` takes
H100_PROCESSORS = 132
MANY_TOKENS = 16_384  # what launch settings assume of a token count that is not known when compiling

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["each"] = lambda pattern, indices: [pattern.format(index) for index in indices]
_KERNELS: dict[tuple[str, ...], Any] = {}


@dataclass(frozen=True)
class Launch:
    """`programs` instances of the kernel that `<template>.jinja` gives for these arguments and settings."""

    template: str
    programs: Size
    arguments: Mapping[str, Any]
    settings: Mapping[str, Any]
    warps: int
    stages: int = 1

    @property
    def name(self) -> str:
        return f"attnres_{self.template}"

    @property
    def source(self) -> str:
        template = _TEMPLATES.get_template(f"{self.template}.jinja")
        return template.render(name=self.name, arguments=list(self.arguments), **self.settings) + "\n"

    @functools.cached_property
    def kernel(self) -> Any:
        key = self.template, *self.arguments, repr(self.settings)  # rendering takes longer than a launch
        if key not in _KERNELS:
            _KERNELS[key] = _load(self.source, self.name)
        return _KERNELS[key]

    def run(self, device: torch.device, programs: int, values: Iterable[Any]) -> None:
        """Launch the kernel now, with `values` in the order of `arguments`."""
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            self.kernel[(programs,)](*values, num_warps=self.warps, num_stages=self.stages)

    @property
    def bytes_moved(self) -> int:
        """A kernel loads or stores each of its buffers once."""
        buffers = (value for value in self.arguments.values() if isinstance(value, torch.Tensor))
        return sum(buffer.numel() * buffer.dtype.itemsize for buffer in buffers)


@functools.cache
def _load(source: str, name: str) -> Any:
    return getattr(load_module(source), name)


class Runner:
    """Allocates a plan's outputs and only reports its launches, which is what a fake tensor needs."""

    def __init__(self, device: torch.device, report: Callable[[Launch], object] = id) -> None:
        self.device, self._report = device, report

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def like(self, buffer: Buffer | None, dtype: torch.dtype | None = None) -> Buffer | None:
        return None if buffer is None else self.empty(buffer.shape, dtype or buffer.dtype)

    def aligned(self, buffers: Sequence[Buffer | None]) -> list[Buffer]:
        """The buffers, each copied unless it starts at a multiple of 16 bytes."""
        return [buffer if buffer is None else self._align(buffer) for buffer in buffers]

    def _align(self, buffer: Buffer) -> Buffer:
        return buffer

    def launch(self, launch: Launch) -> None:
        self._report(launch)

    def ceil_div(self, size: Size, divisor: int) -> Size:
        return (size + divisor - 1) // divisor

    def expected(self, tokens: Size) -> int:
        """The count to tune for. Adds no guard, so it costs no recompilation."""
        return tokens if isinstance(tokens, int) else MANY_TOKENS

    @property
    def processors(self) -> int:
        if self.device.type == "cuda" and torch.cuda.is_available():
            return torch.cuda.get_device_properties(self.device).multi_processor_count
        return H100_PROCESSORS


class TritonRunner(Runner):
    def _align(self, buffer: Buffer) -> Buffer:
        return buffer.clone() if buffer.data_ptr() % 16 else buffer

    def launch(self, launch: Launch) -> None:
        launch.run(self.device, launch.programs, launch.arguments.values())


@functools.cache
def runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    return has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


def rows_and_width(buffer: Buffer) -> tuple[Size, int]:
    return math.prod(buffer.shape[:-1]), int(buffer.shape[-1])


def power_of_two(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()


def dot_rows(count: int) -> int:
    """The least side of a `tl.dot` tile that holds `count`."""
    return max(power_of_two(count), DOT_ROWS)


def numbered(prefix: str, buffers: Sequence[Buffer | None]) -> dict[str, Buffer]:
    """One pointer argument for each buffer, so that nothing is stacked."""
    return {f"{prefix}{index}": buffer for index, buffer in enumerate(buffers) if buffer is not None}


def present(**buffers: Buffer | None) -> dict[str, Buffer]:
    """A kernel has no argument, and no code, for what is absent."""
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}


def sum_shares(run: Runner, shares: Sequence[Buffer], totals: Sequence[Buffer]) -> None:
    """Add up the programs' shares of a gradient in a fixed order, which atomics would not keep."""
    rows, columns = int(shares[0].shape[0]), int(math.prod(totals[0].shape))
    tile_rows = min(power_of_two(rows), 256)
    tile_columns = 4096 // tile_rows
    settings = dict(
        count=len(shares), rows=rows, columns=columns, tile_rows=tile_rows, tile_columns=tile_columns
    )
    arguments = numbered("share", shares) | numbered("total", totals)
    run.launch(Launch("sum_shares", -(-columns // tile_columns), arguments, settings, warps=4))
