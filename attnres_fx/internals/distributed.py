"""What `parallelize_module` leaves on a module, which torch offers no public way to read."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])


class StyleHook(NamedTuple):
    style: str
    mesh: Any
    placements: list[Any]


def style_hooks(module: nn.Module) -> Iterator[StyleHook]:
    """Each is a lambda that closes over the mesh and over a partial of one of the style's methods."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if inspect.isfunction(hook) and hook.__qualname__.startswith("distribute_module."):
            held = inspect.getclosurevars(hook).nonlocals
            if isinstance(method := held.get("input_fn", held.get("output_fn")), functools.partial):
                placements = [item for arg in method.args if isinstance(arg, tuple) for item in arg]
                style = getattr(method.func, "__qualname__", "").partition(".")[0]
                yield StyleHook(style, held["device_mesh"], placements)


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
