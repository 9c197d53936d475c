"""The private names that the pipeline needs to export a model and to read the exported graph."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx import Node, traceback
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

__all__ = ["FakeTensorMode", "keystr", "tree_flatten_with_path", "tree_leaves", "tree_map"]

# Export has baked their answers in, and Dynamo breaks the graph on those that return no tensor.
METADATA_OPS = {"_assert_tensor_metadata", "promote_types", "result_type", "can_cast"}
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."  # in a parameter's path, but not in its state-dict key


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def version(tensor: Tensor) -> int:
    """A count that every in-place change raises."""
    return tensor._version


def written_arguments(node: Node) -> list[Any]:
    """The arguments whose elements an ATen call overwrites."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return []
    formals = node.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | dict(node.kwargs)
    return tree_leaves([given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write])


def custom_functions(outputs: Iterable[Tensor]) -> set[str]:
    """The `autograd.Function`s behind `outputs`. Export keeps their forward and drops their backward."""
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [following for following, _ in step.next_functions]
    functions = {step._forward_cls for step in seen if hasattr(step, "_forward_cls")}
    # One that runs inside an op, as the read's and a custom op's do, stays in the graph with that op.
    names = {each.__name__ for each in functions if not each.__module__.startswith("attnres_fx.codegen.")}
    return {name for name in names if not name.startswith("GeneratedBackwardFor")}


@contextlib.contextmanager
def checkpoints_as_labels(key: str) -> Iterator[None]:
    """Export drops checkpointing. In here each checkpointed call numbers its nodes' `meta["custom"][key]`."""
    numbers = itertools.count()

    def label(*args: Any, **kwargs: Any) -> Iterator[None]:
        with traceback.annotate({key: next(numbers)}):
            yield

    def call(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        with contextlib.contextmanager(label)():
            return function(*args)

    module = torch.utils.checkpoint
    generators: dict[str, Any] = {
        name: label for name in vars(module) if name.startswith("_checkpoint_without_reentrant_gen")
    }
    with (
        traceback.preserve_node_meta(),
        mock.patch.multiple(module, **generators),
        mock.patch.object(module.CheckpointFunction, "apply", call),
    ):
        yield
