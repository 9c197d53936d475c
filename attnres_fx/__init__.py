"""Attention Residuals for any PyTorch Transformer."""

from attnres_fx.errors import AttnResError
from attnres_fx.ops import read

__all__ = ["AttnResError", "read"]
