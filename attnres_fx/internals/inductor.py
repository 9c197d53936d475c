"""Inductor's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def compile_with_inductor(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any] | None
) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)
