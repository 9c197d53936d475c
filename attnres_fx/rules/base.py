"""What a residual design must say: what it stores, how it writes and how it reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor, nn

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


class Rule(nn.Module):
    """One write and the read after it. `apply` builds one instance for each write.

    The state is a tuple of tensors, each with the stream's token dimensions first. The first sublayer
    reads the embedding itself.
    """

    keeps_function: ClassVar[bool] = False  # whether fresh parameters give the plain model's result

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def start(self, embedding: Tensor) -> State:
        return (embedding,)

    def write(self, state: State, update: Tensor) -> State:
        raise NotImplementedError

    def read(self, state: State) -> Tensor:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Give the parameters their initial values. Also runs when they leave the meta device."""

    def forward(self, update: Tensor, *state: Tensor) -> State:
        """The read, then the new state."""
        state = self.write(state, update)
        return self.read(state), *state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A model's own init does not know these parameters, so `to_empty` must not leave them as garbage.
        was_meta = any(parameter.is_meta for parameter in self.parameters())
        super()._apply(fn, recurse)
        if was_meta and not any(parameter.is_meta for parameter in self.parameters()):
            self.reset_parameters()
        return self
