"""The table, the plots and `results.json` of a finished study."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tabulate import tabulate

from attnres_fx.diagnostics import diagnose, plain_twin
from bench.study.model import DESIGNS
from bench.study.text import Corpus
from bench.study.train import Run

Record = dict[str, Any]  # of one run
Records = dict[str, list[Record]]  # for each design, by seed

_CLOCKS = {"wall": "wall-clock seconds", "cpu": "process CPU seconds"}
_MAGNITUDES = {"stream": "Read", "output": "Sublayer output", "gradient": "Gradient of the output"}


def _record(run: Run, corpus: Corpus) -> Record:
    model, history = run.model(), run.history()
    windows = corpus.held_out(4 * run.settings.batch).to(run.settings.device)
    watched = plain_twin(model, windows) if run.design == "plain" else model
    with diagnose(watched) as depth:
        watched(windows).backward()
    return {
        "seed": run.seed,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        **{key: [point[key] for point in history] for key in history[0]},
        **{key: getattr(depth.chains[0], key) for key in (*_MAGNITUDES, "weights")},
    }


def _column(records: list[Record], key: str) -> np.ndarray:
    """[seed, ...]"""
    return np.array([record[key] for record in records])


def _spread(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def table(records: Records, clock: str) -> str:
    """Means and standard deviations over seeds. Runs with one seed share their start and their batches."""
    plain, rows = _column(records["plain"], "loss")[:, -1], []
    for design, runs in records.items():
        loss = _column(runs, "loss")[:, -1]
        paired = [_spread(loss - plain, "+"), f"{(loss < plain).sum()} of {len(loss)}"]
        seconds = f"{_column(runs, clock)[:, -1].mean():.0f}"
        rows.append(
            [
                design,
                f"{runs[0]['parameters']:,}",
                _spread(loss),
                *(["", ""] if design == "plain" else paired),
                seconds,
            ]
        )
    headers = ["design", "parameters", "held-out loss", "minus plain", "seeds below plain", _CLOCKS[clock]]
    return tabulate(rows, headers, "github", disable_numparse=True)


def _band(axes: Axes, design: str, x: np.ndarray, y: np.ndarray) -> None:
    colour = "black" if design == "plain" else f"C{list(DESIGNS).index(design) - 1}"
    axes.plot(x, y.mean(0), color=colour, label=design)
    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)


def figure(records: Records, clock: str) -> Figure:
    weighted = [design for design, runs in records.items() if runs[0]["weights"]]
    figure = Figure(figsize=(12, 10 if weighted else 7), layout="constrained")
    figure.suptitle(f"Mean and range of {len(records['plain'])} seeds")
    rows = figure.subfigures(3 if weighted else 2)

    by_tokens, by_time, paired = rows[0].subplots(1, 3)
    for design, runs in records.items():
        loss, tokens = _column(runs, "loss"), np.array(runs[0]["tokens"])
        _band(by_tokens, design, tokens, loss)
        _band(by_time, design, _column(runs, clock).mean(0), loss)
        _band(paired, design, tokens, loss - _column(records["plain"], "loss"))
    by_tokens.set(title="Held-out loss", xlabel="tokens", ylabel="nats a byte")
    by_time.set(title="Held-out loss", xlabel=_CLOCKS[clock], xscale="log")
    paired.set(title="Minus plain, same seed", xlabel="tokens")
    for axes in (by_tokens, paired):
        axes.xaxis.set_major_formatter(EngFormatter())
    rows[0].legend(*by_tokens.get_legend_handles_labels(), loc="outside right center", frameon=False)

    for axes, (key, title) in zip(rows[1].subplots(1, 3), _MAGNITUDES.items(), strict=True):
        for design, runs in records.items():
            _band(axes, design, np.arange(len(runs[0][key])), _column(runs, key))
        axes.set(title=title, xlabel="write", ylabel="RMS", yscale="log")

    for position, design in enumerate(weighted, 1):
        axes, sources = (
            rows[2].add_subplot(1, len(weighted), position),
            len(records[design][0]["weights"][-1]),
        )
        # Against uniform, since a weight alone falls with the number of sources.
        ratios = [
            [
                [len(row) * weight for weight in row] + [math.nan] * (sources - len(row))
                for row in run["weights"]
            ]
            for run in records[design]
        ]
        with np.errstate(divide="ignore"):
            image = axes.imshow(np.log2(np.mean(ratios, 0)), "RdBu_r", vmin=-2, vmax=2, aspect="auto")
        rows[2].colorbar(image, label="log2 of mean weight over uniform", extend="both")
        axes.set(
            title=f"Depth weights, {design}", xlabel="source (0 is the embedding)", ylabel="read after write"
        )
    return figure


def report(runs: list[Run], corpus: Corpus, about: dict[str, Any], clock: str, folder: Path) -> str:
    """Write the files, and return the text to print."""
    records: Records = defaultdict(list)
    for run in runs:
        records[run.design].append(_record(run, corpus))
    rounded = json.loads(json.dumps(records), parse_float=lambda number: float(f"{float(number):.5g}"))
    (folder / "results.json").write_text(json.dumps(about | {"runs": rounded}, separators=(",", ":")) + "\n")
    figure(records, clock).savefig(folder / "study.png", dpi=90)
    tuning = tabulate(
        about["tuning"].items(), ["rate", "held-out loss of plain"], "github", floatfmt=("g", ".3f")
    )
    parts = tuning, f"At rate {about['rate']}:", table(records, clock), f"Plots and numbers are in {folder}."
    return "\n\n".join(parts)
