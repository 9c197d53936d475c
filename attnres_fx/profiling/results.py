"""What a profile found, as data and as tables."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from attnres_fx.diagnostics import ChainDepth
from attnres_fx.profiling.kernels import Kernel

Table = list[dict[str, str]]


@dataclass(frozen=True)
class Timing:
    name: str
    baseline: str  # the plain model that is run the same way
    seconds: float  # the median step
    fastest: float
    slowest: float
    warmup_seconds: float  # compiling included
    peak_bytes: int  # the weights, and the most that a step adds to them


@dataclass(frozen=True)
class Profile:
    title: str
    hardware: str
    bandwidth: float  # bytes a second, by a copy
    timings: list[Timing]
    kernels: list[Kernel]
    depth: list[ChainDepth]
    plain_depth: list[ChainDepth]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def timing_table(self) -> Table:
        by_name = {timing.name: timing for timing in self.timings}
        return [_timing_row(timing, by_name[timing.baseline]) for timing in self.timings]

    def kernel_table(self) -> Table:
        return [
            {
                "kernel": kernel.name,
                "calls": f"{kernel.calls:g}",
                "ms": f"{kernel.seconds * 1e3:.3f}",
                "MiB moved": f"{kernel.bytes_moved / 2**20:.1f}",
                "of bandwidth": f"{kernel.bytes_moved / kernel.seconds / self.bandwidth:.0%}",
            }
            for kernel in self.kernels
        ]

    def kernel_note(self) -> str:
        if not self.kernels:
            return "No fused kernel was seen: the step ran no read compiled, or replayed a CUDA graph."
        return (
            f"Totals for one step. Copy bandwidth is {self.bandwidth / 1e9:.1f} GB/s. "
            "Each buffer of a kernel counts once; those that stay in cache can pass 100%."
        )

    def __str__(self) -> str:
        heading = f"{self.title}\n{self.hardware}"
        parts = [heading, _text(self.timing_table()), _text(self.kernel_table()), self.kernel_note()]
        return "\n\n".join(filter(None, parts))


def _timing_row(timing: Timing, plain: Timing) -> dict[str, str]:
    def over(value: float, base: float) -> str:
        return "" if timing is plain else f"{value / base - 1:+.1%}"

    return {
        "model": timing.name,
        "ms a step": f"{timing.seconds * 1e3:.2f}",
        "range": f"{timing.fastest * 1e3:.2f} to {timing.slowest * 1e3:.2f}",
        "time over plain": over(timing.seconds, plain.seconds),
        "peak MiB": f"{timing.peak_bytes / 2**20:.1f}",
        "memory over plain": over(timing.peak_bytes, plain.peak_bytes),
        "warm-up s": f"{timing.warmup_seconds:.1f}",
    }


def _text(table: Table) -> str:
    if not table:
        return ""
    return tabulate(table, "keys", disable_numparse=True, colalign=["left", *["right"] * (len(table[0]) - 1)])
