"""The cost model: which reads share a far pass. It counts bytes moved and kernels launched."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from attnres_fx.codegen.launch import MANY_TOKENS
from attnres_fx.codegen.read_plan import MOST_NEAR, resident_sources
from attnres_fx.internals.inductor import static_size

SCHEDULES = ("auto", "direct", "two_phase")

MOST_READS = 32  # that one far pass serves
MOST_RECOMPUTED_READS = 8  # their mixes, and the gradients of those, are alive at once
DECODE_TOKENS = 64  # up to here, no saving in bytes is worth another launch
LAUNCH_BYTES = 7.5e6  # an H100 moves this much in the 2.5 us that a launch takes
CPU_LAUNCH_BYTES = 1e5
FLOPS_PER_BYTE = 200  # an H100's matmul rate over its bandwidth
RECOMPUTE_SHARE = 0.05  # of the matmuls' time; saved mixes would add 10% to 20% to a model's memory
_PROHIBITIVE = 1e6


@dataclass(frozen=True)
class Group:
    """The reads from `start` up to `stop`. `far` has a bit for each far source; a direct read has none."""

    start: int
    stop: int
    far: int


@dataclass(frozen=True)
class Prices:
    """Costs in vectors. A vector is one stream-wide row for every token, loaded or stored."""

    source: float  # for each kernel that takes it
    mix: float
    launch: float
    resident: int = MOST_NEAR
    most_reads: int = MOST_READS

    def read(self, near: int) -> float:
        reloaded = 2 * near if near > self.resident else 0
        return near * self.source + reloaded + _PROHIBITIVE**2 * max(near - MOST_NEAR, 0)

    def far_pass(self, sources: int, reads: int, unscored: int) -> float:
        return (sources + unscored) * self.source + reads * self.mix + (3 if unscored else 2) * self.launch


def prices_for(stream: Tensor, schedule: str, recompute: bool) -> Prices:
    tokens, width, training = _expected_tokens(stream), int(stream.shape[-1]), stream.requires_grad
    launch = (CPU_LAUNCH_BYTES if stream.is_cpu else LAUNCH_BYTES) / (tokens * width * stream.dtype.itemsize)
    if schedule == "two_phase":
        return Prices(source=1, mix=0, launch=0)
    if schedule == "direct" or (tokens <= DECODE_TOKENS and not training):
        return Prices(source=1, mix=2, launch=_PROHIBITIVE)
    if not training:
        return Prices(source=1, mix=2, launch=launch)
    # Backward loads a source again, loads its gradient so far and stores the sum.
    # It loads a mix again, and stores and loads the mix's gradient.
    most_reads = MOST_RECOMPUTED_READS if recompute else MOST_READS
    resident = 1 if stream.is_cpu else resident_sources(width)
    return Prices(4, 5 + recompute, 3 * launch, resident, most_reads)


def _expected_tokens(stream: Tensor) -> int:
    """A symbolic count stands for many tokens, unless it is a batch of sequences of length one."""
    sizes = list(map(static_size, stream.shape[:-1]))
    if None in sizes and not (len(sizes) > 1 and sizes[-1] == 1):
        return MANY_TOKENS
    return math.prod(size or 1 for size in sizes)


def recomputing_is_cheap(stream: Tensor, reads: int, weights: int) -> bool:
    """Whether making the mixes again adds little to a training step over this many matrix weights."""
    if stream.is_cpu:  # saved memory is often faulted in anew at each step, which costs more
        return True
    extra_bytes = 1.5 * reads * int(stream.shape[-1]) * stream.dtype.itemsize
    return extra_bytes * FLOPS_PER_BYTE < RECOMPUTE_SHARE * 6 * weights


def choose_groups(counts: Sequence[int], shareable: Sequence[int], prices: Prices) -> list[Group]:
    """The cheapest split of a chain's reads into groups.

    Read i has `counts[i]` sources, and `shareable[i]` has a bit for each that a far pass may take.
    """
    # For each prefix of the reads: its least cost, its last group, and the sources scored so far.
    best = [(0.0, Group(0, 0, 0), 0)] + [(math.inf, Group(0, 0, 0), 0)] * len(counts)
    for start in range(len(counts)):
        spent, _, scored = best[start]
        for cost, group in _offers(start, counts, shareable, scored, prices):
            if spent + cost < best[group.stop][0]:
                best[group.stop] = spent + cost, group, scored | group.far
    groups = [best[-1][1]]
    while groups[-1].start:
        groups.append(best[groups[-1].start][1])
    return groups[::-1]


def _offers(
    start: int, counts: Sequence[int], shareable: Sequence[int], scored: int, prices: Prices
) -> Iterator[tuple[float, Group]]:
    """The groups that could begin at `start`, each with its cost."""
    yield prices.read(counts[start]), Group(start, start + 1, 0)
    far = shareable[start]
    for stop in range(start + 1, min(start + prices.most_reads, len(counts)) + 1):
        if not (far := far & shareable[stop - 1]):
            return
        reads = sum(prices.read(count - far.bit_count()) for count in counts[start:stop])
        far_pass = prices.far_pass(far.bit_count(), stop - start, (far & ~scored).bit_count())
        yield reads + far_pass, Group(start, stop, far)
