"""The steps that the command line and the benchmarks run: training, prefill and decode."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from attnres_fx.errors import OptionError
from attnres_fx.trace.inputs import Inputs

MODES = ("train", "prefill", "decode")


def step_for(mode: str, inputs: Inputs, calls: int) -> Callable[[nn.Module], Any]:
    """A step returns the model's output. It may be called `calls` times with each model."""
    if mode == "decode":
        return _Decode(inputs, calls)
    return lambda model: (_train if mode == "train" else _prefill)(model, inputs)


def is_causal_lm(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def first_output(output: Any) -> Tensor:
    """The loss, if the model gives one. A Hugging Face output lists it first."""
    leaves: list[Any] = []
    map_aggregate(dict(output) if isinstance(output, Mapping) else output, leaves.append)
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf
    raise OptionError("The model returns no floating-point tensor. Profile your own step from Python.")


def _train(model: nn.Module, inputs: Inputs) -> Any:
    output = model(*inputs.args, **inputs.kwargs)
    loss = first_output(output)
    # A mean or a mean square would be nearly constant behind a final norm.
    (loss.float().sin().mean() if loss.dim() else loss).backward()
    return output


@torch.no_grad()
def _prefill(model: nn.Module, inputs: Inputs) -> Any:
    return model(*inputs.args, **inputs.kwargs)


class _Decode:
    """One new token for each sequence. A cache of fixed size makes every step the same work."""

    def __init__(self, inputs: Inputs, calls: int) -> None:
        if "input_ids" not in inputs.kwargs:
            raise OptionError("Decode needs input_ids and a causal language model. Choose train or prefill.")
        prompt = inputs.kwargs["input_ids"]
        self.prompt, self.token, self.calls = prompt, prompt[:, -1:].clone(), calls
        self.caches: dict[nn.Module, dict[str, Any]] = {}

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> Any:
        if model not in self.caches:
            self.caches[model] = self._filled_cache(model)
        return model(input_ids=self.token, use_cache=True, **self.caches[model])

    def _filled_cache(self, model: Any) -> dict[str, Any]:
        from transformers import StaticCache

        if not is_causal_lm(model):
            raise OptionError(f"{type(model).__name__} is no causal language model. Choose train or prefill.")
        cache = StaticCache(config=model.config, max_cache_len=self.prompt.shape[1] + self.calls)
        # transformers is renaming this argument.
        renamed = "cache" in inspect.signature(model.base_model.forward).parameters
        argument = {"cache" if renamed else "past_key_values": cache}
        with torch.compiler.set_stance("force_eager"):
            model(input_ids=self.prompt, use_cache=True, **argument)
        return argument
