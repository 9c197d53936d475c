"""Nodes that do more than return a value, which a pattern must not be moved across."""

from collections.abc import Collection

from torch import SymBool, SymFloat, SymInt
from torch.fx import Graph, Node

from attnres_fx.passes.graph import argument, op_name, tensor_of

_ASSIGNMENTS = {"setitem", "ipow", "imod", "ifloordiv", "imatmul", "idiv", "iand", "ior", "ixor"}
_KEYWORDS = {"and_", "or_", "not_", "is_"}  # operators whose underscore does not mean in place


def switches_gradients(node: Node) -> bool:
    return op_name(node) in ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


def _is_scalar(node: Node) -> bool:
    value = node.meta.get("example_value", node.meta.get("val"))
    return isinstance(value, int | float | SymInt | SymFloat | SymBool)


def _is_in_place(node: Node) -> bool:
    name = op_name(node)
    if name in _ASSIGNMENTS or (name.endswith("_") and name not in _KEYWORDS):
        return True
    parameters = getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    position = parameters.index("inplace") if "inplace" in parameters else len(node.args)
    return bool(argument(node, position, "inplace"))


def written_by(node: Node) -> list[Node]:
    """The inputs that `node` may change in place."""
    name = op_name(node)
    if _is_in_place(node):
        first = argument(node, 0, "input")
        written = first if isinstance(first, list | tuple) else [first]
        return [part for part in written if isinstance(part, Node) and not _is_scalar(part)]
    is_call = node.op == "call_function" and "assert" not in name
    opaque = node.kwargs.get("out") is not None or (is_call and node.is_impure(impure_random=False))
    return node.all_input_nodes if opaque and "autocast" not in name else []


def undisturbed(nodes: Collection[Node]) -> bool:
    """Whether no other node in the span of `nodes` writes a tensor or switches gradients."""
    node, last = min(nodes), max(nodes)
    while node is not last:
        node = node.next
        if node not in nodes and (written_by(node) or switches_gradients(node)):
            return False
    return True


def _storage(node: Node) -> object:
    """What `node` shares with its views. Tensors that do not show their storage all count as one."""
    tensor = tensor_of(node)
    try:
        return node if tensor is None else tensor.untyped_storage()
    except RuntimeError:
        return None


class Writes:
    """Where a graph last changes each tensor in place."""

    def __init__(self, graph: Graph) -> None:
        self._last = {_storage(written): node for node in graph.nodes for written in written_by(node)}

    def changes_after(self, tensor: Node, position: Node) -> bool:
        last = self._last.get(_storage(tensor))
        return last is not None and last > position
