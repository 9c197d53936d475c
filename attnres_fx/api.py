"""The calls that users make."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from attnres_fx.live.install import analyse, install
from attnres_fx.options import DEFAULT_BLOCKS, Options
from attnres_fx.passes.plan import first_refusal
from attnres_fx.rules import Rule
from attnres_fx.trace.inputs import ExampleInputs

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model,
    example_inputs: ExampleInputs = None,
    *,
    blocks: int | None = DEFAULT_BLOCKS,
    block_size: int | None = None,
    mix: str = "sum",
    eps: float = 1e-6,
    post_norm: bool = False,
    chains: Sequence[int | str] | int | str | None = None,
    rule: str | type[Rule] = "attnres",
) -> Model:
    options = Options(blocks, block_size, mix, eps, post_norm, chains, rule)
    analysis = analyse(model, example_inputs, options)
    if refusal := first_refusal(analysis.plans, type(model).__name__):
        raise refusal
    install(model, analysis, options)
    return model
