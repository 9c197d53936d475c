"""What a residual design must say: what it stores, how it writes and how it reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from attnres_fx.codegen.precision import cast
from attnres_fx.errors import StreamError
from attnres_fx.rules.shards import Shards, from_local, is_distributed, to_local, token_placements
from attnres_fx.rules.stamp import Stamped

State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Site:
    """Where a write stands in its chain, with the options given to `apply`."""

    index: int
    writes: int
    width: int
    block_size: int
    mix: str
    eps: float
    chain: int = 0

    @property
    def sources(self) -> int:
        """How many sources an AttnRes read has here."""
        return 2 + self.index // self.block_size


class Rule(Stamped):
    """One write and the read after it. `apply` builds one instance for each write.

    The state is a tuple of tensors, each with the stream's token dimensions first. The first sublayer
    reads the embedding itself.
    """

    keeps_function: ClassVar[bool] = False  # whether fresh parameters give the plain model's result

    def __init__(self, site: Site) -> None:
        super().__init__(
            {"rule": type(self).__name__, "block_size": site.block_size, "mix": site.mix, "eps": site.eps}
        )
        self.site = site
        self.shards: Shards | None = None  # how ranks share a stream of plain tensors
        self.sharding_doubt = ""  # why they might, while `shards` is unknown

    def start(self, embedding: Tensor) -> State:
        return (embedding,)

    def write(self, state: State, update: Tensor) -> State:
        raise NotImplementedError

    def read(self, state: State) -> Tensor:
        raise NotImplementedError

    def read_shard(self, state: State, shards: Shards) -> Tensor:
        """`read` under tensor or sequence parallelism, where the state holds this rank's tokens."""
        if (
            any(shards.split)
            and torch.is_grad_enabled()
            and any([p.requires_grad for p in self.parameters()])
        ):
            raise StreamError(
                f"{type(self).__name__} does not sum its gradients over ranks that hold different tokens. "
                'Use rule="attnres", or tensor parallelism without sequence parallelism.'
            )
        return self.read(state)

    def reset_parameters(self) -> None:
        """Give the parameters their initial values. Also runs when they leave the meta device."""

    def forward(self, update: Tensor, stream: Tensor, state: State) -> tuple[Tensor, State]:
        """What stands in place of `stream + update`, and the new state. The first write gets no state."""
        if not is_distributed(stream):
            if self.sharding_doubt and self.shards is None and torch.is_grad_enabled():
                raise StreamError(
                    f"{self.sharding_doubt}, so ranks may hold different tokens, which changes the reads' "
                    "gradients. Say so with attnres_fx.distribute_reads(model, mesh, sequence_parallel=...)."
                )
            return self._step(update, stream, state, self.shards)
        # The state stays local, so that the backend sees and fuses plain tensors.
        placements = token_placements(stream)
        shards = Shards(stream.device_mesh, tuple([placement.is_shard() for placement in placements]))  # type: ignore[attr-defined]
        update = to_local(update if update.shape == stream.shape else update.expand_as(stream), placements)
        if state and state[0].shape[: update.dim() - 1] != update.shape[:-1]:
            raise StreamError(
                "The stream's tokens were reshaped or moved between ranks, and its depth sources were not. "
                "Keep one shape and placement from the embedding to the last layer."
            )
        read, state = self._step(update, to_local(stream, placements), state, shards)
        return from_local(read, stream, placements), state

    def _step(
        self, update: Tensor, stream: Tensor, state: State, shards: Shards | None
    ) -> tuple[Tensor, State]:
        shape, dtype = stream.shape, stream.dtype
        if update.shape != shape:
            update = update.expand_as(stream)
        if update.dtype != dtype:
            dtype = torch.promote_types(dtype, update.dtype)
            update = cast(update, dtype)
        state = state or self.start(stream)
        if state[0].device != update.device:
            state = tuple(tensor.to(update.device) for tensor in state)
        if state[0].shape != shape:
            update = _with_token_shape(update, state[0])
        state = self.write(state, update)
        read = self.read(state) if shards is None else self.read_shard(state, shards)
        if read.shape != shape:
            read = read.reshape(shape)
        return cast(read, dtype), state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A model's own init does not know these parameters, so `to_empty` must not leave them as garbage.
        emptied = "to_empty" in getattr(fn, "__qualname__", "") or any(p.is_meta for p in self.parameters())
        super()._apply(fn, recurse)
        if emptied and not any(parameter.is_meta for parameter in self.parameters()):
            self.reset_parameters()
        return self


def _with_token_shape(update: Tensor, held: Tensor) -> Tensor:
    """Models may reshape the stream between writes; the state keeps the embedding's token dimensions."""
    tokens = held.shape[:-1]
    if held.numel() == 0 and held.shape[: update.dim() - 1] == update.shape[:-1]:
        return update
    while tokens and tokens.numel() != update.shape[:-1].numel():
        tokens = tokens[:-1]
    return update if tokens == update.shape[:-1] else update.reshape(*tokens, update.shape[-1])
