"""Find the residual chains of an FX graph, from dataflow alone."""

import operator
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
from torch.fx import GraphModule, Node

from attnres_fx.passes.dataflow import Dataflow
from attnres_fx.passes.graph import scope_of, tensor_of
from attnres_fx.passes.links import Link, find_links
from attnres_fx.passes.obstacles import Obstacle, find_obstacle, is_dropout, is_norm

Write = tuple[Link, ...]


@dataclass(frozen=True)
class Chain:
    writes: tuple[Write, ...]  # each is the adds between two reads of the stream
    obstacle: Obstacle | None
    flow: Dataflow

    @property
    def links(self) -> list[Link]:
        return [link for write in self.writes for link in write]

    @property
    def width(self) -> int | None:
        stream = tensor_of(self.writes[0][0].skip)
        if stream is not None:
            return int(stream.shape[-1])
        # Without shapes, go by the weights of the norm or linear layer that reads the stream.
        for reader in self.flow.readers(self.writes[0][-1].add):
            if (submodule := self.flow.submodule(reader)) is not None:
                return next((weight.shape[-1] for weight in submodule.parameters()), None)
        inside = self.flow.between(self.writes[0][-1].add, self.writes[1][-1].add)
        names = [
            str(node.target) for op in sorted(inside) for node in op.all_input_nodes if node.op == "get_attr"
        ]
        first = operator.attrgetter(names[0])(self.flow.module) if names else None
        return first.shape[0] if first is not None and first.dim() == 1 else None


def find_chains(module: GraphModule) -> list[Chain]:
    """Every stream with at least two writes, in the order they start, whether it can be rewritten or not."""
    flow = Dataflow(module)
    links = find_links(flow)
    runs = [run for path in _paths(flow, links) for run in _split(flow, _trim(flow, links, path))]
    chains = [
        Chain(writes, find_obstacle(flow, run), flow) for run in runs if len(writes := _group(flow, run)) > 1
    ]
    return sorted(_outermost(flow, chains), key=lambda chain: flow.order[chain.writes[0][0].add])


def has_write(module: GraphModule) -> bool:
    flow = Dataflow(module)
    links = [link for link in find_links(flow).values() if link.branch_input and not link.on_stream]
    return any(flow.has_weights(node) for link in links for node in flow.between(link.source, link.add))


def _paths(flow: Dataflow, links: dict[Node, Link]) -> list[list[Link]]:
    """Where a stream forks, it goes on along the add that feeds no other, and then along the longest."""
    forest: nx.DiGraph = nx.DiGraph((link.source, add) for add, link in links.items() if link.source in links)
    forest.add_nodes_from(links)
    paths: dict[Node, list[Link]] = {}  # by first add, last link first
    for add in reversed(links):
        forks = list(forest.successors(add))
        ends = [fork for fork in forks if not flow.depends(set(forks) - {fork}, fork)]
        best = max(
            ends, key=lambda end: (not links[end].on_stream, len(paths[end]), flow.order[end]), default=None
        )
        paths[add] = [] if best is None else paths.pop(best)
        paths[add].append(links[add])
    return [path[::-1] for path in paths.values() if len(path) > 1]


def _trim(flow: Dataflow, links: dict[Node, Link], path: list[Link]) -> list[Link]:
    """Drop adds at either end that belong to the embedding or to what uses the chain's output."""
    branches = [index for index, link in enumerate(path) if link.branch_input is not None]
    if not branches:
        return []
    start, stop = branches[0], branches[-1] + 1
    first_read = flow.order[path[start].branch_input or path[start].add]
    while start and flow.order[path[start - 1].add] > first_read:
        start -= 1
    while stop < len(path) and _finishes_write(flow, links, path[stop - 1], path[stop]):
        stop += 1
    return path[start:stop]


def _finishes_write(flow: Dataflow, links: dict[Node, Link], previous: Link, link: Link) -> bool:
    terms = [flow.origin(node) for node in flow.inputs(link.add) if node is not link.skip]
    entry = link.plain_since
    adds_a_stream = any(
        term is entry or (term in links and not flow.depends([term], entry)) for term in terms
    )
    left_the_layer = len(scope_of(link.add)) < len(scope_of(previous.add))
    return flow.readers(previous.add) == [link.add] and not adds_a_stream and not left_the_layer


def _split(flow: Dataflow, path: list[Link]) -> list[list[Link]]:
    """Cut where a norm ends a stack of layers, rather than sits in each layer."""
    cuts = [index for index, link in enumerate(path) if index and link.on_stream]
    runs = [path[start:stop] for start, stop in pairwise([0, *cuts, len(path)])]
    stacks = [index for index, run in enumerate(runs) if len(_group(flow, run)) > 1]
    # Besides the stacks, allow one lone write before them (a positional convolution) and one after (a head).
    if not stacks or stacks[-1] - stacks[0] > 1 or stacks[0] > 1 or len(runs) - stacks[-1] > 2:
        return [path]
    if all(_ends_a_stack(flow, before, after[0]) for before, after in pairwise(runs)):
        return [runs[index] for index in stacks]
    return [path]


def _ends_a_stack(flow: Dataflow, before: list[Link], link: Link) -> bool:
    if len(before) == 1:
        return is_norm(flow, link) or all(is_dropout(flow, node) for node in link.on_stream)
    layer = scope_of(before[-1].add)
    return is_norm(flow, link) and scope_of(link.on_stream[0])[: len(layer)] != layer


def _group(flow: Dataflow, run: list[Link]) -> tuple[Write, ...]:
    writes: list[list[Link]] = []
    for link in run:
        if writes and flow.readers(link.source) == [link.add]:
            writes[-1].append(link)
        else:
            writes.append([link])
    return tuple(map(tuple, writes))


def _outermost(flow: Dataflow, chains: list[Chain]) -> list[Chain]:
    """Keep chains whose branches have weights, and of two nested chains the one that is the model's own."""
    branches = {
        index: {
            node
            for link in chain.links
            if link.branch_input
            for node in flow.between(link.branch_input, link.add)
        }
        for index, chain in enumerate(chains)
    }
    kept = {index for index, nodes in branches.items() if any(map(flow.has_weights, nodes))}
    first_adds = {chains[index].writes[0][0].add: index for index in kept}
    for outer in list(kept):
        for inner in (first_adds[node] for node in branches[outer].intersection(first_adds)):
            if inner != outer and _is_inside(flow, chains[inner], chains[outer], branches[outer]):
                longer = chains[inner].obstacle is None and len(chains[inner].writes) > len(
                    chains[outer].writes
                )
                kept.discard(outer if longer else inner)
    return [chains[index] for index in kept]


def _is_inside(flow: Dataflow, inner: Chain, outer: Chain, branches: set[Node]) -> bool:
    """Two streams that attend to each other are side by side: neither starts in a branch of the other."""
    entry = inner.writes[0][0].source
    return entry in branches or any(entry is link.branch_input for link in outer.links)
