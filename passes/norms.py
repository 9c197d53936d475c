"""Finds the RMSNorm or LayerNorm that consumes a tensor, however it is spelled."""

import contextlib
from dataclasses import dataclass

from torch.fx import Node

from attnres_fx.passes.algebra import (
    Biased,
    Inexpressible,
    Input,
    product,
    require,
    split_inverse_rms,
    split_vectors,
)
from attnres_fx.passes.effects import undisturbed
from attnres_fx.passes.evaluate import FLOATS, Evaluation, enclose
from attnres_fx.passes.graph import tensor_of
from attnres_fx.passes.layout import token_layout


@dataclass(frozen=True)
class Norm:
    """`output = normalised * (weight + weight_offset) + bias`, over the last dimension.

    `weight` and `bias` are inputs or attributes of the graph, shaped [width]. The dtype of `output` need not
    be that of the norm's input.
    """

    output: Node
    centered: bool
    eps: float
    weight: Node | None
    weight_offset: float
    bias: Node | None
    nodes: frozenset[Node]  # from the input (without it) to `output`; only `output` is used from outside


def match_norm(node: Node) -> Norm | None:
    """The norm of `node` that covers the most nodes, if there is one.

    A match specialises the graph on the width and on a symbolic eps.
    """
    tensor = tensor_of(node)
    if tensor is None or tensor.dtype not in FLOATS or not tensor.ndim:
        return None
    norms = []
    with contextlib.suppress(Inexpressible):
        evaluation = Evaluation(node, *token_layout(tensor.shape))
        for output in evaluation.terms:
            with contextlib.suppress(Inexpressible):
                norms.append(_norm_at(evaluation, output))
    if not norms:
        return None
    norm = max(norms, key=lambda norm: len(norm.nodes))
    evaluation.rely_on(evaluation.steps(norm.output))
    return norm


def _is_parameter(node: Node | None) -> bool:
    tensor = tensor_of(node)
    return node is None or (
        node.op in ("placeholder", "get_attr") and tensor is not None and tensor.ndim == 1
    )


def _norm_at(evaluation: Evaluation, output: Node) -> Norm:
    term = evaluation.terms[output]
    require(term.dims == evaluation.terms[evaluation.root].dims)
    value, bias = term.value, None
    if isinstance(atom := value.atom, Biased) and value.coefficient == 1:
        value, bias = atom.of, atom.bias
    value, weights = split_vectors(value)
    normalised = Input(centered=(Input(centered=True), 1) in value.powers)
    value, eps = split_inverse_rms(value, normalised, evaluation.width)
    require(value.is_close(product(normalised)) and len(weights) <= 1)
    weight, offset = weights[0] if weights else (None, 0.0)
    require(_is_parameter(weight) and _is_parameter(bias))

    steps = evaluation.steps(output)
    require(undisturbed({evaluation.root, *steps}))
    # A cast of the input may have other users: export hands a no-op cast on to the skip connection.
    casts = sorted(step for step in steps if evaluation.value_of(step) == product(Input()))
    nodes = enclose({step for step in steps if evaluation.follows_root(step)} - {*casts}, output)
    for cast in reversed(casts):
        with contextlib.suppress(Inexpressible):
            nodes = enclose({cast, *nodes}, output)
    return Norm(output, normalised.centered, eps, weight, offset, bias, nodes)
