"""Why a stream that looks like a residual chain is not a plain sum over depth."""

from dataclasses import dataclass
from enum import Enum

from torch import nn
from torch.fx import Node

from attnres_fx.passes import stream_ops
from attnres_fx.passes.dataflow import Dataflow, values_of
from attnres_fx.passes.graph import location_of, op_name, tensor_of
from attnres_fx.passes.links import Link
from attnres_fx.passes.norms import match_norm

_KEEP_PLAIN = "Only a plain sum can be rewritten"
_CHANNELS_FIRST = ("conv", "batch_norm", "group_norm", "instance_norm", "batchnorm", "groupnorm", "pool")
# What may stand between a stream and the op that shows which axis holds its features.
_KEEPING_AXES = ("split", "split_with_sizes", "chunk", "getitem", "slice", "pad", "relu", "gelu", "silu")


class Kind(Enum):
    """The cause, then the fix."""

    POST_NORM = (
        "a norm sits on the stream (post-norm), so no rewrite keeps the model's function",
        "To train it from scratch, pass post_norm=True",
    )
    SCALED = ("the stream is scaled between writes", f"{_KEEP_PLAIN}: scale the branch instead")
    EDITED = ("the stream is edited between writes", f"{_KEEP_PLAIN}: spell the edit as an add")
    MULTI_STREAM = ("each write is spread over several streams", f"{_KEEP_PLAIN}: use a single-stream model")
    CHANNELS_FIRST = ("the stream's features are not its last dimension", "Keep the stream as [..., width]")
    NATIVE = (
        "the model attends over its depth already",
        'It needs no apply: compile it with torch.compile(model, backend="attnres")',
    )


@dataclass(frozen=True)
class Obstacle:
    kind: Kind
    op: str
    location: str

    def __str__(self) -> str:
        cause, fix = self.kind.value
        return f"{cause}: `{self.op}` in {self.location}. {fix}."


def find_obstacle(flow: Dataflow, run: list[Link]) -> Obstacle | None:
    found = (
        _native(flow, run) or _channels_first(flow, run) or _multi_stream(flow, run) or _on_stream(flow, run)
    )
    if found is None:
        return None
    kind, node = found
    return Obstacle(kind, _name(flow, node), location_of(node))


def is_norm(flow: Dataflow, link: Link) -> bool:
    if any("norm" in _name(flow, node).lower() for node in link.on_stream):
        return True
    norms = map(match_norm, [form for node in (link.source, *link.on_stream) for form in flow.forms(node)])
    return any(norm is not None and not norm.nodes.isdisjoint(link.on_stream) for norm in norms)


def is_dropout(flow: Dataflow, node: Node) -> bool:
    return op_name(node) in stream_ops.DROPOUTS or isinstance(flow.submodule(node), nn.Dropout)


def _name(flow: Dataflow, node: Node) -> str:
    return op_name(node) or type(flow.submodule(node)).__name__


def _on_stream(flow: Dataflow, run: list[Link]) -> tuple[Kind, Node] | None:
    # What comes before the first add's branch reads the stream is part of the embedding.
    edited = [link for link in run if link.on_stream and (link is not run[0] or _skips_an_edit(flow, link))]
    for link in edited:
        if not is_norm(flow, link):
            node = link.on_stream[-1]
            return Kind.SCALED if op_name(node).removesuffix("_") in ("mul", "div") else Kind.EDITED, node
    for link in run:
        if (edit := _edit_in_place(flow, link)) is not None:
            return Kind.EDITED, edit
    return (Kind.POST_NORM, edited[0].on_stream[-1]) if edited else None


def _skips_an_edit(flow: Dataflow, link: Link) -> bool:
    return link.branch_input is not flow.origin(link.skip)


def _edit_in_place(flow: Dataflow, link: Link) -> Node | None:
    """An edit through a view, which no edge of the graph brings back to the stream."""
    views = flow.forms(flow.origin(link.skip))
    for view in views:
        for user in view.users:
            if user.args and user.args[0] is view and flow.order[user] < flow.order[link.add]:
                if (
                    user not in flow.carrier
                    and stream_ops.mutates(op_name(user))
                    and _shares(flow, view, link)
                ):
                    return user
                if user not in views and stream_ops.may_be_view(op_name(user), values_of(user)[0]):
                    views.append(user)
    return None


def _shares(flow: Dataflow, view: Node, link: Link) -> bool:
    """Whether `view` is the skip operand's memory and not a copy."""
    while op_name(view) in stream_ops.PARTIAL_VIEWS:
        view = view.all_input_nodes[0]
    form: Node | None = link.skip
    while form is not None and form is not view:
        form = flow.carrier.get(form)
    return form is view


def _branch_readers(flow: Dataflow, link: Link) -> list[Node]:
    readers = flow.readers(link.branch_input) if link.branch_input else []
    return [reader for reader in readers if reader is not link.add and flow.depends([link.add], reader)]


def _channels_first(flow: Dataflow, run: list[Link]) -> tuple[Kind, Node] | None:
    for link in run:
        stream = tensor_of(link.skip)
        readers = _branch_readers(flow, link)
        for reader in readers:
            if stream is not None and tensor_of(reader) is not None and _moves_features(reader, stream.dim()):
                return Kind.CHANNELS_FIRST, reader
        for reader in readers:
            if any(word in _name(flow, reader).lower() for word in _CHANNELS_FIRST):
                return Kind.CHANNELS_FIRST, reader
            if _name(flow, reader).lower().removesuffix("_") in _KEEPING_AXES:
                readers += [user for user in reader.users if user not in readers]
    return None


def _moves_features(reader: Node, rank: int) -> bool:
    """A channels-first norm by hand: it permutes dimension 1 to the end, or reduces over it."""
    dims = [dim for arg in reader.args[1:] for dim in (arg if isinstance(arg, (list, tuple)) else [arg])]
    return rank > 3 and {"permute": dims[-1:], "mean": dims[:1]}.get(op_name(reader)) == [1]


def _multi_stream(flow: Dataflow, run: list[Link]) -> tuple[Kind, Node] | None:
    spreads = [_spread(flow, link) for link in run if link.branch_input]
    return (Kind.MULTI_STREAM, spreads[0]) if spreads and spreads[0] and all(spreads) else None


def _spread(flow: Dataflow, link: Link) -> Node | None:
    """The op that makes a stream-sized term out of smaller ones, if the term is made so."""
    stream = tensor_of(link.skip)
    term = next((node for node in flow.inputs(link.add) if node is not link.skip), None)
    term = term and _before_views(term)
    if stream is None or term is None or op_name(term) != "mul":
        return None
    factors = map(tensor_of, flow.inputs(term))
    return term if all(factor is not None and factor.numel() < stream.numel() for factor in factors) else None


def _native(flow: Dataflow, run: list[Link]) -> tuple[Kind, Node] | None:
    """A running sum that sublayers see as one source among several."""
    readers = ((link, reader) for link in run[1:] for reader in _branch_readers(flow, link))
    return next(
        ((Kind.NATIVE, reader) for link, reader in readers if _takes_a_source(flow, link, reader)), None
    )


def _takes_a_source(flow: Dataflow, link: Link, reader: Node) -> bool:
    stream, result = tensor_of(link.skip), tensor_of(reader)
    if op_name(reader) in ("cat", "concat"):
        return stream is not None and result is not None and result.dim() > stream.dim()
    if op_name(reader) == "mul":
        return any(op_name(_before_views(factor)) == "softmax" for factor in flow.inputs(reader))
    return op_name(reader) in ("stack", "read")


def _before_views(node: Node) -> Node:
    while op_name(node) in stream_ops.CASTS | stream_ops.PARTIAL_VIEWS | {"unbind"}:
        node = node.all_input_nodes[0]
    return node
