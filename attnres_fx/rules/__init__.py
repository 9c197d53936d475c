"""Residual designs that `apply` can put in place of the plain sum."""

from attnres_fx.rules.attnres import AttnRes
from attnres_fx.rules.base import Rule, Site, State

RULES: dict[str, type[Rule]] = {"attnres": AttnRes}

__all__ = ["RULES", "AttnRes", "Rule", "Site", "State"]
