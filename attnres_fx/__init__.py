"""Attention Residuals for any PyTorch Transformer."""

from attnres_fx.api import apply
from attnres_fx.applied import queries
from attnres_fx.errors import AttnResError
from attnres_fx.ops import read
from attnres_fx.rules import Rule

__all__ = ["AttnResError", "Rule", "apply", "queries", "read"]
