"""A normal form in which all spellings of a norm, or of a read, are the same expression.

An expression is a coefficient times powers of atoms. It describes one token of one input tensor, so its only
axes are the width and, where the input is a stack, the sources.
"""

import math
from collections import Counter
from dataclasses import dataclass

from torch.fx import Node

WIDTH = "width"
SOURCE = "source"


class Inexpressible(Exception):
    """The computation has no normal form, and so is neither a norm nor a read."""


def require(condition: object) -> None:
    if not condition:
        raise Inexpressible


@dataclass(frozen=True)
class Input:
    centered: bool = False  # less its mean over the width


@dataclass(frozen=True)
class Vector:
    """A tensor that varies only along the width, such as a gain."""

    node: Node


@dataclass(frozen=True)
class Sum:
    axis: str
    of: "Product"


@dataclass(frozen=True)
class Offset:
    """`of + amount`, as in `1 + gain` and `variance + eps`."""

    of: "Product"
    amount: float


@dataclass(frozen=True)
class Biased:
    of: "Product"
    bias: Node


@dataclass(frozen=True)
class Softmax:
    """Over the sources."""

    of: "Product"


Atom = Input | Vector | Sum | Offset | Biased | Softmax


@dataclass(frozen=True)
class Product:
    coefficient: float = 1.0
    powers: frozenset[tuple[Atom, float]] = frozenset()

    def __mul__(self, other: "Product") -> "Product":
        powers: dict[Atom, float] = dict(self.powers)
        for atom, power in other.powers:
            powers[atom] = powers.get(atom, 0) + power
        require(all(powers.values()))  # x / x is not 1 at zero
        return Product(self.coefficient * other.coefficient, frozenset(powers.items()))

    def __pow__(self, exponent: float) -> "Product":
        if exponent != 2:  # the root of x * x is not x
            require(self.coefficient > 0 and all(_nonnegative(atom) for atom, _ in self.powers))
        require(0 < abs(exponent) <= 2)
        powers = frozenset((atom, power * exponent) for atom, power in self.powers)
        return Product(self.coefficient**exponent, powers)

    @property
    def monic(self) -> "Product":
        return Product(1.0, self.powers)

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is a multiple of exactly one."""
        return next((atom for atom, power in self.powers if power == 1 and len(self.powers) == 1), None)

    def is_close(self, other: "Product") -> bool:
        return self.powers == other.powers and math.isclose(self.coefficient, other.coefficient, rel_tol=1e-9)


def product(*atoms: Atom, coefficient: float = 1.0) -> Product:
    return Product(coefficient, frozenset(Counter(atoms).items()))


def _nonnegative(atom: Atom) -> bool:
    if isinstance(atom, Sum) or (isinstance(atom, Offset) and atom.amount > 0):
        return all(power % 2 == 0 or _nonnegative(inner) for inner, power in atom.of.powers)
    return False


def _varies(atom: Atom, axis: str) -> bool:
    if isinstance(atom, Input):
        return True
    if isinstance(atom, Vector | Biased) and axis == WIDTH:
        return True
    if isinstance(atom, Vector) or (isinstance(atom, Sum) and atom.axis == axis):
        return False
    return any(_varies(inner, axis) for inner, _ in atom.of.powers)


def total(value: Product, axis: str) -> Product:
    """The sum over `axis`, with every factor that is constant along it moved outside."""
    inside = frozenset(factor for factor in value.powers if _varies(factor[0], axis))
    return Product(value.coefficient, value.powers - inside) * product(Sum(axis, Product(1.0, inside)))


def mean(value: Product, width: int) -> Product:
    return total(value, WIDTH) * Product(1 / width)


def centered(value: Product) -> Product:
    require(isinstance(value.atom, Input))
    return product(Input(centered=True), coefficient=value.coefficient)


def add(left: Product, right: Product, width: int) -> Product:
    """The three sums that a norm has: plus a number, less the mean, and plus a bias."""
    for value, addend in ((left, right), (right, left)):
        if not addend.powers:
            require(value.coefficient)
            if not addend.coefficient:
                return value
            offset = Offset(value.monic, addend.coefficient / value.coefficient)
            return product(offset, coefficient=value.coefficient)
    for value, addend in ((left, right), (right, left)):
        if addend.is_close(mean(value, width) * Product(-1.0)):
            return centered(value)
        if isinstance(addend.atom, Vector) and addend.coefficient == 1:
            return product(Biased(value, addend.atom.node))
    raise Inexpressible


def inverse_rms(value: Product, eps: float, width: int) -> Product:
    return add(mean(value**2, width), Product(eps), width) ** -0.5


def split_inverse_rms(value: Product, of: Input, width: int) -> tuple[Product, float]:
    """`(rest, eps)` such that `value` is `rest * inverse_rms(of, eps)`."""
    squares = total(product(of, of), WIDTH)
    for atom, power in value.powers:
        base, amount = (atom.of, atom.amount) if isinstance(atom, Offset) else (product(atom), 0.0)
        if power == -0.5 and base == squares:
            rest = Product(value.coefficient / math.sqrt(width), value.powers - {(atom, power)})
            return rest, float(f"{amount / width:.14g}")  # undoes the rounding of eps * width / width
    raise Inexpressible


def split_vectors(value: Product) -> tuple[Product, list[tuple[Node, float]]]:
    """`(rest, vectors)` such that `value` is `rest` times every `node + offset` in `vectors`."""
    rest, vectors = set(value.powers), []
    for atom, power in value.powers:
        base, amount = (atom.of.atom, atom.amount) if isinstance(atom, Offset) else (atom, 0.0)
        if power == 1 and isinstance(base, Vector):
            rest.remove((atom, power))
            vectors.append((base.node, amount))
    return Product(value.coefficient, frozenset(rest)), sorted(vectors)
