"""Make a transformers config record the rewrite when it is saved, in a form that stock loading refuses."""

import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from attnres_fx.applied import named_rules, rewritten_modules
from attnres_fx.saving.record import RECORD_KEY, record_of

REFUSAL = "This model has Attention Residuals. Load it with attnres_fx.from_pretrained(folder)"

# transformers quotes each of these entries when it rejects it. The config itself still loads, which Trainer,
# tokenizers and PEFT need.
WEIGHTS_KEY = "transformers_weights"  # stops `from_pretrained` before any download
_FUSIONS_KEY = "fusion_config"  # stops it later, and alone survives loading the config and saving it again
_BUILD_KEY = "experts_implementation"  # stops `from_config`, after which some loaders skip unknown keys
_BUILD_REFUSAL = f"{REFUSAL}, or pass {_BUILD_KEY}=None and call attnres_fx.apply before loading its weights"

_SAVING: ContextVar[nn.Module | None] = ContextVar("saving", default=None)


def announcing(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Only the saving model knows whether it has reads: its config may be shared with one that has none."""

    @functools.wraps(save_pretrained)
    def method(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        token = _SAVING.set(model)
        try:
            return save_pretrained(model, *args, **kwargs)
        finally:
            _SAVING.reset(token)

    return method


def recording(to_json_file: Callable[..., None]) -> Callable[..., None]:
    """Every save writes the config through this method, before any weight reaches the disk or the Hub."""

    @functools.wraps(to_json_file)
    def method(config: Any, json_file_path: str, *args: Any, **kwargs: Any) -> None:
        to_json_file(config, json_file_path, *args, **kwargs)
        inherited = vars(config).get(RECORD_KEY)  # from the folder that the config was loaded from
        if (model := _SAVING.get()) is None:
            model = _rewritten_model_with(config)
        if model is not None and named_rules(model):
            _write_marks(Path(json_file_path), record_of(model))
        elif inherited:  # a plain model's save drops the marks
            _write_marks(Path(json_file_path), inherited if model is None else None)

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


def _rewritten_model_with(config: Any) -> nn.Module | None:
    """For a config that is saved alone, as it is beside weights that a training framework writes."""
    held = set(map(id, _configs_in(config)))
    models = (module for module in rewritten_modules() if id(vars(module).get("config")) in held)
    return max(filter(named_rules, models), key=lambda model: len(list(model.modules())), default=None)


def _write_marks(file: Path, record: dict[str, Any] | None) -> None:
    def marked(entries: dict[str, Any]) -> dict[str, Any]:
        _unmark(entries)
        fusions = {REFUSAL: True, **entries.get(_FUSIONS_KEY, {})}
        marks = {WEIGHTS_KEY: REFUSAL, _FUSIONS_KEY: fusions, _BUILD_KEY: _BUILD_REFUSAL}
        return entries | marks if record else entries

    def tower(entries: dict[str, Any]) -> dict[str, Any]:
        """A tower of a composite model can be loaded alone, from its own part of the config."""
        return marked(entries) if "model_type" in entries else entries

    config = marked(json.loads(file.read_bytes(), object_hook=tower))
    write_config(file, config | {RECORD_KEY: record} if record else config)


def _unmark(entries: dict[str, Any]) -> None:
    entries.pop(RECORD_KEY, None)
    entries.pop(WEIGHTS_KEY, None)
    if fusions := _real_fusions(entries.pop(_FUSIONS_KEY, None)):
        entries[_FUSIONS_KEY] = fusions


def _real_fusions(fusions: dict[str, Any] | None) -> dict[str, Any]:
    return {name: options for name, options in (fusions or {}).items() if name != REFUSAL}


def overrides_for(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which stock `from_pretrained` gets past the marks in this config."""
    overrides = {_FUSIONS_KEY: _real_fusions(config.get(_FUSIONS_KEY)), _BUILD_KEY: None}
    return overrides | {WEIGHTS_KEY: None} if WEIGHTS_KEY in config else overrides


def remove_marks(config: Any) -> None:
    for part in list(_configs_in(config)):
        _unmark(vars(part))
        if part._experts_implementation == _BUILD_REFUSAL:
            part._experts_implementation = None


def write_config(file: Path, config: dict[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _configs_in(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from _configs_in(value)
