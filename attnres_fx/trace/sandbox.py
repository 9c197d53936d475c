"""Run a model once for analysis and put back whatever the run changed."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnres_fx.errors import TraceError
from attnres_fx.internals.eager import wraps_tensors
from attnres_fx.passes import stream_ops
from attnres_fx.passes.graph import function_name
from attnres_fx.trace.weightless import Weightless, is_weightless

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


@contextlib.contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """Eval mode, so that no layer is skipped at random; no gradients, no compiler, no use of the seed."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise TraceError("The model has lazy modules without weights. Call it once, then try again.")
    devices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    with (
        _restored_attributes([*model.modules(), *_annotated(tensors)]),
        torch.random.fork_rng(devices),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        Weightless() if is_weightless(model) else _RestoredValues(tensors),
    ):
        for module in model.modules():
            module.training = False
        yield


def _annotated(tensors: list[Tensor]) -> list[Any]:
    """The weights that have attributes, and the records among those, such as a quantiser's scales."""
    owners = [tensor for tensor in tensors if vars(tensor)]
    held = [value for owner in owners for value in vars(owner).values()]
    return owners + [value for value in held if isinstance(getattr(value, "__dict__", None), dict)]


@contextlib.contextmanager
def _restored_attributes(owners: list[Any]) -> Iterator[None]:
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    # Buffers, hooks and caches live in containers, which are refilled so that handles to them stay valid.
    containers = [value for _, state in saved for value in state.values() if isinstance(value, (dict, list))]
    contents = [copy.copy(container) for container in containers]
    try:
        yield
    finally:
        for container, content in (*saved, *zip(containers, contents, strict=True)):
            if isinstance(container, list):
                container[:] = content
            elif type(container).__module__ in ("builtins", "collections"):
                container.clear()
                container.update(content)


class _RestoredValues(TorchFunctionMode):
    """Undoes in-place changes to weights and buffers, and `weight.data = ...`. Keeps only what changes."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._storages = {_storage(tensor) for tensor in tensors} - {0}
        self._ids = set(map(id, tensors))
        self._undo: list[Callable[[], object]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and stream_ops.mutates(function_name(func)) and _storage(args[0]) in self._storages:
            self._undo.append(functools.partial(args[0].copy_, args[0].clone()))
        elif func == _SET_DATA and id(args[0]) in self._ids:
            self._undo.append(functools.partial(func, args[0], args[0].data))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for undo in reversed(self._undo):
            undo()


def _storage(value: Any) -> int:
    plain = isinstance(value, Tensor) and not wraps_tensors(value) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if plain else 0
