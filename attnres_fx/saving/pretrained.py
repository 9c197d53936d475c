"""`from_pretrained`: restore what `save_pretrained` wrote for a rewritten model or its adapter."""

import contextlib
import copy
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError, OptionError
from attnres_fx.integrations.adapters import record_in_adapter
from attnres_fx.integrations.huggingface import REFUSAL_KEY, configs_in, remove_marks
from attnres_fx.rules import Rule
from attnres_fx.saving.files import opened, readable
from attnres_fx.saving.record import RECORD_KEY, require_none, rewrites_in
from attnres_fx.saving.replay import replay
from attnres_fx.trace.inputs import ExampleInputs

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_RULE_KEY = re.compile(r"(^|\.)attnres_\d+\.")


def from_pretrained(
    folder: str | os.PathLike[str],
    model_class: Any = None,
    *,
    example_inputs: ExampleInputs = None,
    rule: type[Rule] | None = None,
    **kwargs: Any,
) -> Any:
    """`folder` may be a Hub id. `kwargs` go to `model_class.from_pretrained`, by default the saved class."""
    source = _Source(os.fspath(folder), kwargs)
    if source.find("adapter_config.json"):
        return _with_adapter(source, model_class, example_inputs, rule, kwargs)
    if RECORD_KEY not in (config := source.config()):
        raise CheckpointError(
            f"{source.name} holds no AttnRes model. Load it with transformers, then call attnres_fx.apply."
        )
    rewrites = rewrites_in(config[RECORD_KEY], rule)
    saved = source.rule_tensors(kwargs.get("variant"))
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = _plain_model(source, model_class or _saved_class(config), kwargs)
    replay(model, rewrites, example_inputs)
    model.load_state_dict(_under_model_names(saved, model, source.name), strict=False)
    return (model, info) if wants_info else model


class _Source:
    """A folder, or a repository on the Hub."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        self.name = name
        self.hub = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}

    def find(self, file: str) -> str | None:
        from transformers.utils import cached_file

        return cached_file(
            self.name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub,
        )

    def require(self, file: str) -> str:
        if (found := self.find(file)) is None:
            raise CheckpointError(
                f"{self.name} has no {file}. Pass a whole folder that save_pretrained wrote."
            )
        return found

    def json(self, file: str) -> Any:
        with readable(self.name):
            return json.loads(Path(self.require(file)).read_bytes())

    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def rule_tensors(self, variant: str | None) -> dict[str, Tensor]:
        suffix = f".{variant}" if variant else ""
        files, index = {f"model{suffix}.safetensors"}, f"model.safetensors.index{suffix}.json"
        # Like transformers, prefer the single file when a folder has both.
        if not self.find(*files) and self.find(index):
            files = set(self.json(index)["weight_map"].values())
        tensors: dict[str, Tensor] = {}
        for file in files:
            with opened(self.require(file)) as reader:
                tensors |= {key: reader.get_tensor(key) for key in filter(_RULE_KEY.search, reader.keys())}
        return tensors


def _saved_class(config: dict[str, Any]) -> Any:
    import transformers

    name = str((config.get("architectures") or [None])[0])
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise OptionError(
            f"transformers has no model named {name}. Pass that class, or an Auto class, as model_class."
        )
    return found


def _plain_model(source: _Source, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if hasattr(kwargs.get("config"), "sub_configs"):
        kwargs = {**kwargs, "config": copy.deepcopy(kwargs["config"])}
        remove_marks(configs_in(kwargs["config"]))
    else:
        kwargs = {**kwargs, REFUSAL_KEY: None}
    with _held_report() as report:
        model, info = model_class.from_pretrained(source.name, output_loading_info=True, **kwargs)
        info["unexpected_keys"] = {key for key in info["unexpected_keys"] if not _RULE_KEY.search(key)}
        report.clear()
    remove_marks(configs_in(model.config))
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if info[kind]:
            warnings.warn(f"Loading {source.name} gave {kind} {sorted(info[kind])}.", stacklevel=3)
    return model, info


@contextlib.contextmanager
def _held_report() -> Iterator[list[logging.LogRecord]]:
    """transformers' load report would call the queries unexpected. It is shown only if the load fails."""
    logger = logging.getLogger("transformers.modeling_utils")
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if "LOAD REPORT" in record.getMessage():
            held.append(record)
        return record not in held

    logger.addFilter(passes)
    try:
        yield held
    finally:
        logger.removeFilter(passes)
        for record in held:
            logger.handle(record)


def _under_model_names(saved: dict[str, Tensor], model: Any, name: str) -> dict[str, Tensor]:
    """transformers saves some models under their older names, and a head adds or drops a prefix."""
    from transformers.core_model_loading import revert_weight_conversion

    prefix = f"{model.base_model_prefix}."
    saved = {key.removeprefix(prefix): tensor for key, tensor in saved.items()}
    state, missing = {}, []
    for path, rule in named_rules(model):
        for key, tensor in rule.state_dict(prefix=f"{path}.").items():
            names = (
                alias.removeprefix(prefix) for alias in (key, *revert_weight_conversion(model, {key: tensor}))
            )
            if (found := next((alias for alias in names if alias in saved), None)) is None:
                missing.append(key)
            else:
                state[key] = saved.pop(found)
    fix = (
        "If the files are whole, pass the class that saved them and the example_inputs that apply was given."
    )
    require_none(missing, f"{name} lacks", fix)
    require_none(saved, f"{type(model).__name__} has no place for", fix)
    return state


def _with_adapter(
    source: _Source,
    model_class: Any,
    example_inputs: ExampleInputs,
    rule: type[Rule] | None,
    kwargs: dict[str, Any],
) -> nn.Module:
    import peft

    if not (base_name := source.json("adapter_config.json").get("base_model_name_or_path")):
        raise CheckpointError(
            f"The adapter in {source.name} names no base model. Build the base, call attnres_fx.apply on it, "
            "then peft.PeftModel.from_pretrained."
        )
    trainable = kwargs.pop("is_trainable", False)
    kwargs = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
    with readable(source.name):
        record = record_in_adapter(peft.load_peft_weights(source.name, "cpu", **source.hub))
    config = _Source(base_name, kwargs).config()
    model_class = model_class or _saved_class(config if record is None else record)
    if RECORD_KEY in config or record is None:
        base = from_pretrained(base_name, model_class, example_inputs=example_inputs, rule=rule, **kwargs)
    else:
        rewrites = rewrites_in(record, rule)
        base = model_class.from_pretrained(base_name, **kwargs)
        replay(base, rewrites, example_inputs)
    return peft.PeftModel.from_pretrained(base, source.name, is_trainable=trainable, **source.hub)
