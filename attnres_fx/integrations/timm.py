"""Make a timm model's Hub folder fail to load into a plain model, whatever its head."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from attnres_fx.applied import named_rules
from attnres_fx.integrations.huggingface import WEIGHTS_KEY, write_config

_REFUSAL = "This model has Attention Residuals. Build it, call attnres_fx.apply, then load its weights"


def keeping_strict(save_config: Callable[..., None]) -> Callable[..., None]:
    """timm ignores unknown keys when it swaps the classifier, so the saved config names no classifier."""

    @functools.wraps(save_config)
    def function(model: nn.Module, config_path: str, *args: Any, **kwargs: Any) -> None:
        save_config(model, config_path, *args, **kwargs)
        if named_rules(model):
            config = json.loads(Path(config_path).read_bytes())
            config["pretrained_cfg"].pop("classifier", None)
            write_config(Path(config_path), config | {WEIGHTS_KEY: _REFUSAL})  # transformers loads these too

    return function
