"""Residual designs that `apply` can put in place of the plain sum."""

from attnres_fx.rules.attnres import AttnRes
from attnres_fx.rules.base import Rule, Site, State
from attnres_fx.rules.gated_residual import GatedResidual
from attnres_fx.rules.hc import HyperConnections
from attnres_fx.rules.highway import Highway
from attnres_fx.rules.mhc import ManifoldHyperConnections

RULES: dict[str, type[Rule]] = {
    "attnres": AttnRes,
    "highway": Highway,
    "hc": HyperConnections,
    "mhc": ManifoldHyperConnections,
    "gated_residual": GatedResidual,
}

__all__ = [
    "RULES",
    "AttnRes",
    "GatedResidual",
    "Highway",
    "HyperConnections",
    "ManifoldHyperConnections",
    "Rule",
    "Site",
    "State",
]
