"""Chooses where to cut: the cheapest slowest stage, then even ranks, then the fewest bytes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from attnres_fx.errors import PipelineError
from attnres_fx.ops import READ
from attnres_fx.passes.graph import argument, op_name, tensor_of
from attnres_fx.passes.liveness import Liveness, calls_within, is_static, sources_of, storage_of

FLOPS_PER_ELEMENT = 16  # what moving one element is charged, after fusion
SLACK = 1.02  # estimates this close count as equal, and bytes decide
REACH = 32  # how many stages apart the search moves work in one go

_LEFT_MATRIX = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def _cost(node: Node) -> int:
    operands = [operand for operand in node.all_input_nodes if storage_of(operand) is not None]
    if node.op != "call_function" or not all(map(is_static, (node, *operands))):
        return 0
    name, elements = op_name(node), node.meta["val"].numel()
    shapes: list[Any] = [getattr(tensor_of(operand), "shape", ()) for operand in node.args]
    if any(storage_of(operand) is storage_of(node) for operand in operands):
        return 0
    if node.target is READ:
        return FLOPS_PER_ELEMENT * elements * len(sources_of(node))
    products = 0
    if name in _LEFT_MATRIX or "grouped_mm" in name:
        products = elements * shapes[_LEFT_MATRIX.get(name, 0)][-1]
    elif name in ("conv1d", "conv2d", "conv3d", "convolution"):
        products = elements * math.prod(shapes[1][1:])
    elif name == "scaled_dot_product_attention":
        products = (elements + math.prod(shapes[0])) * shapes[1][-2]
    elif name == "einsum":
        products = elements * _summed_size(argument(node, 0, "equation"), argument(node, 1, "tensors"))
    return 2 * products + FLOPS_PER_ELEMENT * elements


def _summed_size(equation: str, operands: Sequence[Node]) -> int:
    terms, _, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms.split(","), operands, strict=True):
        leading, _, trailing = term.partition("...")
        shape = operand.meta["val"].shape
        sizes |= dict(zip(leading, shape, strict=False))
        sizes |= dict(zip(reversed(trailing), reversed(shape), strict=False))
    return math.prod(size for index, size in sizes.items() if terms.count(index) > 1 and index not in result)


def segment_costs(liveness: Liveness) -> list[int]:
    """Estimated forward FLOPs of each segment. The first holds the embedding, the last the head."""
    costs = [0] * (len(liveness.reads) + 1)
    for node in liveness.pinned:
        costs[liveness.segment[node]] += sum(map(_cost, calls_within(node)))
    return costs


def balanced_cuts(liveness: Liveness, ranks: Sequence[int], holders: Sequence[Hashable]) -> list[int]:
    """One cut between each two stages. `ranks` and `holders` have an entry for each stage."""
    obstacles, writes = liveness.obstacles(), len(liveness.reads)
    points = np.array([point for point in range(writes + 2) if point not in obstacles])
    if len(points) <= len(ranks):
        causes = "".join(f" {reason}." for reason in dict.fromkeys(obstacles.values()))
        raise PipelineError(
            f"{len(ranks)} stages need {len(ranks) - 1} cuts, and {writes} writes allow {len(points) - 2}."
            f"{causes} Use fewer ranks or fewer stages a rank."
        )
    # A layout is a row of indices into `points`, from the start of the model to its end.
    cost_before = np.cumsum([0.0, *segment_costs(liveness)])[points]
    on_rank = np.equal.outer(ranks, np.unique(ranks)).astype(float)
    fresh, caught_up = _fresh_bytes(liveness, points), _last_exits(holders)

    def stage_costs(layouts: np.ndarray) -> np.ndarray:
        return np.diff(cost_before[layouts])

    def rank_costs(layouts: np.ndarray) -> np.ndarray:
        return stage_costs(layouts) @ on_rank

    def within(costs: np.ndarray, limit: float, score: np.ndarray) -> np.ndarray:
        return np.where(costs.max(-1) <= limit, score, np.inf)

    def unevenness(layouts: np.ndarray) -> np.ndarray:
        return within(stage_costs(layouts), stage_limit, np.square(rank_costs(layouts)).sum(-1))

    def traffic(layouts: np.ndarray) -> np.ndarray:
        sent = fresh[layouts[:, caught_up], layouts[:, 1:-1]].sum(-1)
        return within(stage_costs(layouts), stage_limit, within(rank_costs(layouts), rank_limit, sent))

    layout = _least_maximum(cost_before, len(ranks))
    stage_limit = SLACK * stage_costs(layout).max()
    layout = _descend(layout, unevenness)
    rank_limit = SLACK * rank_costs(layout).max()
    return points[_descend(layout, traffic)[1:-1]].tolist()


def _least_maximum(cost_before: np.ndarray, stages: int) -> np.ndarray:
    """The layout whose costliest stage is cheapest, by dynamic programming."""
    index = np.arange(len(cost_before))
    spans = np.where(index[:, None] < index, cost_before - cost_before[:, None], np.inf)
    best, starts = spans[0], []
    for _ in range(stages - 1):
        worst = np.maximum(best[:, None], spans)
        starts.append(worst.argmin(0))
        best = worst.min(0)
    layout = [index[-1]]
    for start in reversed(starts):
        layout.append(start[layout[-1]])
    return np.array([0, *reversed(layout)])


def _descend(layout: np.ndarray, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Moves one segment from one stage to another for as long as that lowers the score."""
    index = np.arange(len(layout))
    first, stop = np.triu_indices(len(layout) - 1, 1)
    first, stop = first[stop - first <= REACH], stop[stop - first <= REACH]
    shifts = ((first[:, None] < index) & (index <= stop[:, None])).astype(int)
    moves = np.concatenate([np.zeros_like(layout)[None], shifts, -shifts])
    while True:
        layouts = layout + moves
        layouts = layouts[(np.diff(layouts) > 0).all(-1)]
        scores = score(layouts)
        if scores.min() >= scores[0] * (1 - 1e-12):
            return layout
        layout = layouts[scores.argmin()]


def _fresh_bytes(liveness: Liveness, points: np.ndarray) -> np.ndarray:
    """[a, b]: bytes that are live at point b and were made since point a."""
    table = np.zeros((len(points), len(points)))
    for node, last in liveness.last_use.items():
        if is_static(node):
            made = liveness.segment[node]
            table += node.meta["val"].nbytes * np.outer(points <= made, (made < points) & (points <= last))
    return table


def _last_exits(holders: Sequence[Hashable]) -> list[int]:
    """For each edge, the place in a layout where the receiver's holder last saw every live value."""
    exits: dict[Hashable, int] = {}
    found = []
    for stage, holder in enumerate(holders):
        found.append(exits.get(holder, 0))
        exits[holder] = stage + 1
    return found[1:]
