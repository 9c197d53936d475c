"""Record the torch calls of one run. Unlike symbolic tracing, this follows any Python control flow."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from attnres_fx.errors import AttnResError, TraceError
from attnres_fx.passes import stream_ops
from attnres_fx.passes.graph import function_name
from attnres_fx.trace.inputs import Inputs
from attnres_fx.trace.sandbox import sandbox

Result = TypeVar("Result")


@dataclass(eq=False)
class Call:
    """One call of a module's method. A node's `meta["calls"]` holds those it ran in."""

    path: str
    module: nn.Module
    method: str
    arguments: dict[int | str, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    graph: GraphModule  # for analysis only: it cannot be run
    calls: list[Call]
    inputs: Inputs


def trace(model: nn.Module, candidates: list[Inputs]) -> Trace:
    def run(inputs: Inputs) -> Trace:
        recorder = _Recorder()
        args, kwargs = inputs.copy()
        map_aggregate((args, kwargs), recorder.argument)
        with sandbox(model):
            recorder.watch(model)
            with recorder:
                model(*args, **kwargs)
        return Trace(recorder.module, recorder.calls, inputs)

    return first_accepted(model, candidates, run)


def first_accepted(model: nn.Module, candidates: list[Inputs], run: Callable[[Inputs], Result]) -> Result:
    """The result of `run` on the first inputs that the model does not fail on."""
    errors = []
    for inputs in candidates:
        try:
            return run(inputs)
        except AttnResError:
            raise
        except Exception as error:
            errors.append(error)
    raise TraceError(
        f"{type(model).__name__} failed on {candidates[0]} with {type(errors[0]).__name__}: {errors[0]}. "
        "Pass example_inputs that the model accepts: a tensor, a tuple of arguments or a dict of keywords."
    ) from errors[0]


def stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor for a node's `meta["val"]`."""
    value = torch.empty(() if tensor.is_nested else tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value


def own_methods(module: nn.Module) -> list[str]:
    """`forward`, and the other plain methods that the module's class adds to torch's."""
    cls: type = type(module)
    return _own_methods(cls)


@functools.cache
def _own_methods(cls: type) -> list[str]:
    names = {name for base in cls.__mro__ if not base.__module__.startswith("torch.") for name in vars(base)}
    methods = {name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))}
    return sorted(
        {name for name in methods if not name.startswith("__") and not hasattr(nn.Module, name)} | {"forward"}
    )


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.module = GraphModule(nn.Module(), Graph())
        self.graph = self.module.graph
        self.calls: list[Call] = []
        self._open: tuple[Call, ...] = ()
        self._nodes = WeakTensorKeyDictionary()

    def watch(self, model: nn.Module) -> None:
        """Shadow each module's methods; the sandbox takes the shadows off again."""
        for path, module in model.named_modules():
            for method in own_methods(module):
                vars(module)[method] = self._watch(path, module, method)

    def _watch(self, path: str, module: nn.Module, method: str) -> Callable[..., Any]:
        function = getattr(module, method)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            arguments: dict[Any, Node] = {
                key: self._nodes[value]
                for key, value in (*enumerate(args), *kwargs.items())
                if isinstance(value, Tensor) and value in self._nodes
            }
            self.calls.append(Call(path, module, method, arguments))
            outer, self._open = self._open, (*self._open, self.calls[-1])
            try:
                return function(*args, **kwargs)
            finally:
                self._open = outer

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = function_name(func)
        changed = args[0] if args and stream_ops.mutates(name) else kwargs.get("out")
        if name == "get" and isinstance(result, Tensor):
            func, args = getattr, (args[0], func.__self__.__name__)
        parts = result if isinstance(result, (tuple, list)) else [result]
        if not isinstance(changed, Tensor) and not any(isinstance(part, Tensor) for part in parts):
            return result
        node = self._node(func, args, kwargs)
        if isinstance(changed, Tensor):
            self._bind(changed, node)
        elif isinstance(result, Tensor):
            # A no-op returns its input, whose other uses must not appear to come from this op.
            if result in self._nodes and not isinstance(result, nn.Parameter) and name != "requires_grad_":
                result = result.view_as(result)
            self._bind(result, node)
        else:
            for index, part in enumerate(parts):
                if isinstance(part, Tensor):
                    self._bind(part, self._node(operator.getitem, (node, index), {}))
        return result

    def _node(self, function: Any, args: Any, kwargs: Any) -> Node:
        args, kwargs = map_aggregate((tuple(args), dict(kwargs)), self.argument)  # type: ignore[misc]
        name = f"{function_name(function)}_{len(self.graph.nodes)}"
        node = self.graph.create_node("call_function", function, tuple(args), dict(kwargs), name)
        node.meta["calls"] = self._open
        node.stack_trace = _source_line()
        return node

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self._bind(value, self.graph.placeholder(f"tensor_{len(self.graph.nodes)}"))
        return self._nodes[value]

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[tensor] = node
        node.meta["val"] = stand_in(tensor)
        node.meta["device"] = tensor.device


def _source_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


_PLUMBING = (
    *("attnres_fx.", "torch.overrides", "torch._", "torch.functional", "torch.nn.functional"),
    *(f"torch.nn.modules.{name}" for name in ("module", "normalization", "dropout", "conv")),
)
