"""What `explain` returns."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate

from attnres_fx.options import Options
from attnres_fx.passes.find import Chain, Write
from attnres_fx.passes.graph import module_of
from attnres_fx.passes.norms import match_norm
from attnres_fx.passes.plan import ChainPlan, build_rule, first_refusal
from attnres_fx.rules import AttnRes


@dataclass(frozen=True)
class WriteReport:
    module: str
    block: int
    sources: int  # of the read that follows
    norm: str | None  # the norm that is fused with that read


@dataclass(frozen=True)
class ChainReport:
    number: int
    path: str
    width: int | None
    block_size: int
    parameters: int
    selected: bool
    refusal: str | None
    keeps_function: bool
    writes: list[WriteReport]


@dataclass(frozen=True)
class Report:
    model: str
    rule: str
    mix: str
    refusal: str | None  # what `apply` would raise
    chains: list[ChainReport]

    @property
    def parameters(self) -> int:
        """How many `apply` would add."""
        return 0 if self.refusal else sum(chain.parameters for chain in self.chains if chain.selected)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"parameters": self.parameters}

    def __str__(self) -> str:
        title = f"{self.model}: rule {self.rule}" + (f", mix {self.mix}" if self.rule == "attnres" else "")
        verdict = (
            f"Refused: {self.refusal}" if self.refusal else f"apply adds {self.parameters:,} parameters."
        )
        return "\n\n".join([title, *map(self._describe, self.chains), verdict])

    __repr__ = __str__

    def _describe(self, chain: ChainReport) -> str:
        title = f"Chain {chain.number} in {chain.path or 'the root module'}: {len(chain.writes)} writes"
        if chain.refusal:
            return f"{title}, refused as {chain.refusal}"
        if not chain.selected:
            return f"{title}, not picked: it keeps its ordinary residuals."
        rows = [
            (number, write.module or "(root)", write.block + 1, write.sources, write.norm or "-")
            for number, write in enumerate(chain.writes, 1)
        ]
        headers = ["write", "module", "block", "sources read", "fused norm"]
        blocks = f", in {chain.writes[-1].block + 1} blocks of up to {chain.block_size}"
        if self.rule != "attnres":
            rows, headers, blocks = [row[:2] for row in rows], headers[:2], ""  # type: ignore[misc]
        start = "starts as the same function" if chain.keeps_function else _FROM_SCRATCH
        summary = f"{title} of width {chain.width}{blocks}; {chain.parameters:,} new parameters; {start}."
        return f"{summary}\n{textwrap.indent(tabulate(rows, headers), '  ')}"


_FROM_SCRATCH = "does not start as the same function, so it is for training from scratch"


def build_report(name: str, plans: list[ChainPlan], options: Options) -> Report:
    refusal = first_refusal(plans, name)
    rule = options.rule if isinstance(options.rule, str) else options.rule.__name__
    return Report(
        name, rule, options.mix, str(refusal) if refusal else None, [_chain(plan, options) for plan in plans]
    )


def _chain(plan: ChainPlan, options: Options) -> ChainReport:
    chain, rule = plan.chain, options.rule_class
    rules = (
        []
        if plan.refusal
        else [build_rule(options, site, torch.empty(0, device="meta")) for site in plan.sites]
    )
    writes = [
        WriteReport(
            module_of(write[-1].add),
            site.index // site.block_size,
            site.sources,
            _norm(chain, write, options),
        )
        for site, write in zip(plan.sites, chain.writes, strict=True)
    ]
    return ChainReport(
        number=plan.number,
        path=plan.path,
        width=chain.width,
        block_size=plan.sites[0].block_size,
        parameters=sum(parameter.numel() for rule in rules for parameter in rule.parameters()),
        selected=plan.selected,
        refusal=str(plan.refusal) if plan.refusal else None,
        keeps_function=rule.keeps_function and options.mix == "sum" and chain.obstacle is None,
        writes=writes,
    )


def _norm(chain: Chain, write: Write, options: Options) -> str | None:
    if not issubclass(options.rule_class, AttnRes):
        return None
    norm = next(filter(None, map(match_norm, chain.flow.forms(write[-1].add))), None)
    return (
        None
        if norm is None
        else f"{'LayerNorm' if norm.centered else 'RMSNorm'} {module_of(norm.output)}".strip()
    )
