"""The microbatch that a plan was made for, and the check that a step brings one like it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.errors import PipelineError
from attnres_fx.internals.export import keystr, tree_flatten_with_path, tree_map
from attnres_fx.trace.inputs import Inputs


class Microbatch:
    """Arguments are matched by name, so a step may pass by position what the example passed by keyword."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        args, kwargs = example.args, example.kwargs
        self._signature = inspect.signature(model.forward)
        # Hugging Face models fill a key-value cache by default, and a stage could not return it.
        if "use_cache" in self._signature.parameters and "use_cache" not in self._leaves(args, kwargs):
            kwargs = {**kwargs, "use_cache": False}
        self._call = tree_map(_to_meta, (args, kwargs))
        self._expected = self._leaves(*self._call)
        self.tensors = {name: leaf for name, leaf in self._expected.items() if isinstance(leaf, Tensor)}
        for name, leaf in self._expected.items():
            if not isinstance(leaf, Tensor | int | float | str) or (name == "use_cache" and leaf):
                raise PipelineError(
                    f"Stages cannot take {name}={leaf!r}. Pass tensors, numbers and strings, and no cache."
                )

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The example call, with `tensors` in place of `self.tensors`."""
        replacement = dict(zip(map(id, self.tensors.values()), tensors, strict=True))
        return tree_map(lambda leaf: replacement.get(id(leaf), leaf), self._call)

    def match(self, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """A step's tensors, in the order of `self.tensors`."""
        given = self._leaves(args, kwargs)
        for name in (*self.tensors, *given):
            found, expected = _describe(given.get(name)), _describe(self._expected.get(name))
            if found != expected:
                raise PipelineError(
                    f"`{name}` is {found} in this microbatch, and was {expected} in example_inputs. "
                    "Pass a batch that splits into microbatches like the example, or partition again."
                )
        return [given[name] for name in self.tensors]

    def _leaves(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise PipelineError(f"The inputs do not fit the model: {error}. See its `forward`.") from error
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                bound |= bound.pop(name, {})
        return {
            name + keystr(path): leaf
            for name, value in bound.items()
            for path, leaf in tree_flatten_with_path(value)[0]
            if leaf is not None
        }


def _to_meta(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad)


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} {list(leaf.shape)}"
    return "absent" if leaf is None else repr(leaf)
