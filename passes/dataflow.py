"""Which values of a graph depend on which, and which are the same value in another form."""

from collections.abc import Iterable, Iterator
from typing import Any

import networkx as nx
from torch import nn
from torch.fx import GraphModule, Node, map_arg

from attnres_fx.passes import stream_ops
from attnres_fx.passes.graph import op_name, tensor_of

_METADATA = frozenset({"size", "dim", "numel", "stride", "sym_size", "sym_numel", "_assert_tensor_metadata"})
_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "ndim")


def values_of(node: Node) -> tuple[Any, Any]:
    """The node's args and kwargs, with tensors in place of nodes wherever the graph knows them."""

    def value(arg: Node) -> Any:
        return arg if (tensor := tensor_of(arg)) is None else tensor

    return map_arg(node.args, value), map_arg(node.kwargs, value)


def operand(node: Node, position: int) -> Node:
    return stream_ops.operands(node.args, node.kwargs)[position]


def sequence_mutations(module: GraphModule) -> None:
    """Make each use of a tensor after an in-place op a use of that op, so that edges show the dataflow."""
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    for node in module.graph.nodes:
        if stream_ops.mutates(name := op_name(node)) and name != "setitem" and isinstance(node.args[0], Node):
            for user in [user for user in node.args[0].users if order[user] > order[node]]:
                user.replace_input_with(node.args[0], node)


class Dataflow:
    """A graph's edges that carry tensor values; shapes and dtypes are left out."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.order = {node: index for index, node in enumerate(module.graph.nodes)}
        self.edges: nx.DiGraph = nx.DiGraph()
        self.edges.add_nodes_from(self.order)
        self.carrier: dict[Node, Node] = {}
        self.weights: set[Node] = set()
        for node in self.order:
            inputs = _data_inputs(node)
            self.edges.add_edges_from((source, node) for source in inputs)
            if (source := self._carried(node)) is not None:
                self.carrier[node] = source
            if _is_weight(node) or (inputs and self.weights.issuperset(inputs)):
                self.weights.add(node)

    def submodule(self, node: Node) -> nn.Module | None:
        return self.module.get_submodule(str(node.target)) if node.op == "call_module" else None

    def inputs(self, node: Node) -> list[Node]:
        return list(self.edges.predecessors(node))

    def origin(self, node: Node) -> Node:
        """The value before any casts, reshapes and overflow clamps."""
        while node in self.carrier:
            node = self.carrier[node]
        return node

    def forms(self, node: Node) -> list[Node]:
        """The value and each cast or reshape of it."""
        found = [node]
        for form in found:
            found += [user for user in form.users if self.carrier.get(user) is form]
        return found

    def readers(self, node: Node) -> list[Node]:
        """The ops that compute something from the value in any of its forms."""
        forms = self.forms(node)
        users = {user for form in forms for user in self.edges.successors(form)}.difference(forms)
        return sorted(users, key=self.order.__getitem__)

    def depends(self, nodes: Iterable[Node], value: Node) -> bool:
        return value in self._ancestors(nodes, value)

    def between(self, value: Node, node: Node) -> set[Node]:
        """The ops on some path from `value` to `node`, without the two."""
        reached = {value}
        for ancestor in sorted(self._ancestors([node], value), key=self.order.__getitem__):
            if not reached.isdisjoint(self.edges.predecessors(ancestor)):
                reached.add(ancestor)
        return reached - {value, node}

    def has_weights(self, node: Node) -> bool:
        if (submodule := self.submodule(node)) is not None:
            return any(True for _ in submodule.parameters())
        return not self.weights.isdisjoint(self.inputs(node))

    def _ancestors(self, nodes: Iterable[Node], earliest: Node) -> Iterator[Node]:
        """Stopping at `earliest` keeps each query as cheap as one sublayer."""
        pending, floor = list(nodes), self.order[earliest]
        seen = set(pending)
        for node in pending:
            yield node
            for source in self.edges.predecessors(node):
                if source not in seen and self.order[source] >= floor:
                    seen.add(source)
                    pending.append(source)

    def _carried(self, node: Node) -> Node | None:
        submodule = self.submodule(node)
        if isinstance(submodule, nn.Identity) or (isinstance(submodule, nn.Dropout) and submodule.p == 0):
            return operand(node, 0)
        if (name := op_name(node)) not in stream_ops.WATCHED:
            return None
        position = stream_ops.carried(name, *values_of(node), tensor_of(node))
        source = None if position is None else operand(node, position)
        return source if isinstance(source, Node) else None


def _data_inputs(node: Node) -> list[Node]:
    name = op_name(node)
    if node.op == "output" or name in _METADATA or name.endswith("_like") or name.startswith("new_"):
        return []
    if name == "getattr" and node.args[1] in _METADATA_ATTRIBUTES:
        return []
    return node.all_input_nodes[:1] if name == "to" or name.endswith("_as") else node.all_input_nodes


def _is_weight(node: Node) -> bool:
    if node.op != "placeholder":
        return node.op == "get_attr"
    value = tensor_of(node)
    return isinstance(value, nn.Parameter) or (value is not None and value.requires_grad and value.is_leaf)
