"""Which rank runs each stage, and which stages share a cache."""

import itertools
from dataclasses import dataclass

from attnres_fx.errors import OptionError
from attnres_fx.internals.pipelining import place_stages

MAX_STAGES = 512


@dataclass(frozen=True)
class Layout:
    ranks: tuple[int, ...]  # for each stage
    cache: bool

    @classmethod
    def of(cls, ranks: int, stages_per_rank: int, placement: str, cache: bool) -> "Layout":
        for name, count in (("ranks", ranks), ("stages_per_rank", stages_per_rank)):
            if type(count) is not int or count < 1:
                raise OptionError(f"partition got {name}={count!r}. Pass a positive integer.")
        if (stages := ranks * stages_per_rank) > MAX_STAGES:
            raise OptionError(f"partition got {stages} stages and the limit is {MAX_STAGES}. Use fewer.")
        if placement not in ("loop", "v"):
            raise OptionError(f'partition got placement={placement!r}. Pass "loop" or "v".')
        return cls(tuple(place_stages(ranks, stages, placement).values()), cache)

    @property
    def holders(self) -> tuple[int, ...]:
        """The cache of each stage. Without caching, only neighbours on one rank share one."""
        if self.cache:
            return self.ranks
        return tuple(holder for holder, (_, run) in enumerate(itertools.groupby(self.ranks)) for _ in run)

    def stages_on(self, rank: int) -> list[int]:
        if rank not in self.ranks:
            raise OptionError(f"The plan has no rank {rank!r}. Pass one from 0 to {max(self.ranks)}.")
        return [stage for stage, home in enumerate(self.ranks) if home == rank]
