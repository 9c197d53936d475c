"""Figures of a depth record."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnres_fx.diagnostics.record import MAGNITUDES, ChainDepth

PLAIN_COLOUR, ATTNRES_COLOUR = "#7a7f87", "#1f66c1"
_MOST_LABELS = 32
_TITLES = {"stream": "Stream", "output": "Sublayer output", "gradient": "Gradient of the output"}


def figures(chain: ChainDepth, plain: Sequence[ChainDepth]) -> dict[str, Figure]:
    """`plain` holds the plain model's chains, if they were recorded."""
    found = {"mixing": mixing(chain)} if chain.weights else {}
    twin = next((other for other in plain if other.number == chain.number), None)
    return found | {"magnitudes": magnitudes(chain, twin)}


def mixing(chain: ChainDepth) -> Figure:
    rows, columns = len(chain.weights), max(map(len, chain.weights))
    matrix = [row + [np.nan] * (columns - len(row)) for row in chain.weights]
    figure = Figure(figsize=(9, 1.6 + 0.17 * min(rows, _MOST_LABELS)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(matrix, vmin=0, aspect="auto", interpolation="none"), label="mean weight")
    reads = [f"{module} · {write}" for module, write in zip(chain.modules, chain.writes, strict=True)]
    for axis, labels in ((axes.yaxis, reads), (axes.xaxis, ["emb.", *map(str, range(1, columns))])):
        stride = -(-len(labels) // _MOST_LABELS)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride], fontsize=8, parse_math=False)
    axes.set(xlabel="source: the embedding, then each block", ylabel="read after write")
    return figure


def magnitudes(chain: ChainDepth, plain: ChainDepth | None) -> Figure:
    names = [name for name in MAGNITUDES if name == "stream" or np.isfinite(getattr(chain, name)).any()]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    lines = [
        (plain, "plain", PLAIN_COLOUR, 4),
        (chain, "AttnRes" if chain.weights else "model", ATTNRES_COLOUR, 1.5),
    ]
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for record, label, colour, width in lines:
            if record is not None:
                axes.plot(record.writes, getattr(record, name), label=label, color=colour, linewidth=width)
        positive = np.less(0, getattr(chain, name)).any()
        axes.set(title=_TITLES[name], xlabel="write", yscale="log" if positive else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.axes[0].set_ylabel("RMS")
    figure.axes[0].legend(frameon=False)
    return figure
