"""`torch.compile(model, backend="attnres")`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from attnres_fx.internals.inductor import compile_with_inductor


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    return compile_with_inductor(graph, inputs, mode, options)
