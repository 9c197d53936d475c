"""Nodes that do more than return a value, which a pattern must not be moved across."""

from collections.abc import Collection

from torch.fx import Node

from attnres_fx.passes.graph import op_name

_GRAD_MODES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}


def written_by(node: Node) -> list[Node]:
    """The inputs that `node` may change in place."""
    name = op_name(node)
    if name.endswith("_") or name == "setitem" or node.kwargs.get("inplace"):
        return node.all_input_nodes[:1]
    is_call = node.op == "call_function" and "assert" not in name
    opaque = node.kwargs.get("out") is not None or (is_call and node.is_impure(impure_random=False))
    return node.all_input_nodes if opaque and "autocast" not in name else []


def undisturbed(nodes: Collection[Node]) -> bool:
    """Whether no other node writes a tensor or switches gradients between the first and the last of `nodes`."""
    node, last = min(nodes), max(nodes)
    while node is not last:
        node = node.next
        if node not in nodes and (written_by(node) or op_name(node) in _GRAD_MODES):
            return False
    return True
