"""Make `save_pretrained` record the rewrite, in a config that stock `from_pretrained` refuses."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from attnres_fx.applied import named_rules
from attnres_fx.saving.record import RECORD_KEY, record_of

# transformers reads this as the name of the weights file, and quotes it when it fails.
# The config itself still loads, which Trainer, tokenizers and PEFT need.
REFUSAL_KEY = "transformers_weights"
REFUSAL = "This model has Attention Residuals. Load it with attnres_fx.from_pretrained(folder)"

# Loaders such as accelerate's and quanto's build a model from the config, then skip the keys that it lacks.
# Every model checks this entry when it is built, and quotes it.
_BUILD_KEY = "experts_implementation"
REFUSALS = {
    REFUSAL_KEY: REFUSAL,
    _BUILD_KEY: f"{REFUSAL}, or pass {_BUILD_KEY}=None and call attnres_fx.apply before loading its weights",
}


def recording(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Only the saving model knows whether it has reads: its config may be shared with one that has none."""

    @functools.wraps(save_pretrained)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not named_rules(model):
            return save_pretrained(model, *args, **kwargs)
        config, record = model.config, record_of(model)

        def save_config(folder: str) -> None:
            del vars(config)["save_pretrained"]
            config.save_pretrained(folder)
            _mark(Path(folder, "config.json"), record)

        # The config is written first, so no weights reach the disk or the Hub without it.
        vars(config)["save_pretrained"] = save_config
        try:
            return save_pretrained(model, *args, **kwargs)
        finally:
            vars(config).pop("save_pretrained", None)

    return method


def saving_apart(save_weights: Callable[..., None]) -> Callable[..., None]:
    """PyTorchModelHubMixin loads without `strict`, so it must not find weights that it would misread."""

    @functools.wraps(save_weights)
    def method(model: Any, save_directory: Path) -> None:
        if not named_rules(model):
            return save_weights(model, save_directory)
        from attnres_fx.saving.files import save  # which imports `apply`, and so this module

        save(model, save_directory)
        Path(save_directory, "model.safetensors").unlink(missing_ok=True)  # this save would have replaced it

    return method


def _mark(file: Path, record: dict[str, Any]) -> None:
    def refusing(entries: dict[str, Any]) -> dict[str, Any]:
        """A tower of a composite model can be loaded alone, from its own part of the config."""
        return entries | REFUSALS if "model_type" in entries else entries

    config = json.loads(file.read_bytes(), object_hook=refusing)
    config |= {RECORD_KEY: record, **REFUSALS}
    write_config(file, config)


def write_config(file: Path, config: dict[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from configs_in(value)


def remove_marks(configs: Iterable[Any]) -> None:
    for config in list(configs):
        vars(config).pop(RECORD_KEY, None)
        vars(config).pop(REFUSAL_KEY, None)
        if config._experts_implementation == REFUSALS[_BUILD_KEY]:
            config._experts_implementation = None
