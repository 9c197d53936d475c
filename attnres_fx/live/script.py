"""What a rewritten model is expected to do to its stream. Plain data, so it is copied and pickled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One add that has the stream as an operand."""

    position: int  # of the stream among the operands
    writes: bool  # false for an add that only feeds a branch
    rule: str | None = None  # the child that finishes the write; None while more is added before the read


@dataclass(frozen=True)
class Visit:
    """One call of a layer."""

    order: int  # among the chain's visits
    steps: tuple[Step, ...]
    stream: tuple[int | str, ...]  # the position and name of the argument that carries the stream, if any
    owner_steps_before: int


@dataclass(frozen=True)
class Anchor:
    """How to spot an embedding that is no layer's argument: it is read by the nth such op of its width."""

    op: str
    position: int
    width: int
    nth: int

    def fits(self, op: str, args: Sequence[Any]) -> bool:
        value = args[self.position] if op == self.op and self.position < len(args) else None
        return isinstance(value, Tensor) and value.is_floating_point() and value.shape[-1:] == (self.width,)


@dataclass(frozen=True)
class Script:
    """The owner is the module whose method runs the whole chain. Layers are the modules it calls to write."""

    key: str
    owner: str  # how messages name it
    steps: tuple[Step, ...]  # the adds outside the layers
    layers: tuple[str, ...]  # the layer of each visit, by its path from the owner
    anchor: Anchor | None
    follows: tuple[str, ...]  # ops that the stream passes through in a post-norm chain
    repeats: bool  # whether one call runs the chain again on another input


@dataclass(frozen=True)
class Entry:
    """A method that starts a run of the chain."""

    script: Script
    method: str
    traced: bool  # an untraced method may well not run the chain


@dataclass(frozen=True)
class Layer:
    key: str
    owner: str
    visits: tuple[Visit, ...]
