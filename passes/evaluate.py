"""Evaluates what a graph computes from one tensor into the normal form of `algebra`."""

import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from attnres_fx.internals.symbols import always_equal, hint, is_stock, specialise
from attnres_fx.passes import algebra, layout
from attnres_fx.passes.algebra import SOURCE, WIDTH, Inexpressible, Input, Product, product, require
from attnres_fx.passes.graph import argument, op_name, tensor_of
from attnres_fx.passes.layout import Dim, Sizes, Term

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CASTS = {"to", "_to_copy", "type", "type_as", "float", "double", "half", "bfloat16"}
# Each keeps the order of the elements whenever it keeps their number.
RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"}
RESHAPES |= {"unsqueeze", "expand", "expand_as", "select", "slice", "getitem", "contiguous", "clone", "alias"}
_PERMUTES = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "numpy_T"}
_ALIASES = CASTS | RESHAPES | _PERMUTES | {"getattr"}
_METADATA = {"size", "sym_size", "dim", "numel", "sym_numel", "_assert_tensor_metadata"}


def dim_argument(node: Node, position: int, default: int | None = None) -> Any:
    return argument(node, position, "dim", node.kwargs.get("axis", default))


class Evaluation:
    """The terms of all nodes that follow from `root` by the operations found in norms and reads."""

    def __init__(self, root: Node, dims: tuple[Dim, ...], sizes: Sizes) -> None:
        width = hint(sizes[WIDTH]) or 0
        require(width > 1)
        self.root, self.sizes, self.width = root, sizes, int(width)
        self.terms = {root: Term(product(Input()), dims)}
        self._tuples: dict[Node, tuple[Term, ...]] = {}
        self._vectors: dict[Node, Term] = {}  # computed without the root, like `1 + gain`
        self._symbols: dict[Node, list[Any]] = defaultdict(list)

        pending, seen = sorted(root.users), set(root.users)
        while pending:
            node = heapq.heappop(pending)
            with contextlib.suppress(Inexpressible):
                result = self._evaluate(node)
                if isinstance(result, Term):
                    self.terms[node] = result
                else:
                    self._tuples[node] = result
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)

    def steps(self, output: Node) -> set[Node]:
        """The evaluated nodes that lead to `output`, with it and without the root."""
        found, pending = set(), [output]
        while pending:
            node = pending.pop()
            evaluated = node in self.terms or node in self._tuples or node in self._vectors
            if evaluated and node is not self.root and node not in found:
                found.add(node)
                pending += node.all_input_nodes
        return found

    def value_of(self, node: Node) -> Product | None:
        return self.terms[node].value if node in self.terms else None

    def follows_root(self, node: Node) -> bool:
        return node in self.terms or node in self._tuples

    def rely_on(self, steps: Collection[Node]) -> None:
        """Guard on the symbolic numbers that were taken at their traced values."""
        for value in (self.sizes[WIDTH], *(value for node in steps for value in self._symbols[node])):
            specialise(value)

    def _evaluate(self, node: Node) -> Term | tuple[Term, ...]:
        name, operand = op_name(node), argument(node, 0, "input")
        require(is_stock(node.target) and node.kwargs.get("out") is None)
        if name == "getitem" and operand in self._tuples:
            require(node.args[1] in range(len(self._tuples[operand])))
            return self._tuples[operand][argument(node, 1, "index")]
        if name.endswith("_"):  # in place is the same as out of place on a tensor that nothing else sees
            require(operand in self.terms and operand is not self.root and len(operand.users) == 1)
            require(op_name(operand) not in _ALIASES)
            name = name[:-1]
        require(name in _RULES)
        result = _RULES[name](self, node, name)
        if isinstance(result, Term):
            tensor = tensor_of(node)
            require(tensor is not None and tensor.dtype in FLOATS and tensor.ndim == len(result.dims))
        return result

    def _number(self, node: Node, operand: Any) -> float | None:
        if isinstance(operand, Node):
            operand = operand.meta.get("example_value", operand.meta.get("val"))
        number = hint(operand)
        if number is not None:
            require(math.isfinite(number))
            self._symbols[node].append(operand)
        return number

    def _operand(self, node: Node, position: int, name: str) -> Term:
        return self._term(node, argument(node, position, name))

    def _term(self, node: Node, operand: Any) -> Term:
        if (number := self._number(node, operand)) is not None:
            return Term(Product(number))
        tensor = tensor_of(operand)
        if tensor is None or tensor.dtype not in FLOATS:
            raise Inexpressible
        if known := self.terms.get(operand) or self._vectors.get(operand):
            return known
        dims = layout.regroup([(WIDTH,)], tensor.shape, self.sizes)
        name = op_name(operand)
        shifts = name == "add" and sum(tensor_of(part) is not None for part in operand.args) == 1
        if shifts or name in _ALIASES or name in ("mul", "div"):
            with contextlib.suppress(Inexpressible):
                result = self._evaluate(operand)
                if isinstance(result, Term):
                    return self._vectors.setdefault(operand, result)
        return Term(product(algebra.Vector(operand)), dims)

    def _reshape(self, node: Node, name: str) -> Term:
        before, after = tensor_of(argument(node, 0, "input")), tensor_of(node)
        if before is None or after is None:
            raise Inexpressible
        require(before.device == after.device and (name in CASTS or before.dtype == after.dtype))
        if name == "getitem":
            index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
            require(all(part is None or part is ... or isinstance(part, int | slice) for part in index))
        term = self._operand(node, 0, "input")
        return Term(term.value, layout.regroup(term.dims, after.shape, self.sizes))

    def _permute(self, node: Node, name: str) -> Term:
        require(node.args and len(node.all_input_nodes) == 1)
        require(name != "getattr" or node.args[1] in ("T", "mT"))
        term = self._operand(node, 0, "input")
        # Run it on a tensor whose sizes are its dimensions' numbers.
        probe = torch.empty(tuple(range(len(term.dims))), device="meta")
        function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        order = function(probe, *node.args[1:], **node.kwargs).shape
        return Term(term.value, tuple(term.dims[dim] for dim in order))

    def _arithmetic(self, node: Node, name: str) -> Term:
        require(len(node.args) <= 2 and node.kwargs.keys() <= {"input", "other"})
        left, right = self._operand(node, 0, "input"), self._operand(node, 1, "other")
        if name.startswith("r"):
            name, left, right = name[1:], right, left
        dims = layout.broadcast(left, right)
        if name in ("add", "sub"):
            sign = Product(1.0 if name == "add" else -1.0)
            return Term(algebra.add(left.value, sign * right.value, self.width), dims)
        return Term(left.value * (right.value if name == "mul" else right.value**-1), dims)

    def _power(self, node: Node, name: str) -> Term:
        exponent = _EXPONENTS.get(name) or self._number(node, argument(node, 1, "exponent"))
        term = self._operand(node, 0, "input")
        return Term(term.value ** (exponent or 0), term.dims)

    def _reduce(self, node: Node, term: Term, which: Any) -> tuple[Term, int]:
        """The sum over dimensions `which`, and the number of elements in it."""
        which = which if isinstance(which, list | tuple) else [which]
        require(which and term.dims and all(type(dim) is int for dim in which))
        chosen = {dim % len(term.dims) for dim in which}
        value = layout.sum_over(term.value, [term.dims[dim] for dim in chosen])
        if (tensor := tensor_of(node)) is not None:
            keep = tensor.ndim == len(term.dims)
        else:
            keep = argument(node, 3, "keepdim", False)  # var_mean returns a pair
        dims = tuple(() if i in chosen else dim for i, dim in enumerate(term.dims) if keep or i not in chosen)
        axes = [axis for dim in chosen for axis in term.dims[dim]]
        return Term(value, dims), math.prod(
            self.width if axis == WIDTH else self.sizes[axis] for axis in axes
        )

    def _sum(self, node: Node, name: str) -> Term:
        term, count = self._reduce(node, self._operand(node, 0, "input"), dim_argument(node, 1))
        return Term(term.value * Product(1 / count if name == "mean" else 1.0), term.dims)

    def _length(self, node: Node, name: str) -> Term:
        require(argument(node, 1, "p", node.kwargs.get("ord")) in (None, 2, "fro"))
        term, which = self._operand(node, 0, "input"), dim_argument(node, 2)
        require(not isinstance(which, list | tuple) or len(which) == 1)
        squares, _ = self._reduce(node, Term(term.value**2, term.dims), which)
        return Term(squares.value**0.5, squares.dims)

    def _variance(self, node: Node, name: str) -> Term | tuple[Term, ...]:
        term = self._operand(node, 0, "input")
        deviations = Term(algebra.centered(term.value) ** 2, term.dims)
        squares, _ = self._reduce(node, deviations, dim_argument(node, 1))
        require(squares.value.powers == algebra.total(deviations.value, WIDTH).powers)
        require(node.kwargs.get("correction", argument(node, 2, "unbiased")) == 0)
        variance = algebra.mean(deviations.value, self.width)
        spread = Term(variance**0.5 if name.startswith("std") else variance, squares.dims)
        mean = Term(algebra.mean(term.value, self.width), squares.dims)
        return (spread, mean) if name.endswith("mean") else spread

    def _norm(self, node: Node, name: str) -> Term | tuple[Term, ...]:
        term, shape = self._operand(node, 0, "input"), argument(node, 1, "normalized_shape")
        require(isinstance(shape, list | tuple) and len(shape) == 1 and term.dims[-1:] == ((WIDTH,),))
        if name.endswith("layer_norm"):
            value = algebra.centered(term.value)
            bias, eps = argument(node, 3, "bias"), argument(node, 4, "eps", 1e-5)
        else:
            value, bias, eps = term.value, None, argument(node, 3, "eps")
        if eps is None and (tensor := tensor_of(argument(node, 0, "input"))) is not None:
            eps = torch.finfo(torch.promote_types(tensor.dtype, torch.float32)).eps
        if (eps := self._number(node, eps)) is None:
            raise Inexpressible
        value *= algebra.inverse_rms(value, eps, self.width)
        if argument(node, 2, "weight") is not None:
            value *= self._operand(node, 2, "weight").value
        if bias is not None:
            value = algebra.add(value, self._term(node, bias).value, self.width)
        return Term(value, term.dims) if name in ("layer_norm", "rms_norm") else (Term(value, term.dims),)

    def _softmax(self, node: Node, name: str) -> Term:
        term, dim = self._operand(node, 0, "input"), dim_argument(node, 1)
        require(SOURCE in self.sizes and term.dims and type(dim) is int)
        require(term.dims[dim] == (() if always_equal(self.sizes[SOURCE], 1) else (SOURCE,)))
        return Term(product(algebra.Softmax(term.value)), term.dims)

    def _contract(self, node: Node, name: str) -> Term:
        if (tensor := tensor_of(node)) is None:
            raise Inexpressible
        if name == "einsum":
            equation, *rest = node.args
            if isinstance(last := node.args[-1], str):  # einops' version, which torch 2.11 does not inline
                equation, rest = layout.in_letters(last), list(node.args[:-1])
            require(isinstance(equation, str))
            operands = rest[0] if isinstance(rest[0], list | tuple) else rest
            return layout.einsum(str(equation), [self._term(node, part) for part in operands], tensor.ndim)
        left = self._operand(node, 0, "input")
        if name == "linear":
            require(argument(node, 2, "bias") is None)
            weight = self._operand(node, 1, "weight")
            return layout.matmul(left, Term(weight.value, weight.dims[::-1]), tensor.ndim)
        return layout.matmul(left, self._operand(node, 1, "other"), tensor.ndim)


_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_RULES: dict[str, Callable[[Evaluation, Node, str], Term | tuple[Term, ...]]] = {
    **dict.fromkeys(CASTS | RESHAPES, Evaluation._reshape),
    **dict.fromkeys([*_PERMUTES, "getattr"], Evaluation._permute),
    **dict.fromkeys(["add", "sub", "rsub", "mul", "div", "rdiv", "rtruediv"], Evaluation._arithmetic),
    **dict.fromkeys([*_EXPONENTS, "pow"], Evaluation._power),
    **dict.fromkeys(["sum", "mean"], Evaluation._sum),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], Evaluation._length),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], Evaluation._variance),
    **dict.fromkeys(["layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"], Evaluation._norm),
    **dict.fromkeys(["softmax", "_softmax"], Evaluation._softmax),
    **dict.fromkeys(["einsum", "linear", "matmul", "mm", "bmm", "mv"], Evaluation._contract),
}


def is_incidental(user: Node, node: Node) -> bool:
    """Whether `user` looks only at the sizes of `node`, or is an unused part of its result."""
    name = op_name(user)
    about_sizes = name in _METADATA or (tensor_of(node) is None and tensor_of(user) is None)
    return bool(name) and (about_sizes or (name == "getitem" and not user.users))


def enclose(nodes: Collection[Node], output: Node) -> frozenset[Node]:
    """`nodes` and their incidental users, provided that only `output` is used from outside."""
    enclosed, pending = set(nodes), [node for node in nodes if node is not output]
    while pending:
        node = pending.pop()
        for user in node.users.keys() - enclosed:
            require(is_incidental(user, node))
            enclosed.add(user)
            pending.append(user)
    return frozenset(enclosed)
