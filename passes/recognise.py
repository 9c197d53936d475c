"""Replaces AttnRes reads that a model spells by hand with the read op."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from attnres_fx.internals.symbols import always_equal
from attnres_fx.ops import MAX_SOURCES, MAX_WIDTH, READ
from attnres_fx.passes import algebra
from attnres_fx.passes.algebra import SOURCE, WIDTH, Inexpressible, Input, Product, product, require
from attnres_fx.passes.effects import Writes, undisturbed
from attnres_fx.passes.evaluate import Evaluation, enclose, is_incidental
from attnres_fx.passes.graph import op_name
from attnres_fx.passes.layout import regroup, token_layout
from attnres_fx.passes.stacks import Slice, float_tensor, stacked_dim, static_size, unflattened, unstack


@dataclass(frozen=True)
class _Formula:
    """A read times `scale`, whose query is `sharpness` times the product of every `node + offset`."""

    vectors: list[tuple[Node, float]]
    sharpness: float
    eps: float
    scale: float


@dataclass(frozen=True)
class _Match:
    output: Node
    sources: list[Slice]
    formula: _Formula
    steps: set[Node]


def recognise_reads(gm: GraphModule) -> int:
    """Rewrite `gm` in place, without entering subgraphs, and return the number of reads found."""
    if not any("softmax" in op_name(node) for node in gm.graph.nodes):
        return 0
    writes = Writes(gm.graph)
    builder = _Builder(gm.graph, writes)
    replaced: set[Node] = set()
    count = 0
    for stack in list(gm.graph.nodes):
        for match in _reads_of(stack, writes):
            match.output.replace_all_uses_with(builder.read(match))
            replaced.update([stack], match.steps, *(source.through for source in match.sources))
            count += 1
    if count:
        # Not `eliminate_dead_code`, which would also drop the user's in-place method calls.
        for node in sorted(replaced, reverse=True):
            if _is_unused(node):
                _erase(node)
        gm.graph.lint()
        gm.recompile()
    return count


def _reads_of(stack: Node, writes: Writes) -> list[_Match]:
    if (dim := stacked_dim(stack)) is None:
        return []
    with contextlib.suppress(Inexpressible):
        shape = list(float_tensor(stack).shape)
        require(0 < static_size(shape.pop(dim)) <= MAX_SOURCES)
        evaluation = _evaluate(stack, dim, shape)
        require(
            evaluation.width <= MAX_WIDTH and any("softmax" in op_name(node) for node in evaluation.terms)
        )
        sources = unstack(stack, dim, writes)
        # Taking in the views around the read puts it next to the add and the norm that it can fuse.
        if inner := unflattened(sources, writes):
            with contextlib.suppress(Inexpressible):
                inner_shape = list(float_tensor(inner[0].node).shape)
                if matches := list(_matches(_evaluate(stack, dim, inner_shape), inner, inner_shape)):
                    return matches
        return list(_matches(evaluation, sources, shape))
    return []


def _evaluate(stack: Node, dim: int, source_shape: list[Any]) -> Evaluation:
    shape = list(float_tensor(stack).shape)
    count = static_size(shape.pop(dim))
    require(source_shape and always_equal(source_shape[-1], shape[-1]))
    dims, sizes = token_layout(source_shape)
    dims = regroup(dims, shape, sizes)
    return Evaluation(
        stack, (*dims[:dim], (SOURCE,) if count > 1 else (), *dims[dim:]), sizes | {SOURCE: count}
    )


def _matches(evaluation: Evaluation, sources: list[Slice], shape: list[Any]) -> Iterator[_Match]:
    """The reads, each taken as far as it goes."""
    dims, _ = token_layout(shape)
    taken: set[Node] = set()
    for output, term in reversed(evaluation.terms.items()):
        with contextlib.suppress(Inexpressible):
            require(term.dims == dims and output not in taken)
            formula = _formula(term.value, len(sources), evaluation.width)
            steps = evaluation.steps(output)
            # The stack and the keys may serve other reads too. The weights may not.
            weighted: set[Node] = set()
            for step in sorted(steps):
                if "softmax" in op_name(step) or not weighted.isdisjoint(step.all_input_nodes):
                    weighted.add(step)
            enclose(weighted, output)
            require(undisturbed({evaluation.root, *steps}))
            evaluation.rely_on(steps)
            taken |= steps
            yield _Match(output, sources, formula, steps)


def _formula(value: Product, count: int, width: int) -> _Formula:
    mixed = value.monic if count == 1 else _summand(value, SOURCE)
    weights = Product(1.0, mixed.powers - {(Input(), 1)}).atom
    if not isinstance(weights, algebra.Softmax) or mixed != product(Input(), weights):
        raise Inexpressible
    dot, eps = algebra.split_inverse_rms(weights.of, Input(), width)
    keys, vectors = algebra.split_vectors(_summand(dot, WIDTH))
    require(keys == product(Input()) and vectors)
    return _Formula(vectors, dot.coefficient, eps, value.coefficient)


def _summand(value: Product, axis: str) -> Product:
    if not isinstance(value.atom, algebra.Sum) or value.atom.axis != axis:
        raise Inexpressible
    return value.atom.of


class _Builder:
    """Adds the nodes of a read, each with the example value that later passes expect."""

    def __init__(self, graph: Graph, writes: Writes) -> None:
        self.graph, self.writes = graph, writes
        self._made: dict[tuple[Any, ...], Node] = {}

    def read(self, match: _Match) -> Node:
        output, formula = match.output, match.formula
        expected = float_tensor(output)
        sources = [self._source(source) for source in match.sources]
        dtype = functools.reduce(torch.promote_types, (float_tensor(source).dtype for source in sources))
        if (wide := torch.promote_types(dtype, expected.dtype)) != dtype:
            # A read has its widest source's dtype, and must not round what the model kept wide.
            sources[0] = self._call(output, "to", sources[0], wide)
        query, gain = self._query_and_gain(formula, output)
        with self.graph.inserting_before(output):
            read = self.graph.call_function(READ, (sources, query, gain, formula.eps, formula.scale))
        _describe(read, output, expected.to(wide).clone(memory_format=torch.contiguous_format))
        if not all(float_tensor(source).is_contiguous() for source in sources):
            read = self._call(output, "contiguous", read)  # the stack was, and a later view may count on it
        return read if wide == expected.dtype else self._call(output, "to", read, expected.dtype)

    def _source(self, source: Slice) -> Node:
        node = source.node
        if source.select:
            node = self._call(source.copied_at, "select", node, *source.select)
        if self.writes.changes_after(source.node, source.copied_at):
            node = self._call(source.copied_at, "clone", node, shared=False)
        return node

    def _query_and_gain(self, formula: _Formula, before: Node) -> tuple[Node, Node | None]:
        call = functools.partial(self._call, before, shared=False)

        def widened(node: Node) -> Node:
            return node if float_tensor(node).dtype.itemsize >= 4 else call("float", node)

        vectors = []
        for node, offset in formula.vectors:
            flat = node if float_tensor(node).ndim == 1 else call("reshape", node, -1)
            vectors.append(call("add", widened(flat), offset) if offset else flat)
        query = vectors.pop()
        gain = vectors.pop(0) if vectors else None
        factors: list[Any] = [] if math.isclose(formula.sharpness, 1) else [formula.sharpness]
        for factor in factors + vectors:
            query = call("mul", widened(query), factor)
        return query, gain

    def _call(self, before: Node, method: str, *args: Any, shared: bool = True) -> Node:
        """Shared nodes are made once, so that the scheduler sees which sources reads have in common."""
        node = self._made.get((method, *args)) if shared else None
        if node is None or node > before:
            with self.graph.inserting_before(before):
                node = self._made[method, *args] = self.graph.call_method(method, args)
            _describe(node, before, getattr(Tensor, method)(*map_arg(args, float_tensor)))
        return node


def _describe(node: Node, like: Node, value: Tensor) -> None:
    node.meta = {key: like.meta[key] for key in ("stack_trace", "nn_module_stack") if key in like.meta}
    node.meta["example_value" if "example_value" in like.meta else "val"] = value


def _is_unused(node: Node) -> bool:
    return all(is_incidental(user, node) and _is_unused(user) for user in node.users)


def _erase(node: Node) -> None:
    while node.users:
        _erase(next(iter(node.users)))
    node.graph.erase_node(node)
