"""Which values cross a cut of an exported graph, and which of those the receiver holds already.

Segment j runs from the read that follows write j to the next read, so cut j falls just before that read
and the receiver computes it.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from attnres_fx.internals.export import written_arguments
from attnres_fx.ops import READ
from attnres_fx.passes.graph import argument, op_name, tensor_of


def sources_of(read: Node) -> list[Node]:
    return argument(read, 0, "sources")


def storage_of(node: object) -> torch.UntypedStorage | None:
    tensor = tensor_of(node)
    return None if tensor is None else tensor.untyped_storage()


def calls_within(node: Node) -> Iterator[Node]:
    """The node, and what it runs if it is a `no_grad` or autocast region."""
    yield node
    for operand in node.all_input_nodes:
        body = getattr(node.graph.owning_module, str(operand.target), None)
        if operand.op == "get_attr" and isinstance(body, GraphModule):
            for inner in body.graph.nodes:
                yield from calls_within(inner)


def is_static(node: Node) -> bool:
    """Whether the node is a tensor whose shape does not depend on data."""
    tensor = tensor_of(node)
    return tensor is not None and all(isinstance(size, int) for size in tensor.shape)


def _is_reformat(node: Node) -> bool:
    """A reshape or a widening cast: its operand is as good to send, and often crosses anyway."""
    if len(node.all_input_nodes) != 1 or not all(map(is_static, (node, *node.all_input_nodes))):
        return False
    old, new = node.all_input_nodes[0].meta["val"], node.meta["val"]
    is_view = old.untyped_storage() is new.untyped_storage()
    return (is_view or op_name(node) == "to") and old.numel() == new.numel() and old.itemsize <= new.itemsize


def _before_reformats(node: Node) -> Node:
    return _before_reformats(node.all_input_nodes[0]) if _is_reformat(node) else node


def _has_effect(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_check = node.op == "call_function" and node.meta.get("val") is None
    return is_random or is_check or bool(written_arguments(node))


class Liveness:
    """Splits nodes into *pinned* ones, which run once, and the rest, which each stage computes for itself.

    Masks, rotary tables and reshapes are of the second kind: only the inputs behind them travel.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Node], parameters: Collection[Node]) -> None:
        self.module, self.inputs = module, inputs
        self.nodes: list[Node] = list(module.graph.nodes)
        # A read of the embedding alone, which hand-written models start with, follows no write.
        self.reads = [node for node in self.nodes if node.target is READ and len(sources_of(node)) > 1]
        # For each source, its chain's embedding and its place in a read: 0, or the number of its block.
        self.sources = {
            _before_reformats(source): (_before_reformats(sources_of(read)[0]), place)
            for read in self.reads
            for place, source in enumerate(sources_of(read))
        }
        self.segment = self._number_segments()
        self.last_write = {
            storage_of(written): self.segment[node]
            for node in self.nodes
            for call in calls_within(node)
            for written in written_arguments(call)
            if tensor_of(written) is not None
        }
        self.pinned = self._pin(parameters)
        self.uses = self._find_uses()
        travelling = self.pinned.union(inputs)
        self.last_use = {
            node: max(self.uses[node])
            for node in self.nodes
            if node in travelling and max(self.uses[node], default=0) > self.segment[node]
        }
        self.needs_grad = self._follow_gradients()

    def live(self, cut: int) -> list[Node]:
        return [node for node, last in self.last_use.items() if self.segment[node] < cut <= last]

    def edges(self, cuts: Sequence[int], holders: Sequence[Hashable]) -> list[list[Node]]:
        """What each cut sends, given that stages with one holder share what they made or received."""
        held: dict[Hashable, set[Node]] = {holder: set() for holder in holders}
        edges = []
        for cut, sender, receiver in zip(cuts, holders, holders[1:], strict=False):
            live = self.live(cut)
            held[sender].update(live)
            edges.append([node for node in live if node not in held[receiver]])
        return edges

    def obstacles(self) -> dict[int, str]:
        """The cuts that cannot be made, each with its reason."""
        weights = {node for node in self.nodes if node.op == "placeholder" and node not in self.inputs}
        changing = self.last_write.keys() & set(map(storage_of, weights))
        found: dict[int, str] = {}
        for node in self.nodes:
            storage, used = storage_of(node), self.uses[node]
            if not used or (node not in self.last_use and node not in weights):
                continue
            first, last = min(used) if node in weights else self.segment[node], max(used)
            if not is_static(node):
                reason = "has no fixed shape"
            elif storage in changing:
                reason = "is a buffer that is changed in place and used on both sides"
            else:
                last, reason = min(last, self.last_write.get(storage, first)), "is changed in place later"
            found |= dict.fromkeys(range(first + 1, last + 1), f"`{node.name}` {reason}")
        return found

    def _number_segments(self) -> dict[Node, int]:
        segment, current, reads = {}, 0, set(self.reads)
        for node in self.nodes:
            current += node in reads
            segment[node] = current
        return segment

    def _pin(self, parameters: Collection[Node]) -> set[Node]:
        pinned, learned, fed = set(), set(parameters), set(self.inputs)
        for node in self.nodes:
            if node.op in ("placeholder", "get_attr"):
                continue
            for reached in (learned, fed):
                if not reached.isdisjoint(node.all_input_nodes):
                    reached.add(node)
            is_activation = node in self.sources or (node in learned and node in fed)
            has_effect = any(map(_has_effect, calls_within(node)))
            changes = storage_of(node) in self.last_write
            if node.op == "output" or has_effect or ((is_activation or changes) and not _is_reformat(node)):
                pinned.add(node)
                learned.add(node)
                fed.add(node)
        return pinned

    def _find_uses(self) -> dict[Node, set[int]]:
        """For each node, the segments that need its value."""
        uses: dict[Node, set[int]] = {node: set() for node in self.nodes}
        for node in reversed(self.nodes):
            for operand in node.all_input_nodes:
                uses[operand] |= {self.segment[node]} if node in self.pinned else uses[node]
        return uses

    def _follow_gradients(self) -> set[Node]:
        reached = set()
        for node in self.nodes:
            tensor = tensor_of(node)
            if node.op == "placeholder":
                if tensor is not None and tensor.requires_grad:
                    reached.add(node)
            elif not reached.isdisjoint(node.all_input_nodes) and op_name(node) != "detach":
                if tensor is None or tensor.is_floating_point() or tensor.is_complex():
                    reached.add(node)
                # A write through a view passes gradients on to every alias.
                written = {storage_of(operand) for operand in written_arguments(node)}
                if written and node in reached:
                    reached.update(other for other in self.nodes if storage_of(other) in written)
        return reached
