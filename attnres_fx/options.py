"""The options that `apply`, `rewrite`, `explain` and `compile` share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from attnres_fx.errors import OptionError
from attnres_fx.rules import RULES, Rule, Site

DEFAULT_BLOCKS = 8


@dataclass(frozen=True)
class Options:
    blocks: int | None = None
    block_size: int | None = None
    mix: str = "sum"
    eps: float = 1e-6
    post_norm: bool = False
    chains: Sequence[int | str] | int | str | None = None
    rule: str | type[Rule] = "attnres"

    @classmethod
    def of(cls, **options: Any) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            raise OptionError(f"Unknown option {', '.join(unknown)}. The options are {', '.join(known)}.")
        return cls(**options)

    def __post_init__(self) -> None:
        for name, count in (("blocks", self.blocks), ("block_size", self.block_size)):
            if count is not None and (type(count) is not int or count < 1):
                raise OptionError(f"{name}={count!r} is not a count. Pass an integer of at least 1.")
        if self.block_size is not None and self.blocks not in (None, DEFAULT_BLOCKS):
            raise OptionError("blocks and block_size each set the size of a block. Pass only one of them.")
        if self.mix not in ("sum", "mean"):
            raise OptionError(f'mix={self.mix!r} is unknown. Pass "sum" or "mean".')
        if type(self.eps) not in (int, float) or not 0 < self.eps < math.inf:
            raise OptionError(f"eps={self.eps!r} is not a positive number. Pass one such as 1e-6.")
        if type(self.post_norm) is not bool:
            raise OptionError(f"post_norm={self.post_norm!r} is not a bool. Pass True or False.")
        if self.chains is not None and (
            not self.picks or any(type(pick) not in (int, str) for pick in self.picks)
        ):
            raise OptionError(f"chains={self.chains!r} picks nothing. Pass chain numbers or module paths.")
        if not (issubclass(self.rule, Rule) if isinstance(self.rule, type) else self.rule in list(RULES)):
            raise OptionError(
                f"rule={self.rule!r} is unknown. Pass one of {list(RULES)} or a subclass of Rule."
            )

    @property
    def picks(self) -> list[Any]:
        return list(self.chains) if isinstance(self.chains, (list, tuple, range)) else [self.chains]

    @property
    def rule_class(self) -> type[Rule]:
        return RULES[self.rule] if isinstance(self.rule, str) else self.rule

    def sites(self, chain: int, writes: int, width: int) -> list[Site]:
        block_size = min(writes, self.block_size or math.ceil(writes / (self.blocks or DEFAULT_BLOCKS)))
        return [
            Site(index, writes, width, block_size, self.mix, float(self.eps), chain)
            for index in range(writes)
        ]
