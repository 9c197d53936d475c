"""Example inputs: the user's, or guesses from what the model says about itself."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.errors import OptionError, TraceError

ExampleInputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any] | None

_TOKENS = 8


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def copy(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments that the model is free to change, as it does a key-value cache."""
        return tuple(map(_copied, self.args)), {key: _copied(value) for key, value in self.kwargs.items()}

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

        keywords = (f"{key}={show(value)}" for key, value in self.kwargs.items())
        return f"({', '.join([*map(show, self.args), *keywords])})"


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return copy.deepcopy(value) if hasattr(value, "get_seq_length") else value


def candidate_inputs(model: nn.Module, example_inputs: ExampleInputs) -> list[Inputs]:
    """Inputs to try, best first."""
    if isinstance(example_inputs, Tensor):
        return [Inputs((example_inputs,))]
    if isinstance(example_inputs, (tuple, list)):
        return [Inputs(tuple(example_inputs))]
    if isinstance(example_inputs, Mapping):
        return [Inputs(kwargs=dict(example_inputs))]
    if example_inputs is not None:
        raise OptionError(
            f"example_inputs is a {type(example_inputs).__name__}. "
            "Pass a tensor, a tuple of arguments or a dict of keyword arguments."
        )
    guesses = _Guesser(model).guesses()
    if not guesses:
        raise TraceError(
            f"The inputs of {type(model).__name__} cannot be guessed. "
            "Pass example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments."
        )
    return guesses


class _Guesser:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        first = self.weights[0] if self.weights else torch.empty(0)
        self.dtype, self.device = first.dtype, torch.device("cpu") if first.is_meta else first.device

    def guesses(self) -> list[Inputs]:
        if hasattr(self.model, "main_input_name"):
            return self._hugging_face()
        if hasattr(self.model, "pretrained_cfg") or hasattr(self.model, "forward_features"):
            return self._timm()
        return self._plain()

    def _ids(self) -> Tensor:
        return torch.ones(1, _TOKENS, dtype=torch.long, device=self.device)

    def _floats(self, *shape: int) -> Tensor:
        return torch.ones(1, *shape, dtype=self.dtype, device=self.device)

    def _hugging_face(self) -> list[Inputs]:
        config: Any = self.model.config
        known = {"input_ids": self._ids(), "input_values": self._floats(4000)}
        vision = getattr(config, "vision_config", None) or config
        size = getattr(vision, "image_size", None) or 224
        size = (size, size) if isinstance(size, int) else size
        known["pixel_values"] = self._floats(getattr(vision, "num_channels", 3), *size)
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            known["input_features"] = self._floats(config.num_mel_bins, 2 * config.max_source_positions)
        main = str(self.model.main_input_name)
        if main not in known:
            return []
        kwargs = {main: known[main]}
        if getattr(config, "is_encoder_decoder", False) and _takes(self.model, "decoder_input_ids"):
            kwargs["decoder_input_ids"] = self._ids()
        both_towers = {**kwargs, "input_ids": known["input_ids"], "pixel_values": known["pixel_values"]}
        return [
            Inputs(kwargs=kwargs),
            Inputs(kwargs={**kwargs, "use_cache": False}),
            Inputs(kwargs=both_towers),
        ]

    def _timm(self) -> list[Inputs]:
        declared = getattr(self.model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
        channels = next((weight.shape[1] for weight in self.weights if weight.dim() == 4), declared[0])
        sizes = [getattr(module, "img_size", None) for module in self.model.modules()]
        size = next((size for size in sizes if isinstance(size, tuple)), declared[1:])
        return [Inputs((self._floats(count, *size),)) for count in dict.fromkeys((declared[0], channels))]

    def _plain(self) -> list[Inputs]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        if any(isinstance(module, nn.Embedding) for module in self.model.modules()):
            return [Inputs((self._ids(),) * max(required, 1))]
        widths = [weight.shape[-1] for weight in self.weights if weight.dim()]
        return [Inputs((self._floats(_TOKENS, width),) * max(required, 1)) for width in widths[:1]]


def _takes(model: nn.Module, name: str) -> bool:
    forwards = (module.forward for module in model.modules() if hasattr(module, "main_input_name"))
    return any(name in inspect.signature(forward).parameters for forward in forwards)
