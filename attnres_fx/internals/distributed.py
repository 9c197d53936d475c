"""What `parallelize_module` leaves on a module, which torch offers no public way to read."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn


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


def run_outside_graph(function: Callable[[nn.Module, str], None], module: nn.Module, text: str) -> None:
    """Under Dynamo, call `function` on the real module while tracing, with no graph break."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_call_on_locals)
    else:
        function(module, text)


def _call_on_locals(context: Any) -> None:
    function, text = (context.get_local(name).as_python_constant() for name in ("function", "text"))
    function(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value, text)
