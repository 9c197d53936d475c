"""Make a diffusers model's config record the rewrite, in a form that stock `from_pretrained` refuses."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from attnres_fx.applied import named_rules
from attnres_fx.integrations.huggingface import REFUSAL, write_config
from attnres_fx.saving.record import RECORD_KEY, record_of

# diffusers quotes a quantisation method that it does not know. `from_config` ignores the entry.
_QUANTISATION = "quantization_config"


def recording(to_json_file: Callable[..., None]) -> Callable[..., None]:
    """Every save writes the config through this method, before any weight."""

    @functools.wraps(to_json_file)
    def method(owner: Any, json_file_path: str) -> None:
        to_json_file(owner, json_file_path)
        has_reads = isinstance(owner, nn.Module) and bool(named_rules(owner))
        if not (has_reads or RECORD_KEY in getattr(owner, "config", ())):
            return
        file = Path(json_file_path)
        config = unmarked(json.loads(file.read_bytes()))  # `from_config` passes an earlier save's marks on
        if has_reads:
            refusal = {"quant_method": REFUSAL, "actual": config.get(_QUANTISATION)}
            config |= {RECORD_KEY: record_of(owner), _QUANTISATION: refusal}
        write_config(file, config)

    return method


def unmarked(config: dict[str, Any]) -> dict[str, Any]:
    """The config as diffusers wrote it."""
    if RECORD_KEY not in config:
        return config
    plain = {key: value for key, value in config.items() if key not in (RECORD_KEY, _QUANTISATION)}
    actual = (config.get(_QUANTISATION) or {}).get("actual")
    return plain if actual is None else plain | {_QUANTISATION: actual}
