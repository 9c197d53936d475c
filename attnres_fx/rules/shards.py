"""Run a rule on this rank's tokens. A read mixes each token's own sources, so it needs no other rank's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnres_fx.errors import StreamError


class Shards(NamedTuple):
    mesh: Any
    split: tuple[bool, ...]  # for each dimension of the mesh, whether its ranks hold different tokens


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "device_mesh")


def token_placements(stream: Any) -> tuple[Any, ...]:
    """The stream's own, except that a read needs each token whole and summed."""
    from torch.distributed.tensor import Replicate

    return tuple(
        [
            placement
            if placement.is_shard() and placement.dim % stream.ndim < stream.ndim - 1
            else Replicate()
            for placement in stream.placements
        ]
    )


def to_local(tensor: Any, placements: tuple[Any, ...]) -> Tensor:
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()


def from_local(local: Tensor, like: Any, placements: tuple[Any, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    strides = [1]
    for size in like.shape[:0:-1]:
        strides = [strides[0] * size, *strides]
    return DTensor.from_local(
        local.contiguous(),
        like.device_mesh,
        placements,
        run_check=False,
        shape=like.shape,
        stride=tuple(strides),
    )


def local_weight(weight: Any, shards: Shards | None) -> Tensor:
    """A plain tensor whose gradient is summed over the ranks that hold different tokens, and no others."""
    if shards is None or not (any(shards.split) and weight.requires_grad and torch.is_grad_enabled()):
        return weight.full_tensor() if is_distributed(weight) else weight
    from torch.distributed.tensor import DTensor, Partial, Replicate

    whole = [Replicate() for _ in shards.split]
    if not is_distributed(weight):
        weight = DTensor.from_local(weight, shards.mesh, whole, run_check=False)
    elif weight.device_mesh == shards.mesh:
        weight = weight.redistribute(placements=whole)
    else:
        raise StreamError("The reads and the stream are on different device meshes. Put them on one.")
    return weight.to_local(grad_placements=[Partial() if split else Replicate() for split in shards.split])
