"""One vocabulary for the nodes of Dynamo, export, symbolic_trace and recorded graphs."""

import re
from typing import Any

from torch import Tensor
from torch.fx import Node

_SYNONYMS = {"iadd": "add_", "imul": "mul_", "isub": "sub_", "itruediv": "div_", "truediv": "div"}
_SYNONYMS |= {"radd": "add", "rmul": "mul", "true_divide": "div", "divide": "div", "multiply": "mul"}


def function_name(function: Any) -> str:
    """The name that `operator.add`, `torch.add`, `Tensor.__add__` and `aten.add.Tensor` share."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    name = name.split(".")[0]
    if name.startswith("__"):
        name = name[2:-2]
    return _SYNONYMS.get(name, name)


def op_name(node: object) -> str:
    """The `function_name` of a call, or "" for anything else."""
    if isinstance(node, Node) and node.op in ("call_function", "call_method"):
        return function_name(node.target)
    return ""


def tensor_of(node: object) -> Tensor | None:
    """The fake or meta tensor that stands for the node's value, if that is a tensor."""
    value = node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def scope_of(node: Node) -> tuple[object, ...]:
    """The module calls that the node ran in, outermost first."""
    return tuple(node.meta.get("calls") or node.meta.get("nn_module_stack", ()))


def module_of(node: Node) -> str:
    """The path of the innermost module that the node ran in; "" for the root."""
    if calls := node.meta.get("calls"):
        return calls[-1].path
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0] if stack else ""


def location_of(node: Node) -> str:
    """The node's module and source line, for messages."""
    lines = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    module = f"module {module_of(node)}" if module_of(node) else "the root module"
    return f"{module} ({':'.join(lines[-1])})" if lines else f"{module} (node {node.name})"
