"""PEFT: train the reads with an adapter, save them in it, and keep it off a plain base."""

import copy
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import OptionError
from attnres_fx.rules import Rule
from attnres_fx.rules.stamp import from_bytes, to_bytes, versioned
from attnres_fx.saving.record import host_of, record_of, without_wrappers

Config = TypeVar("Config")

# PEFT matches whole names and a config is made without the model, so `attach` adds each name that it sees.
RULE_NAMES = {f"attnres_{number}" for number in range(4)}
_TAG = '{"attnres": '


def peft_config(config: Config) -> Config:
    """A copy of a PEFT config under which the reads train as part of the adapter."""
    if not hasattr(config, "modules_to_save"):
        raise OptionError(
            f"peft_config got a {type(config).__name__}. Pass a PEFT config, such as a LoraConfig."
        )
    config = copy.deepcopy(config)
    _also_save(config, RULE_NAMES)
    return config


def _also_save(config: Any, names: Iterable[str]) -> None:
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *sorted(names)]))


def join_adapters(model: nn.Module) -> None:
    """New reads of a model that has adapters belong to those, and are switched and saved with them."""
    holder: Any = next((module for module in model.modules() if "peft_config" in vars(module)), None)
    if holder is None:
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import _set_trainable

    names = {path.rpartition(".")[2] for path, _ in named_rules(model)}
    configs = {
        name: config for name, config in holder.peft_config.items() if hasattr(config, "modules_to_save")
    }
    layers = (module.active_adapters for module in model.modules() if isinstance(module, BaseTunerLayer))
    active = next(layers, list(configs))
    for name in sorted(configs, key=lambda name: name not in active):
        _set_trainable(
            model, name, sorted(names), configs[name].inference_mode, activate_adapter=name in active
        )
    for config in configs.values():
        _also_save(config, names)


def including_reads(adapter_state: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """PEFT saves only what its config lists, and a read may have been trained without being listed."""

    @functools.wraps(adapter_state)
    def function(model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        found = adapter_state(model, state_dict, *args, **kwargs)
        if not named_rules(model):
            return found
        given = {without_wrappers(key): value for key, value in (state_dict or {}).items()}
        for path, module in model.named_modules():
            if isinstance(module, Rule) and ".modules_to_save." not in path:
                for key, own in module.state_dict(prefix=f"{without_wrappers(path)}.").items():
                    if (name := key.replace(".original_module.", ".")) not in found:
                        found[name] = _whole(given.get(key, own))
        return found | _tripwire(model, found)

    return function


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _tripwire(model: Any, adapter: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The record, under the name of a base weight whose shape it does not have.

    PEFT passes over weights that a plain base has no place for, but fails on a wrong shape.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    record = {**record_of(base), "architectures": [type(base).__name__.removeprefix("FSDP")]}
    host = host_of(named_rules(model)[0][0])
    key = next(
        key
        for key in map(without_wrappers, dict(model.get_submodule(host).named_parameters(host)))
        if key not in adapter and not {*model.peft_config, *RULE_NAMES}.intersection(key.split("."))
    )
    return {key: to_bytes(_TAG + json.dumps(record) + "}").view(1, 1, -1)}


def tripwires_in(state: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, value in state.items()
        if isinstance(value, Tensor)
        and value.dim() == 3
        and value.shape[:2] == (1, 1)
        and not value.is_meta
        and not hasattr(value, "device_mesh")
        and torch.equal(value[0, 0, : len(_TAG)].cpu().float(), to_bytes(_TAG).float())
    ]


def record_in_adapter(state: Mapping[str, Tensor]) -> dict[str, Any] | None:
    return next((versioned(from_bytes(state[key].flatten())["attnres"]) for key in tripwires_in(state)), None)
