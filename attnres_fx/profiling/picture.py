"""Draw a chain before and after the rewrite."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnres_fx.diagnostics.plots import ATTNRES_COLOUR, PLAIN_COLOUR
from attnres_fx.rules import Site

_WRITE_COLOUR = "#d9822b"
_MOST_LANE_LABELS = 12


def before_and_after(sites: Sequence[Site]) -> Figure:
    """Sublayer i stands at x = i, with its read half a step to its left."""
    writes, block_size = sites[0].writes, sites[0].block_size
    lanes = [1 + write // block_size for write in range(writes)]
    height = 0.2 * min(lanes[-1], _MOST_LANE_LABELS) + 1
    figure = Figure(figsize=(9, 1.1 + height), layout="constrained")
    before, after = figure.subplots(2, height_ratios=[0.65, height - 0.35])
    _draw(before, [0] * writes, ["stream"], PLAIN_COLOUR)
    _draw(after, lanes, ["embedding", *(f"block {n}" for n in range(1, lanes[-1] + 1))], ATTNRES_COLOUR)
    before.set_title("Before: each sublayer reads one stream and adds to it", loc="left", fontsize=10)
    after.set_title(
        "After: it reads a softmax mix of the sources and adds to its block", loc="left", fontsize=10
    )
    return figure


def _draw(axes: Axes, lanes: list[int], names: list[str], colour: str) -> None:
    """`lanes` has the lane that each sublayer adds to."""
    writes = len(lanes)
    # The lanes are at 0, -1, ..., and the sublayers one label above them.
    top = stride = -(-len(names) // _MOST_LANE_LABELS)
    size, width = min(9, 190 / writes), min(1.2, 45 / writes)
    starts = [-1, *(lanes.index(lane) + 0.25 for lane in range(1, len(names)))]
    axes.hlines([-lane for lane in range(len(names))], starts, writes, PLAIN_COLOUR, linewidth=width)
    for write, deepest in enumerate([0, *lanes]):
        left = write - 0.3
        axes.plot([left, left, write], [-deepest, top, top], color=colour, linewidth=width)
        axes.plot([left] * (deepest + 1), range(0, -deepest - 1, -1), "o", color=colour, markersize=size / 2)
    for write, lane in enumerate(lanes):
        right = write + 0.25
        axes.plot([write, right, right], [top, top, -lane], color=_WRITE_COLOUR, linewidth=width)
        axes.plot(right, -lane, "P", color=_WRITE_COLOUR, markersize=size * 0.7)
    axes.plot(range(writes), [top] * writes, "s", color="#30343b", markersize=size * 0.8)
    axes.annotate(" output", (writes, top), va="center", fontsize=8)
    ticks = [top, *range(0, -len(names), -stride)]
    axes.set_yticks(ticks, ["sublayers", *names[::stride]], fontsize=8)
    axes.set(xticks=[], xlim=(-1, writes * 1.07), ylim=(0.6 - len(names), 1.4 * top))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
