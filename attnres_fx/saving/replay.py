"""Rewrite a plain model as a checkpoint's was rewritten."""

from collections.abc import Iterable

from torch import nn

from attnres_fx.api import apply
from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError
from attnres_fx.saving.record import Rewrite
from attnres_fx.trace.inputs import ExampleInputs


def replay(model: nn.Module, rewrites: Iterable[Rewrite], example_inputs: ExampleInputs) -> None:
    for rewrite in rewrites:
        try:
            part = model.get_submodule(rewrite.module)
        except AttributeError as error:
            raise CheckpointError(
                f"The checkpoint rewrites the module {rewrite.module!r}, which {type(model).__name__} lacks. "
                "Load it into the class that saved it."
            ) from error
        if not named_rules(part):  # a class decorated with `compile` rewrites itself
            apply(part, example_inputs, **rewrite.options)
