"""For each add of a graph: which operand is the skip connection, and which add that comes from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from attnres_fx.passes import stream_ops
from attnres_fx.passes.dataflow import Dataflow, operand, values_of
from attnres_fx.passes.graph import op_name, tensor_of

# A value that went through one of these is a sublayer's output, no longer the stream.
_MIXING = ("linear", "matmul", "mm", "einsum", "conv", "attention", "embedding", "fft", "tensordot")
_SEARCH_LIMIT = 48


@dataclass(frozen=True)
class Link:
    add: Node
    position: int  # of the skip operand
    source: Node  # the previous add, or the value that enters the chain
    on_stream: tuple[Node, ...]  # ops from `source` to the skip operand, other than casts and reshapes
    branch_input: Node | None  # the stream value that the added term is computed from
    plain_since: Node  # the value from which only plain adds lead here
    plain_adds: int  # how many, with this one

    @property
    def skip(self) -> Node:
        return operand(self.add, self.position)


def find_links(flow: Dataflow) -> dict[Node, Link]:
    links: dict[Node, Link] = {}
    for node in flow.order:
        options = [link for position in _positions(node) if (link := _link(flow, links, node, position))]
        if not options:
            continue
        link = max(options, key=lambda link: _merit(flow, links, link, options))
        if (first := _opening_add(flow, link)) is not None and link.source not in links:
            links[first.add] = first
            link = replace(link, source=first.add, on_stream=(), plain_since=link.source, plain_adds=2)
        links[node] = link
    return links


def _positions(node: Node) -> list[int]:
    name = op_name(node)
    return stream_ops.skip_positions(name, *values_of(node)) if name in stream_ops.ADDS else []


def _opening_add(flow: Dataflow, link: Link) -> Link | None:
    """In `(embedding + bias) + f(embedding)`, only the second add shows that the first is on the stream."""
    if len(link.on_stream) != 1:
        return None
    (add,) = link.on_stream
    positions = [
        position for position in _positions(add) if flow.origin(operand(add, position)) is link.source
    ]
    return Link(add, positions[0], link.source, (), None, link.source, 1) if positions else None


def _merit(
    flow: Dataflow, links: dict[Node, Link], link: Link, options: list[Link]
) -> tuple[bool, bool, int, bool]:
    # In `x + scale * earlier_x` the later value is the stream, though it is the one computed from the other.
    one_stream = len({links[o.source].plain_since if o.source in links else o.source for o in options}) == 1
    read_here = link.branch_input is not None and flow.order[link.branch_input] >= flow.order[link.source]
    if read_here and link.branch_input and len(options) > 1:
        # A term added again, such as a position code, is upstream of the stream but feeds no sublayer.
        readers = [node for node in flow.readers(link.branch_input) if op_name(node) not in stream_ops.ADDS]
        read_here = any(flow.depends([link.add], reader) for reader in readers)
    return one_stream or read_here, not link.on_stream, link.plain_adds, link.branch_input is not None


def _link(flow: Dataflow, links: dict[Node, Link], add: Node, position: int) -> Link | None:
    skip = operand(add, position)
    terms = [node for node in flow.inputs(add) if node is not skip]
    entry: Link | None = None
    for value, path in _upstream(flow, links, skip):
        previous = links.get(value)
        # The MLP of `(x + attn) + mlp` is computed from the stream as it was one add earlier.
        candidates = (
            entry and entry.branch_input,
            value,
            previous and (previous.branch_input or previous.source),
        )
        branch_input = next((read for read in candidates if read and flow.depends(terms, read)), None)
        link = Link(add, position, value, path, branch_input, flow.origin(skip), 1)
        if previous and not path:
            return replace(link, plain_since=previous.plain_since, plain_adds=previous.plain_adds + 1)
        if previous and branch_input:
            return link
        if branch_input:
            entry = entry or link
    return entry


def _upstream(flow: Dataflow, links: dict[Node, Link], skip: Node) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Stream-sized values that `skip` is an edited copy of, nearest first, each with the edits."""
    pending: list[tuple[Node, tuple[Node, ...]]] = [(flow.origin(skip), ())]
    seen = {flow.origin(skip)}
    for value, path in pending:
        if _same_size(value, skip):
            yield value, path
        if value in links or _mixes(flow, value) or len(seen) > _SEARCH_LIMIT:
            continue
        for source in map(flow.origin, flow.inputs(value)):
            if source not in seen and source not in flow.weights and _may_be_stream(source, skip):
                seen.add(source)
                pending.append((source, (value, *path)))


def _mixes(flow: Dataflow, node: Node) -> bool:
    if (submodule := flow.submodule(node)) is not None:
        return any(parameter.dim() > 1 for parameter in submodule.parameters())
    return any(word in op_name(node) for word in _MIXING)


def _same_size(node: Node, skip: Node) -> bool:
    value, stream = tensor_of(node), tensor_of(skip)
    return stream is None or (value is not None and bool(value.numel() == stream.numel()))


def _may_be_stream(node: Node, skip: Node) -> bool:
    value, stream = tensor_of(node), tensor_of(skip)
    return value is None or stream is None or value.shape[-1:] == stream.shape[-1:] or _same_size(node, skip)
