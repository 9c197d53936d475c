"""Write the results as tables, as JSON and as a plot."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate

from attnres_fx.diagnostics.plots import ATTNRES_COLOUR, PLAIN_COLOUR
from bench.results import Result
from bench.targets import judge

# The key in a row, the heading, and the factor to the heading's unit.
_COLUMNS = [
    ("seconds", "ms", 1e3),
    ("fastest", "fastest", 1e3),
    ("slowest", "slowest", 1e3),
    ("net", "less copies", 1e3),
    ("peak_bytes", "peak MiB", 2**-20),
    ("launches", "launches", 1),
    ("nodes", "nodes", 1),
    ("first_call_seconds", "first call s", 1),
    ("apply_seconds", "apply s", 1),
    ("error", "error", 1),
]


def write(results: list[Result], setting: dict[str, str], folder: Path) -> str:
    """Returns the tables."""
    verdicts = judge(results)
    cases = [dataclasses.asdict(result) | {"floor_seconds": result.floor} for result in results]
    data = {"setting": setting, "results": cases, "targets": verdicts}
    (folder / "results.json").write_text(json.dumps(data, indent=1))
    heading = "; ".join(f"{key} {value}" for key, value in setting.items())
    targets = tabulate(verdicts, "keys", "github", floatfmt=".3f")
    text = "\n\n".join([heading, *map(_table, results), "### Targets", targets]) + "\n"
    (folder / "results.md").write_text(text)
    _plot(results, setting["hardware"]).savefig(folder / "results.png", dpi=120)
    return text


def _table(result: Result) -> str:
    rows = [row | {"net": result.net(arm)} for arm, row in result.rows.items()]
    columns: dict[str, list[Any]] = {
        "arm": list(result.rows),
        "status": [
            ": ".join(filter(None, (row["status"], row.get("detail")))).replace("|", "/") for row in rows
        ],
    }
    for key, heading, factor in _COLUMNS:
        if any(row.get(key) for row in rows):
            columns[heading] = [row.get(key) and row[key] * factor for row in rows]
    floor = f"\n\nCopy-bandwidth floor: {result.floor * 1e3:.4g} ms." if result.floor else ""
    return f"### {result.case.name}\n\n{tabulate(columns, 'keys', 'github', floatfmt='.5g')}{floor}"


def _plot(results: list[Result], hardware: str) -> Figure:
    heights = [0.9 + 0.25 * len(result.rows) for result in results]
    figure = Figure(figsize=(8, 0.4 + sum(heights)), layout="constrained")
    figure.suptitle(hardware)
    grid = figure.subplots(len(results), squeeze=False, height_ratios=[len(r.rows) + 1 for r in results])
    for axes, result in zip(grid[:, 0], results, strict=True):
        _bars(axes, result)
    return figure


def _bars(axes: Axes, result: Result) -> None:
    net = result.get("copies") is not None
    arms = [arm for arm in result.rows if not (net and arm == "copies")]
    times = [1e3 * ((result.net(arm) if net else result.get(arm)) or 0) for arm in arms]
    colours = [ATTNRES_COLOUR if arm.startswith("ours") else PLAIN_COLOUR for arm in arms]
    labels = [f"{ms:.4g}" if ms else result.rows[arm]["status"] for arm, ms in zip(arms, times, strict=True)]
    axes.bar_label(axes.barh(arms, times, color=colours), labels, padding=3, fontsize=8)
    if result.floor:
        axes.axvline(result.floor * 1e3, color="black", linestyle=":", label="copy-bandwidth floor")
        axes.legend(frameon=False, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.set_xlabel("ms, less the sublayers' copies" if net else "ms")
    axes.set_title(result.case.name, loc="left", fontsize=9)
