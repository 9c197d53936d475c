"""The cost model: which reads share a far pass. It counts bytes moved and kernels launched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

SCHEDULES = ("auto", "direct", "two_phase")

MOST_NEAR = 32  # sources that one read kernel takes
MOST_GROUP = 32  # reads that one far kernel serves
DECODE_TOKENS = 64  # up to here, no saving in bytes is worth another launch
LAUNCH_BYTES = 7.5e6  # an H100 moves this much in the 2.5 us that a launch takes
CPU_LAUNCH_BYTES = 1e5


@dataclass(frozen=True)
class Group:
    """The reads from `start` up to `stop`. `far` has a bit set for each far source; with none they are direct."""

    start: int
    stop: int
    far: int


@dataclass(frozen=True)
class Prices:
    """Costs in vectors: one stream-wide row for every token, loaded or stored."""

    training: bool
    launch: float
    free_mixes: bool = False

    def near(self, sources: int) -> float:
        """Load the source; for its gradient, load it again, load the gradient so far and store the sum."""
        return sources * (4 if self.training else 1)

    def far(self, sources: int, reads: int, unscored: int) -> float:
        """A source costs the far kernel and the score kernel what it would cost one read."""
        mixes = 0 if self.free_mixes else reads * (5 if self.training else 2)
        launches = (3 if unscored else 2) * (3 if self.training else 1)
        return self.near(sources + unscored) + mixes + launches * self.launch


def prices_for(schedule: str, tokens: int, row_bytes: int, on_cpu: bool, training: bool) -> Prices:
    if schedule == "two_phase":
        return Prices(training, launch=0, free_mixes=True)
    if schedule == "direct" or (tokens <= DECODE_TOKENS and not training):
        return Prices(training, launch=1e6)
    return Prices(training, launch=(CPU_LAUNCH_BYTES if on_cpu else LAUNCH_BYTES) / (tokens * row_bytes))


def choose_groups(counts: Sequence[int], settled: Sequence[int], prices: Prices) -> list[Group]:
    """The cheapest split of a chain's reads into groups.

    Read i has `counts[i]` sources, and `settled[i]` has a bit set for each that a far pass may take.
    """
    # For each prefix of the reads: its least cost, its last group, and the sources scored so far.
    best = [(0.0, Group(0, 0, 0), 0)] + [(math.inf, Group(0, 0, 0), 0)] * len(counts)
    for start in range(len(counts)):
        spent, _, scored = best[start]
        offers = [(prices.near(counts[start]) + _crowding(counts[start]), Group(start, start + 1, 0))]
        far, sources, most = -1, 0, 0
        for stop in range(start + 1, min(start + MOST_GROUP, len(counts)) + 1):
            far &= settled[stop - 1]
            sources, most = sources + counts[stop - 1], max(most, counts[stop - 1])
            shared, reads = far.bit_count(), stop - start
            if not shared:
                break
            cost = prices.far(shared, reads, (far & ~scored).bit_count()) + prices.near(
                sources - reads * shared
            )
            offers.append((cost + _crowding(most - shared), Group(start, stop, far)))
        for cost, group in offers:
            if spent + cost < best[group.stop][0]:
                best[group.stop] = spent + cost, group, scored | group.far
    groups = [best[-1][1]]
    while groups[-1].start:
        groups.append(best[groups[-1].start][1])
    return groups[::-1]


def _crowding(near: int) -> float:
    return 1e9 * max(near - MOST_NEAR, 0)
