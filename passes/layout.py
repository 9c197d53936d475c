"""Follows the axes of an expression through broadcasts, reshapes and contractions."""

import math
import re
import string
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnres_fx.internals.symbols import always_equal
from attnres_fx.passes.algebra import SOURCE, WIDTH, Product, require, total

Axis = str | int  # WIDTH, SOURCE, or the number of a token dimension
Dim = tuple[Axis, ...]  # the axes merged into one dimension; none if its size is 1
Sizes = Mapping[Axis, Any]


@dataclass(frozen=True)
class Term:
    """A tensor: what it holds, and which axes each of its dimensions runs over."""

    value: Product
    dims: tuple[Dim, ...] = ()

    def __post_init__(self) -> None:
        axes = [axis for dim in self.dims for axis in dim]
        require(len(axes) == len(set(axes)))


def token_layout(shape: Sequence[Any]) -> tuple[tuple[Dim, ...], dict[Axis, Any]]:
    """The dimensions, and the sizes of the axes, of a tensor shaped [..., width]."""
    sizes: dict[Axis, Any] = {**dict(enumerate(shape[:-1])), WIDTH: shape[-1]}
    return tuple(() if always_equal(size, 1) else (axis,) for axis, size in sizes.items()), sizes


def regroup(dims: Sequence[Dim], shape: Sequence[Any], sizes: Sizes) -> tuple[Dim, ...]:
    """The dimensions after a reshape. Axes may merge, but not split."""
    axes = [axis for dim in dims for axis in dim]
    groups = []
    for size in shape:
        group: list[Axis] = []
        while not always_equal(math.prod(sizes[axis] for axis in group), size):
            require(axes)
            group.append(axes.pop(0))
        groups.append(tuple(group))
    require(not axes)
    return tuple(groups)


def _meet(left: Dim, right: Dim) -> Dim:
    require(not left or not right or left == right)
    return left or right


def broadcast(left: Term, right: Term) -> tuple[Dim, ...]:
    rank = max(len(left.dims), len(right.dims))
    return tuple(map(_meet, *(((),) * (rank - len(term.dims)) + term.dims for term in (left, right))))


def multiply(left: Term, right: Term) -> Term:
    return Term(left.value * right.value, broadcast(left, right))


def sum_over(value: Product, dims: Sequence[Dim]) -> Product:
    for axis in (axis for dim in dims for axis in dim):
        require(axis in (WIDTH, SOURCE))
        value = total(value, str(axis))
    return value


def contract(terms: Sequence[Term], labels: Sequence[Sequence[Hashable]], kept: Sequence[Hashable]) -> Term:
    """An einsum, with one label for each dimension of each term."""
    value = Product()
    dims: dict[Hashable, Dim] = {}
    for term, names in zip(terms, labels, strict=True):
        require(len(term.dims) == len(names) == len(set(names)))
        value *= term.value
        for name, dim in zip(names, term.dims, strict=True):
            dims[name] = _meet(dims.get(name, ()), dim)
    whole = Term(value, tuple(dims.values()))
    summed = [dim for name, dim in dims.items() if name not in kept]
    return Term(sum_over(whole.value, summed), tuple(dims[name] for name in kept))


def _labels(subscripts: str, rank: int) -> list[Hashable]:
    """Dimensions under an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = subscripts.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def in_letters(pattern: str) -> str:
    """An equation whose axes are words, with a letter for each word."""
    letters = dict(zip(dict.fromkeys(re.findall(r"\w+", pattern)), string.ascii_letters, strict=False))
    return re.sub(r"\w+", lambda word: letters[word[0]], pattern)


def einsum(equation: str, terms: Sequence[Term], rank: int) -> Term:
    """`rank` is that of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(
            sorted(name for name in inputs if name.isalpha() and inputs.count(name) == 1)
        )
    labels = [_labels(text, len(term.dims)) for text, term in zip(inputs.split(","), terms, strict=True)]
    return contract(terms, labels, _labels(output, rank))


def matmul(left: Term, right: Term, rank: int) -> Term:
    rows, columns = "i" * (len(left.dims) > 1), "j" * (len(right.dims) > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right), rank)
