"""Load a model by name, and make inputs of a chosen size for it."""

import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.errors import OptionError
from attnres_fx.integrations.huggingface import remove_marks
from attnres_fx.profiling.workloads import is_causal_lm
from attnres_fx.saving.pretrained import from_pretrained
from attnres_fx.saving.record import RECORD_KEY, rewrites_in
from attnres_fx.saving.replay import replay
from attnres_fx.trace.inputs import ExampleInputs, Inputs, candidate_inputs
from attnres_fx.trace.record import trace


def load(name: str, device: str, pretrained: bool) -> tuple[nn.Module, ExampleInputs]:
    """The model, with example inputs if it comes with some. On the meta device no weight is read."""
    try:
        if re.fullmatch(r"[\w.]+:[\w.]+", name):
            return _from_factory(name)
        if not Path(name).is_dir() and _is_timm(name):
            return _from_timm(name, device, pretrained), None
        return _from_hugging_face(name, device, pretrained), None
    except ModuleNotFoundError as error:
        if error.name in ("transformers", "timm"):
            raise
        raise _not_loaded(name, error) from error
    except Exception as error:
        raise _not_loaded(name, error) from error


def _not_loaded(name: str, error: Exception) -> OptionError:
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return OptionError(
        f"Cannot load {name!r}: {cause}. Give a Hugging Face name or folder, a timm name, or module:factory."
    )


def _from_factory(name: str) -> tuple[nn.Module, ExampleInputs]:
    sys.path.insert(0, "")  # as `python -m` does
    made = pkgutil.resolve_name(name)()
    model, inputs = made if isinstance(made, tuple) else (made, None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"it returns a {type(model).__name__}, not a model or (model, example_inputs)")
    return model, inputs


def _is_timm(name: str) -> bool:
    if "/" in name or not importlib.util.find_spec("timm"):
        return name.startswith("timm/")
    import timm

    return timm.is_model(name)


def _from_timm(name: str, device: str, pretrained: bool) -> nn.Module:
    import timm

    with torch.device("cpu" if pretrained else device):
        return timm.create_model(name.removeprefix("timm/"), pretrained=pretrained)


def _from_hugging_face(name: str, device: str, pretrained: bool) -> nn.Module:
    import transformers

    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise FileNotFoundError("there is no such folder")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    record = getattr(config, RECORD_KEY, None)
    if pretrained:
        loader = from_pretrained if record else (named or transformers.AutoModel).from_pretrained
        return loader(name, use_safetensors=True, trust_remote_code=False)
    remove_marks(config)
    with torch.device(device):
        model = (named(config) if named else transformers.AutoModel.from_config(config)).to(config.dtype)
    replay(model, rewrites_in(record, None) if record else [], None)
    return model


def inputs_for(model: Any, given: ExampleInputs, batch: int, tokens: int, ids: Tensor | None) -> Inputs:
    """The `given` inputs as they are. Without them, random ones, or `ids` for tokens."""
    if given is not None:
        return candidate_inputs(model, given)[0]
    guess = trace(model, candidate_inputs(model, None)).inputs

    def sized(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            return torch.randn(
                batch, *((tokens, value.shape[2]) if _is_sequence(model, value) else value.shape[1:])
            )
        return _random_ids(model, batch, tokens) if ids is None else ids

    kwargs = {key: sized(value) for key, value in guess.kwargs.items()}
    if hasattr(model, "can_generate") and model.can_generate():
        # Dynamo cannot trace a growing cache on the meta device.
        kwargs["use_cache"] = not model.training and model.device.type != "meta"
    if is_causal_lm(model) and model.training and "input_ids" in kwargs:
        kwargs["labels"] = kwargs["input_ids"]
    return Inputs(tuple(map(sized, guess.args)), kwargs)


def _is_sequence(model: nn.Module, value: Tensor) -> bool:
    """A spectrogram has three dimensions too, and a length that its model fixes."""
    return value.dim() == 3 and not hasattr(model, "main_input_name")


def _random_ids(model: Any, batch: int, tokens: int) -> Tensor:
    if hasattr(model, "main_input_name"):
        vocabulary = model.config.get_text_config().vocab_size
    else:
        vocabulary = next(part for part in model.modules() if isinstance(part, nn.Embedding)).num_embeddings
    return torch.randint(vocabulary, (batch, tokens))


def tokenized(name: str, text: Path, batch: int, tokens: int) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    count = batch * tokens
    ids = tokenizer(text.read_text(encoding="utf-8"), truncation=True, max_length=count)["input_ids"]
    if len(ids) < count:
        raise OptionError(f"{text} has {len(ids)} tokens and {count} are needed. Lower --batch or --tokens.")
    return torch.tensor(ids).view(batch, tokens)
