"""Inductor's entry point and caches, and what the passes must know of Dynamo's graphs and the partitioner."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.checkpoint import CheckpointPolicy


def compile_with_inductor(
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any],
    functions: Iterable[Callable[..., Any]],
    version: str,
) -> Callable[..., Any]:
    """`functions` may be called by `graph` and still let it be cached, under a key that holds `version`."""
    from torch._inductor import config

    setting = "unsafe_marked_cacheable_functions"
    cacheable = {f"{function.__module__}.{function.__name__}": version for function in functions}
    options = options | {setting: options.get(setting, getattr(config, setting)) | cacheable}
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def load_module(source: str) -> ModuleType:
    """Import `source` from a file in Inductor's cache: Triton reads a kernel's text from its file."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source)


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


def is_plain_fake(value: object) -> bool:
    """False of tensor subclasses and of tensors under vmap or grad."""
    return type(value) is torch._subclasses.FakeTensor


@contextlib.contextmanager
def fake_inputs(module: GraphModule) -> Iterator[list[Any]]:
    """Fresh fake inputs for a graph from Dynamo, under their fake mode."""
    values = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with next(value.fake_mode for value in values if is_plain_fake(value)):
        yield [
            value.detach().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value
            for value in values
        ]


def static_size(size: Any) -> int | None:
    """The size, if it is the same for every input. Adds no guard."""
    return size if isinstance(size, int) else size.node.maybe_as_int()


def unaliased_view(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """A view that autograd takes for a new tensor, and so lets the model change in place."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def memory_budget() -> float:
    from torch._functorch import config

    return config.activation_memory_budget


def checkpoint_body(module: GraphModule, node: Node) -> GraphModule | None:
    """The region that `node` checkpoints, unless a policy selects what to recompute."""
    if getattr(node.target, "__name__", None) != "tag_activation_checkpoint":
        return None
    body = getattr(module, node.all_input_nodes[0].target)  # type: ignore[arg-type]
    return None if "_checkpoint_context_fn" in body.meta else body


def region_of(node: Node) -> int | None:
    return node.meta.get("ac_graph_id")


def recompute_in(node: Node, region: int | None) -> None:
    """Have the partitioner recompute `node` for the backward pass. It saves what enters a later region."""
    if region is not None:
        node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": region}
