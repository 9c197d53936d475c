"""`from_pretrained`: restore what `save_pretrained` wrote for a rewritten model or its adapter."""

import os
import re
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError
from attnres_fx.integrations.adapters import record_in_adapter
from attnres_fx.rules import Rule
from attnres_fx.rules.stamp import STAMP_KEY
from attnres_fx.saving.files import opened, readable
from attnres_fx.saving.libraries import Library, library_of
from attnres_fx.saving.record import RECORD_KEY, require_none, rewrites_in
from attnres_fx.saving.replay import replay
from attnres_fx.saving.source import Source
from attnres_fx.trace.inputs import ExampleInputs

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
    source = Source(os.fspath(folder), kwargs)
    if source.find("adapter_config.json"):
        return _with_adapter(source, model_class, example_inputs, rule, kwargs)
    library = library_of(config := source.config)
    if RECORD_KEY not in config:
        raise CheckpointError(
            f"{source.name} holds no AttnRes model, by its config. Load it with {library.name} and call "
            "attnres_fx.apply. If its weights have attnres_ keys, then pass them to load_state_dict."
        )
    rewrites = rewrites_in(config[RECORD_KEY], rule)
    saved = _rule_tensors(map(source.require, library.weight_files(source, kwargs.get("variant"))))
    wants_info = kwargs.pop("output_loading_info", False)
    with library.held_report():
        model, info = library.load(model_class or library.saved_class(config), source, kwargs)
    info["unexpected_keys"] = {key for key in info["unexpected_keys"] if not _RULE_KEY.search(key)}
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if info[kind]:
            warnings.warn(f"Loading {source.name} gave {kind} {sorted(info[kind])}.", stacklevel=2)
    replay(model, rewrites, example_inputs)
    model.load_state_dict(_under_model_names(saved, model, library, source.name), strict=False)
    return (model, info) if wants_info else model


def _rule_tensors(files: Iterable[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        with opened(file) as reader:
            tensors |= {key: reader.get_tensor(key) for key in filter(_RULE_KEY.search, reader.keys())}
    return tensors


def _under_model_names(
    saved: dict[str, Tensor], model: Any, library: Library, name: str
) -> dict[str, Tensor]:
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # which a head adds or drops
    saved = {key.removeprefix(prefix): tensor for key, tensor in saved.items()}
    state, missing = {}, []
    for path, rule in named_rules(model):
        for key, tensor in rule.state_dict(prefix=f"{path}.").items():
            names = (alias.removeprefix(prefix) for alias in library.saved_names(model, key, tensor))
            if (found := next((alias for alias in names if alias in saved), None)) is not None:
                state[key] = saved.pop(found)
            elif not key.endswith(STAMP_KEY):  # ZeRO-3 saves no extra state, and the record says the same
                missing.append(key)
    fix = (
        "If the files are whole, pass the class that saved them and the example_inputs that apply was given."
    )
    require_none(missing, f"{name} lacks", fix)
    require_none(saved, f"{type(model).__name__} has no place for", fix)
    return state


def _with_adapter(
    source: Source,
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
    config = Source(base_name, kwargs).config
    model_class = model_class or library_of(config).saved_class(config if record is None else record)
    if RECORD_KEY in config or record is None:
        base = from_pretrained(base_name, model_class, example_inputs=example_inputs, rule=rule, **kwargs)
    else:
        rewrites = rewrites_in(record, rule)
        base = model_class.from_pretrained(base_name, **kwargs)
        replay(base, rewrites, example_inputs)
    return peft.PeftModel.from_pretrained(base, source.name, is_trainable=trainable, **source.hub)
