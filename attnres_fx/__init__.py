"""Attention Residuals for any PyTorch Transformer."""

import importlib
from types import ModuleType

from attnres_fx.api import apply, compile, explain, rewrite
from attnres_fx.applied import queries
from attnres_fx.errors import AttnResError
from attnres_fx.ops import read
from attnres_fx.rules import Rule

__all__ = ["AttnResError", "Rule", "apply", "compile", "explain", "rewrite", "queries", "read"]


def __getattr__(name: str) -> ModuleType:
    """These import torch.distributed or matplotlib, so they load on first use."""
    if name in ("diagnostics", "pipeline", "profiling"):
        return importlib.import_module(f"attnres_fx.{name}")
    raise AttributeError(f"module 'attnres_fx' has no attribute {name!r}")
