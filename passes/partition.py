"""Cuts an exported graph into stages, each with the values that it receives, makes and sends."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from attnres_fx.passes.liveness import Liveness

REGION = "attnres_checkpoint"  # the key, in a node's `meta["custom"]`, of the checkpointed call around it


@dataclass(frozen=True)
class Value:
    """A tensor that outlives the stage that made it."""

    name: str
    like: Tensor  # on the meta device, without gaps between its elements
    needs_grad: bool


@dataclass(frozen=True)
class StageGraph:
    """`module(*state, *takes)` returns `makes`, or the model's outputs if the stage is the last."""

    module: GraphModule
    state: tuple[str, ...]
    takes: tuple[str, ...]
    makes: tuple[Value, ...]
    passes_on: tuple[Value, ...]  # the model's inputs that later stages need
    receives: tuple[Value, ...]
    sends: tuple[Value, ...]


def split(
    liveness: Liveness,
    state: Mapping[Node, str],
    cuts: Sequence[int],
    holders: Sequence[Hashable],
    checkpoint_writes: bool,
) -> list[StageGraph]:
    """`state` names the placeholders of parameters and buffers."""
    head = len(liveness.reads)
    edges = [[], *liveness.edges(cuts, holders), []]

    def values(nodes: Iterable[Node]) -> tuple[Value, ...]:
        return tuple(
            Value(node.name, _meta_like(node.meta["val"]), node in liveness.needs_grad) for node in nodes
        )

    stages = []
    for index, (start, stop) in enumerate(itertools.pairwise([0, *cuts, head + 1])):
        own = set(range(start, stop))
        needed = [node for node in liveness.nodes if not own.isdisjoint(liveness.uses[node])]
        runs = {node for node in needed if node not in liveness.pinned and node.op != "placeholder"}
        runs |= {node for node in liveness.pinned if liveness.segment[node] in own and node.op != "output"}
        weights = [node for node in needed if node in state]
        takes = [node for node in needed if node not in runs and node not in state]
        leaving = [node for node in liveness.live(stop) if liveness.segment[node] in own]
        makes = [node for node in leaving if node in runs]
        results = liveness.nodes[-1].args[0] if stop > head else makes
        body = [node for node in liveness.nodes if node in runs]
        region = _write_around(liveness, own) if checkpoint_writes else _checkpointed_call_around
        stages.append(
            StageGraph(
                module=_extract(liveness.module, weights + takes, body, results, region),  # type: ignore[arg-type]
                state=tuple(state[node] for node in weights),
                takes=tuple(node.name for node in takes),
                makes=values(makes),
                passes_on=values(node for node in leaving if node not in runs),
                receives=values(edges[index]),
                sends=values(edges[index + 1]),
            )
        )
    return stages


def _meta_like(tensor: Tensor) -> Tensor:
    """Keeps the order of the strides, on which the receiver's `view` calls may rely."""
    strided = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(strided)


def _checkpointed_call_around(node: Node) -> int | None:
    return node.meta.get("custom", {}).get(REGION)


def _write_around(liveness: Liveness, own: set[int]) -> Callable[[Node], int | None]:
    """One region for each read and the sublayer after it. Backward starts at the head, so it gets none."""
    regions = own - {len(liveness.reads)}
    return lambda node: liveness.segment[node] if liveness.segment[node] in regions else None


def _extract(
    root: GraphModule,
    arguments: Sequence[Node],
    body: Sequence[Node],
    results: Sequence[Node],
    region: Callable[[Node], int | None] = lambda node: None,
) -> GraphModule:
    """`body` as a function. Each run of nodes in one region becomes a checkpointed call."""
    graph, attributes = Graph(), {}
    copies = {node: graph.placeholder(node.name) for node in arguments}

    def attribute(name: str, value: object) -> Node:
        attributes[name] = value
        return graph.create_node("get_attr", name)

    def copy_of(node: Node) -> Node:
        if node.op == "get_attr":
            return attribute(str(node.target), getattr(root, str(node.target)))
        return copies[node]

    calls = [node for node in body if node.op != "get_attr"]
    position = {node: index for index, node in enumerate(calls)}
    for label, group in itertools.groupby(calls, region):
        run = list(group)
        if label is None:
            for node in run:
                copies[node] = graph.node_copy(node, copy_of)
                copies[node].meta = {}
            continue
        operands = dict.fromkeys(operand for node in run for operand in node.all_input_nodes)
        taken = [node for node in operands if node in copies]
        end = position[run[-1]]
        given = [n for n in run if n in results or any(position.get(user, 0) > end for user in n.users)]
        function = attribute(f"region_{end}", _extract(root, taken, run, given))
        call = graph.call_function(checkpoint, (function, *map(copy_of, taken)), {"use_reentrant": False})
        copies |= {node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(given)}
    graph.output(tuple(map(copy_of, results)))
    return GraphModule(attributes, graph)
