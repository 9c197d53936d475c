"""The report: one HTML file that loads nothing and runs no script."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from attnres_fx.diagnostics import ChainDepth
from attnres_fx.diagnostics.plots import figures
from attnres_fx.diagnostics.record import MAGNITUDES
from attnres_fx.profiling.picture import before_and_after
from attnres_fx.profiling.results import Profile, Table
from attnres_fx.rules import Site

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(profile: Profile, sites: list[Site]) -> str:
    chains = [_chain(chain, profile, sites) for chain in profile.depth]
    return _TEMPLATES.get_template("report.html.jinja").render(profile=profile, chains=chains)


def _chain(chain: ChainDepth, profile: Profile, all_sites: list[Site]) -> dict[str, Any]:
    sites = [site for site in all_sites if site.chain == chain.number]
    drawn = {"picture": before_and_after(sites)} | figures(chain, profile.plain_depth)
    return {
        "site": sites[0],
        "images": {name: _data_url(figure) for name, figure in drawn.items()},
        "untrained": all(math.isclose(min(row), max(row), rel_tol=1e-4) for row in chain.weights),
        "writes": _writes(chain, sites[0].block_size),
    }


def _writes(chain: ChainDepth, block_size: int) -> Table:
    rows = []
    for row, (write, module) in enumerate(zip(chain.writes, chain.modules, strict=True)):
        values = {f"{name} RMS": getattr(chain, name)[row] for name in MAGNITUDES}
        cells = {name: "" if math.isnan(value) else f"{value:.3g}" for name, value in values.items()}
        rows.append(
            {"module": module, "write": str(write), "block": str(math.ceil(write / block_size)), **cells}
        )
    return rows


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=180)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
