"""What may move in a graph: the passes compute some values earlier, and some later, than the model did."""

from torch.fx import Graph, Node

from attnres_fx.internals.symbols import is_stock
from attnres_fx.passes.effects import Writes, switches_gradients
from attnres_fx.passes.graph import op_name

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "view_as"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "_to_copy"}
_CHEAP = RESHAPES | CASTS | {"mul", "add", "div", "getitem", "select", "unbind", "detach", "to_local"}
_CHEAP |= {"prim_to_local"}


def stock_name(node: Node) -> str:
    """The `op_name`, unless the op is a user's own, whose name says nothing."""
    return op_name(node) if is_stock(node.target) else ""


class Motion:
    """Knows the in-place writes and gradient switches of a graph, which nothing may cross."""

    def __init__(self, graph: Graph) -> None:
        self._writes = Writes(graph)
        self._switches = list(filter(switches_gradients, graph.nodes))

    def stretch(self, node: Node) -> int:
        """Nodes of one stretch run in one gradient mode."""
        return sum(switch < node for switch in self._switches)

    def is_settled(self, value: Node, by: Node) -> bool:
        """Whether nothing writes to `value` after `by`."""
        return not self._writes.changes_after(value, by)

    def can_hoist(self, value: Node | None, before: Node) -> bool:
        """Whether `value` is there at `before`, or is a cheap function of values that are."""
        if value is None:
            return True
        if not self.is_settled(value, before):
            return False
        if value < before or value.op in ("placeholder", "get_attr"):
            return True
        is_cheap = stock_name(value) in _CHEAP and self.stretch(value) == self.stretch(before)
        return is_cheap and all(self.can_hoist(operand, before) for operand in value.all_input_nodes)


def hoist(value: Node | None, before: Node) -> None:
    if value is not None and before < value:
        for operand in value.all_input_nodes:
            hoist(operand, before)
        before.prepend(value)


def lift_placeholders(graph: Graph) -> None:
    """Put the inputs first, in their order, so that hoisting never reorders them."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for placeholder in graph.find_nodes(op="placeholder"):
        hoist(placeholder, first)
