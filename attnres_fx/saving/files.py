"""`save` and `load`: any rewritten module as one safetensors file."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor, nn

from attnres_fx.applied import is_sharded, named_rules
from attnres_fx.errors import CheckpointError, NotAppliedError
from attnres_fx.internals.eager import wraps_tensors
from attnres_fx.live.install import undone_on_error
from attnres_fx.rules import Rule
from attnres_fx.rules.stamp import check_stamps, versioned
from attnres_fx.saving.record import RECORD_KEY, record_of, require_none, rewrites_in, without_wrappers
from attnres_fx.saving.replay import replay
from attnres_fx.trace.inputs import ExampleInputs

Model = TypeVar("Model", bound=nn.Module)

_NAME_IN_FOLDER = "attnres.safetensors"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the weights and the rewrite's options. An earlier file is replaced only by a whole new one."""
    model = _unwrapped(model)
    if not named_rules(model):
        raise NotAppliedError(f"{type(model).__name__} has no reads. Call attnres_fx.apply(model) first.")
    tensors, tied = _distinct({without_wrappers(key): value for key, value in _state_of(model).items()})
    metadata = {"format": "pt", RECORD_KEY: json.dumps({**record_of(model), "tied": tied})}
    file = _file_at(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
        draft = Path(folder, file.name)
        safetensors.torch.save_file(tensors, draft, metadata)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(file)


def load(
    model: Model,
    path: str | os.PathLike[str],
    example_inputs: ExampleInputs = None,
    *,
    rule: type[Rule] | None = None,
) -> Model:
    """Fill `model` from a file that `save` wrote, rewriting it first if it is plain. Returns `model`."""
    file, target = _file_at(path), _unwrapped(model)
    with opened(file) as reader:
        if RECORD_KEY not in (metadata := reader.metadata() or {}):
            raise CheckpointError(
                f"{file} was not written by attnres_fx.save. For a Hugging Face folder call "
                "attnres_fx.from_pretrained; for plain weights, load them and then call attnres_fx.apply."
            )
        saved = reader.keys()
        tensors = {key: reader.get_tensor(key) for key in saved}
        record = versioned(json.loads(metadata[RECORD_KEY]))
        tensors |= {alias: tensors[key] for alias, key in record["tied"].items()}
    with undone_on_error(target):
        if not named_rules(target):
            replay(target, rewrites_in(record, rule), example_inputs)
        target.load_state_dict(_fitted(tensors, target, file))
    return model


@contextlib.contextmanager
def opened(file: str | Path) -> Iterator[Any]:
    with readable(file), safetensors.safe_open(file, "pt") as reader:
        yield reader


@contextlib.contextmanager
def readable(source: object) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise CheckpointError(
            f"{source} is truncated or damaged ({error}). Copy it again, or use an earlier save."
        ) from error


def _file_at(path: str | os.PathLike[str]) -> Path:
    return Path(path, _NAME_IN_FOLDER).resolve() if os.path.isdir(path) else Path(path).resolve()


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)  # sharders leave their marks on the parameters themselves
    others = [key for key, value in state.items() if not isinstance(value, Tensor)]
    require_none(others, "These entries are not tensors", "Make get_extra_state return a tensor.")
    sharded = [key for key, value in state.items() if is_sharded(value)]
    require_none(sharded, "These weights are sharded", "Use torch.distributed.checkpoint, or gather them.")
    # `load_state_dict` rejects entries under a weight's name, such as bitsandbytes' scales.
    packed = [key for key, value in state.items() if wraps_tensors(value) or key.rpartition(".")[0] in state]
    require_none(packed, "These weights are quantised", "Use save_pretrained, or save before quantising.")
    absent = [key for key, value in state.items() if value.is_meta]
    require_none(absent, "These weights are on the meta device", "Move the model to a real device first.")
    return {key: value.detach() for key, value in state.items()}


def _distinct(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors that share no memory, as safetensors demands, and the first name of each tied one."""
    tensors, tied = {}, {}
    names: dict[object, str] = {}
    storages = set()
    for key, tensor in state.items():
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        if names.setdefault(view, key) != key:
            tied[key] = names[view]
        else:
            tensors[key] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return tensors, tied


def _fitted(tensors: dict[str, Tensor], model: nn.Module, file: Path) -> dict[str, Tensor]:
    """`load_state_dict` copies what fits before it complains, so everything is checked beforehand."""
    state = _state_of(model)
    keys = {without_wrappers(key): key for key in state}
    fitted = {keys.get(name, name): tensor for name, tensor in tensors.items()}
    check_stamps(model, fitted)
    fix = "Load it into the model that saved it, with the same example_inputs and options."
    require_none(keys.keys() - tensors.keys(), f"{file} lacks", fix)
    require_none(tensors.keys() - keys.keys(), f"{type(model).__name__} has no place for", fix)
    misfits = [key for key, tensor in fitted.items() if tensor.shape != state[key].shape]
    require_none(misfits, f"{file} has other shapes for", fix)
    return fitted
