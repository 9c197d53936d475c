"""The two-phase schedule: reads that share finished sources load them once, in a far pass."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from attnres_fx.codegen.mix_plan import SOURCES_PER_LAUNCH
from attnres_fx.codegen.score_plan import MOST_READS
from attnres_fx.codegen.steps import far_mix, far_softmax, fused_read, score_sources, stack_directions
from attnres_fx.internals.inductor import memory_budget, recompute_in, region_of, static_size
from attnres_fx.passes.cost import Prices, choose_groups, prices_for, recomputing_is_cheap
from attnres_fx.passes.fuse import SUMMED, item, value_of
from attnres_fx.passes.graph import tensor_of
from attnres_fx.passes.motion import Motion, hoist

SOURCES, ADDENDS, FAR, FAR_LSE, QUERY, GAIN = range(6)  # arguments of `fused_read`

# Later than every checkpoint region, so the partitioner saves a far pass's sources and not its mixes.
_FAR_REGION = sys.maxsize
_NARROW = torch.bfloat16  # fp16 lacks the range of an fp32 sum


@dataclass
class _Group:
    reads: list[Node]
    far: list[Node]
    row: int  # of the first read's direction
    scores: list[tuple[list[Node], Node]] = field(default_factory=list)  # sources, and their scores

    @property
    def end(self) -> int:
        return self.row + len(self.reads)


def schedule(graph: Graph, kind: str = "auto", recompute: bool | None = None) -> None:
    """Give far passes to the `fused_read` steps that gain from them.

    With `recompute` the backward pass makes the far mixes again and none is saved.
    """
    motion = Motion(graph)
    for reads in _chains(graph, motion):
        checkpointed = any(region_of(read) is not None for read in reads)
        lean = checkpointed or (_should_recompute(graph, reads) if recompute is None else recompute)
        if groups := _groups(reads, motion, prices_for(reads[-1].meta["stream"], kind, lean)):
            _emit(groups, _narrow_sums(reads), lean, checkpointed)


def _should_recompute(graph: Graph, reads: list[Node]) -> bool:
    inputs = map(tensor_of, graph.find_nodes(op="placeholder"))
    matrices = [value for value in inputs if isinstance(value, torch.nn.Parameter) and value.ndim == 2]
    weights = sum(static_size(matrix.numel()) or 0 for matrix in matrices)
    return memory_budget() < 1 or recomputing_is_cheap(reads[-1].meta["stream"], len(reads), weights)


def _nodes(read: Node, place: int) -> list[Node]:
    return list(read.args[place])  # type: ignore[arg-type]


def _vectors(read: Node) -> tuple[Any, Any]:
    return read.args[QUERY], read.args[GAIN]


def _chains(graph: Graph, motion: Motion) -> Iterator[list[Node]]:
    """Reads that start from one source, and whose queries are all there at the first of them."""
    chains: dict[object, list[Node]] = {}
    for read in graph.find_nodes(op="call_function", target=fused_read):
        oldest = min(_nodes(read, SOURCES), default=read)
        key = (
            oldest,
            motion.stretch(read),
            read.meta["stream"].dtype,
            read.kwargs["eps"],
        )
        if key in chains and not all(motion.can_hoist(vector, chains[key][0]) for vector in _vectors(read)):
            yield chains.pop(key)
        chains.setdefault(key, []).append(read)
    yield from chains.values()


def _groups(reads: list[Node], motion: Motion, prices: Prices) -> list[_Group]:
    bits: dict[Node, int] = {}
    counts, shareable = [], []
    for read in reads:
        sources = _nodes(read, SOURCES)
        for source in sources:
            if source not in bits:
                bits[source] = 1 << len(bits) if motion.is_settled(source, read) else 0
        # The read kernel needs a near source: the sum it makes, or else the newest.
        near = None if read.args[ADDENDS] else max(sources)
        counts.append(len(sources) + (near is None))
        shareable.append(sum(bits[source] for source in {*sources} - {near}))

    groups: list[_Group] = []
    for group in choose_groups(counts, shareable, prices):
        if group.far:
            far = [
                source
                for source in dict.fromkeys(_nodes(reads[group.start], SOURCES))
                if bits[source] & group.far
            ]
            groups.append(_Group(reads[group.start : group.stop], far, groups[-1].end if groups else 0))
    return groups


def _narrow_sums(reads: list[Node]) -> torch.dtype:
    """Gives the far passes' dtype: bf16 if each write was rounded to it already, as under autocast.

    A running sum keeps the stream's dtype. One that is finished, or is a single write, is stored in bf16.
    """
    stream, summing = reads[0].meta["stream"].dtype, [read for read in reads if read.args[ADDENDS]]
    addends = [[value_of(addend).dtype for addend in _nodes(read, ADDENDS)] for read in summing]
    if stream != torch.float32 or not summing or not all(_NARROW in dtypes for dtypes in addends):
        return stream
    for read, dtypes in zip(summing, addends, strict=True):
        summed = next(user for user in read.users if user.args[1] == SUMMED)
        if all(
            user.target is fused_read and (len(dtypes) == 1 or summed not in _nodes(user, ADDENDS))
            for user in summed.users
        ):
            read.update_kwarg("summed", _NARROW)
            summed.meta["example_value"] = value_of(summed).to(_NARROW)
    return _NARROW


def _windows(groups: list[_Group]) -> Iterator[tuple[list[Node], list[_Group]]]:
    """Sources to score together, and the consecutive groups that get those scores."""
    users = defaultdict(list)
    for index, group in enumerate(groups):
        for source in group.far:
            users[source].append(index)
    batches = defaultdict(list)
    for source, indices in users.items():
        batches[tuple(indices)].append(source)
    for key, sources in batches.items():
        waiting = [groups[index] for index in key]
        while waiting:
            served = waiting[:1]
            for group in waiting[1:]:
                if group.row == served[-1].end and group.end - served[0].row <= MOST_READS:
                    served.append(group)
            waiting = waiting[len(served) :]
            for first in range(0, len(sources), SOURCES_PER_LAUNCH):
                yield sources[first : first + SOURCES_PER_LAUNCH], served


def _step(before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        step = before.graph.call_function(function, args, kwargs)
    step.meta |= {key: value for key, value in before.meta.items() if key in ("stack_trace", "stream")}
    return step


def _emit(groups: list[_Group], dtype: torch.dtype, recompute: bool, checkpointed: bool) -> None:
    reads = [read for group in groups for read in group.reads]
    first = reads[0]

    queries, gains = map(list, zip(*map(_vectors, reads), strict=True))
    for vector in (*queries, *gains):
        hoist(vector, first)
    stack = _step(first, stack_directions, queries, gains, dtype=dtype)
    directions, terms = item(stack, 0), item(stack, 1)

    common: dict[Node, Node] = {}  # the far kernels take sources of one dtype
    for group in groups:
        for source in (source for source in group.far if source not in common):
            differs = value_of(source).dtype != dtype
            common[source] = (
                _step(group.reads[0], torch.ops.aten.to.dtype, source, dtype) if differs else source
            )
    for sources, served in _windows(groups):
        sources, sizes = [common[source] for source in sources], [len(group.reads) for group in served]
        settings = dict(first=served[0].row, sizes=sizes, eps=first.kwargs["eps"])
        step = _step(served[0].reads[0], score_sources, sources, directions, terms, **settings)
        recompute_in(step, _FAR_REGION if checkpointed else None)
        for index, group in enumerate(served):
            group.scores.append((sources, item(step, index)))
    for group in groups:
        _emit_far_pass(group, stack, recompute)


def _emit_far_pass(group: _Group, stack: Node, recompute: bool) -> None:
    batches, scores = map(list, zip(*group.scores, strict=True))
    first, sources = group.reads[0], [source for batch in batches for source in batch]
    softmax = _step(first, far_softmax, scores)
    mix = _step(first, far_mix, sources, item(softmax, 0))
    recompute_in(mix, _FAR_REGION if recompute else None)
    for index, read in enumerate(group.reads):
        near = list((Counter(_nodes(read, SOURCES)) - Counter(group.far)).elements())
        direction = item(stack, 2 + group.row + index)
        read.args = (
            near,
            read.args[ADDENDS],
            item(mix, index),
            item(softmax, 1 + index),
            direction,
            None,
            *read.args[GAIN + 1 :],
        )
