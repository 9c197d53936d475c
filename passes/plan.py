"""Decide which chains are rewritten, and into which blocks."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from attnres_fx.errors import AttnResError, ChainError, LimitError, OptionError
from attnres_fx.ops import check_limits
from attnres_fx.options import Options
from attnres_fx.passes.find import Chain
from attnres_fx.passes.graph import module_of
from attnres_fx.passes.obstacles import Kind
from attnres_fx.rules import Rule, Site


@dataclass(frozen=True)
class ChainPlan:
    number: int
    path: str  # the innermost module that holds every write
    chain: Chain
    sites: list[Site]
    selected: bool
    refusal: AttnResError | None


def plan_chains(chains: list[Chain], options: Options) -> list[ChainPlan]:
    paths = [common_path([module_of(link.add) for link in chain.links]) for chain in chains]
    selected = _select(paths, options)
    plans = []
    for number, (chain, path) in enumerate(zip(chains, paths, strict=True)):
        sites = options.sites(number, len(chain.writes), chain.width or 0)
        plans.append(
            ChainPlan(number, path, chain, sites, number in selected, _refusal(chain, sites, options))
        )
    return plans


def first_refusal(plans: list[ChainPlan], name: str) -> AttnResError | None:
    """Why the selected chains cannot all be rewritten."""
    if not plans:
        return ChainError(
            f"{name} has no residual chain: no stream is written twice as x = x + f(x). Pass a Transformer "
            "with a single summed stream, and example inputs that run its layers. A model that spells "
            'AttnRes by hand needs no rewrite: compile it with backend="attnres".'
        )
    for plan in plans:
        if plan.selected and plan.refusal is not None:
            others = [other.number for other in plans if other.refusal is None]
            hint = f" To rewrite only the other chains, pass chains={others}." if others else ""
            return type(plan.refusal)(f"Chain {plan.number} of {name} is refused, as {plan.refusal}{hint}")
    return None


def build_rule(options: Options, site: Site, like: Tensor) -> Rule:
    with torch.device(like.device):
        rule = options.rule_class(site)
    return rule.to(like.dtype)


def _refusal(chain: Chain, sites: list[Site], options: Options) -> AttnResError | None:
    if chain.obstacle is not None and not (options.post_norm and chain.obstacle.kind is Kind.POST_NORM):
        return ChainError(str(chain.obstacle))
    if chain.width is None:
        return ChainError("the graph does not show the width of its stream. Pass example_inputs.")
    try:
        check_limits(chain.width, sites[-1].sources)
    except LimitError as error:
        return LimitError(f"it is too large. {error}")
    return None


def common_path(paths: list[str]) -> str:
    return ".".join(os.path.commonprefix([path.split(".") for path in paths]))  # noqa: RUF071


def _select(paths: list[str], options: Options) -> set[int]:
    if options.chains is None or not paths:
        return set(range(len(paths)))
    selected: set[int] = set()
    for pick in options.picks:
        matches = {
            number for number, path in enumerate(paths) if pick == number or f".{pick}." in f".{path}."
        }
        if not matches:
            raise OptionError(
                f"chains names {pick!r}, which is no chain. Pick from {dict(enumerate(paths))}."
            )
        selected |= matches
    return selected
