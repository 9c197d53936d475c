"""Attention Residuals for any PyTorch Transformer."""

import importlib
from types import ModuleType

from attnres_fx.api import apply, compile, explain, rewrite
from attnres_fx.applied import queries
from attnres_fx.diagnostics import diagnose, plain_twin
from attnres_fx.errors import AttnResError
from attnres_fx.integrations.adapters import peft_config
from attnres_fx.integrations.optimizers import param_groups
from attnres_fx.live.tensor_parallel import distribute_reads
from attnres_fx.ops import read
from attnres_fx.profiling import profile
from attnres_fx.rules import Rule
from attnres_fx.saving.files import load, save
from attnres_fx.saving.foreign import export_reads, import_reads
from attnres_fx.saving.pretrained import from_pretrained

__all__ = [
    "AttnResError",
    "Rule",
    "apply",
    "compile",
    "diagnose",
    "distribute_reads",
    "explain",
    "export_reads",
    "from_pretrained",
    "import_reads",
    "load",
    "param_groups",
    "peft_config",
    "plain_twin",
    "profile",
    "queries",
    "read",
    "rewrite",
    "save",
]


def __getattr__(name: str) -> ModuleType:
    """The pipeline imports torch.distributed, so it loads on first use."""
    if name == "pipeline":
        return importlib.import_module(f"attnres_fx.{name}")
    raise AttributeError(f"module 'attnres_fx' has no attribute {name!r}")
