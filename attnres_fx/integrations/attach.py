"""What `apply` sets up so that no save loses the reads and no load misreads them."""

import inspect
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from attnres_fx.applied import named_rules
from attnres_fx.integrations import accelerate, adapters, diffusers, huggingface, timm
from attnres_fx.options import Options
from attnres_fx.rules.stamp import check_stamps


def attach(model: nn.Module, options: Options) -> None:
    rules = named_rules(model)
    for _, rule in rules:
        vars(rule)["_attnres_options"] = options
        for module in rule.modules():
            vars(module)["_is_hf_initialized"] = True  # or `post_init` would give them random values
    adapters.join_adapters(model)
    paths = [path.split(".") for path, _ in rules]
    guard = LoadGuard({path[-1] for path in paths})
    # Any of these may be loaded into by itself, or outlive the model, as a merged adapter's base does.
    for holder in {".".join(path[:depth]) for path in paths for depth in range(len(path))}:
        model.get_submodule(holder).register_load_state_dict_pre_hook(guard)


class LoadGuard:
    """A `load_state_dict` hook. Building one, as unpickling does in a new process, also guards saving."""

    def __init__(self, rule_names: set[str]) -> None:
        self.rule_names = rule_names
        adapters.RULE_NAMES.update(rule_names)
        _LIBRARIES.watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadGuard, (self.rule_names,)

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        check_stamps(module, state, prefix)
        for key in adapters.tripwires_in(state):
            del state[key]


class _Libraries:
    """Adapts the Hugging Face libraries, once each, and imports none of them.

    A library that is imported later is noticed when it makes its first parameter, before it can save one.
    """

    def __init__(self) -> None:
        self.waiting = {
            ("transformers.modeling_utils", "PreTrainedModel"): _wrap_transformers,
            ("diffusers.configuration_utils", "ConfigMixin"): _wrap_diffusers,
            ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"): _wrap_hub_mixin,
            ("timm.models._hub", "save_config_for_hf"): _wrap_timm,
            ("peft", "get_peft_model_state_dict"): _wrap_peft,
            ("accelerate.utils", "DynamoBackend"): accelerate.admit_backend,
        }
        self.hook: Any = None

    def watch(self) -> None:
        self.hook = self.hook or register_module_parameter_registration_hook(self.wrap_imported)
        self.wrap_imported()

    def wrap_imported(self, *_: Any) -> None:
        for module, name in list(self.waiting):
            if hasattr(sys.modules.get(module), name):
                self.waiting.pop((module, name))()


def _wrap_transformers() -> None:
    from transformers import PreTrainedConfig, PreTrainedModel

    PreTrainedModel.save_pretrained = huggingface.announcing(PreTrainedModel.save_pretrained)
    PreTrainedConfig.to_json_file = huggingface.recording(PreTrainedConfig.to_json_file)


def _wrap_diffusers() -> None:
    from diffusers import ConfigMixin

    ConfigMixin.to_json_file = diffusers.recording(ConfigMixin.to_json_file)


def _wrap_hub_mixin() -> None:
    mixin = sys.modules["huggingface_hub.hub_mixin"].PyTorchModelHubMixin
    mixin._save_pretrained = huggingface.saving_apart(mixin._save_pretrained)


def _wrap_timm() -> None:
    from timm.models import _hub

    _hub.save_config_for_hf = timm.keeping_strict(_hub.save_config_for_hf)


def _wrap_peft() -> None:
    """Training scripts import the function by name at their top, long before `apply`."""
    from peft import get_peft_model_state_dict as original

    wrapped = adapters.including_reads(original)
    for name, module in list(sys.modules.items()):
        # A tuner calls it to do arithmetic on its own weights. A static look-up wakes no lazy module.
        holds_it = inspect.getattr_static(module, "get_peft_model_state_dict", None) is original
        if holds_it and not name.startswith("peft.tuners."):
            vars(module)["get_peft_model_state_dict"] = wrapped


_LIBRARIES = _Libraries()
