"""Nodes that do more than return a value, which a pattern must not be moved across."""

from collections.abc import Collection

from torch.fx import Graph, Node

from attnres_fx.passes.graph import op_name, tensor_of


def switches_gradients(node: Node) -> bool:
    return op_name(node) in ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


def written_by(node: Node) -> list[Node]:
    """The inputs that `node` may change in place."""
    name = op_name(node)
    if name.endswith("_") or name == "setitem" or node.kwargs.get("inplace"):
        return node.all_input_nodes[:1]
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
