"""Carry the depth sources into an activation checkpoint, out of it, and into its recomputation."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from attnres_fx.internals import eager
from attnres_fx.live.tracker import Tracker, active_trackers


@functools.cache
def install() -> None:
    """Checkpoints outside a rewritten chain run as before."""
    eager.intercept_checkpoints(_reentrant, _recomputation)


def _recomputation(function: Callable[..., Any]) -> Callable[..., Any]:
    snapshots = list(map(copy.copy, active_trackers()))

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with _resumed(snapshots, {}):
            return function(*args, **kwargs)

    return recompute if snapshots else function


def _reentrant(run: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Gradients cross such a checkpoint only through its arguments and results, so the sources join both."""
    live = active_trackers()
    if not live:
        return run(function, args)
    snapshots = list(map(copy.copy, live))
    inputs = [*args, *_sources(live, _new_places(live, besides=args))]
    count = len(args)
    returned: list[int | None] = []
    places: list[int] = []

    def region(*current: Any) -> tuple[Any, ...]:
        recomputing = bool(returned)
        swaps = {id(old): new for old, new in zip(inputs, current, strict=True)}
        with _resumed(snapshots, swaps) if recomputing else _checkpointed(live) as trackers:
            result = function(*current[:count])
        results = result if isinstance(result, (tuple, list)) else (result,)
        returned[:] = [len(results) if results is result else None]
        live.clear()  # or the autograd graph would hold every later source, and so itself
        # Hooks such as FSDP's wrap tensors only while recomputing, so the first pass picks the outputs.
        if not recomputing:
            places.extend(_new_places(trackers, besides=(*current, *results)))
        return *results, *_sources(trackers, places)

    outputs = run(region, inputs)
    return outputs[0] if returned[0] is None else outputs[: returned[0]]


def _held(trackers: list[Tracker]) -> list[Tensor]:
    return [tensor for tracker in trackers for tensor in (*tracker.state, *tracker.pending)]


def _new_places(trackers: list[Tracker], besides: Sequence[Any]) -> list[int]:
    places = {id(tensor): place for place, tensor in enumerate(_held(trackers))}
    known = set(map(id, besides))
    return [place for key, place in places.items() if key not in known]


def _sources(trackers: list[Tracker], places: list[int]) -> list[Tensor]:
    held = _held(trackers)
    return [held[place] for place in places]


@contextlib.contextmanager
def _checkpointed(trackers: list[Tracker]) -> Iterator[list[Tracker]]:
    """The first pass builds no graph, and needs none."""
    needs = [(tracker, tracker.needs_graph) for tracker in trackers]
    for tracker in trackers:
        tracker.needs_graph = False
    yield list(trackers)
    for tracker, needed in needs:
        tracker.needs_graph = needed


@contextlib.contextmanager
def _resumed(snapshots: list[Tracker], swaps: dict[int, Tensor]) -> Iterator[list[Tracker]]:
    """Copies of the trackers as they were, holding the recomputation's tensors."""
    trackers = list(map(copy.copy, snapshots))
    with contextlib.ExitStack() as stack:
        for tracker in trackers:
            for name in ("forms", "state", "pending"):
                tensors = getattr(tracker, name)
                setattr(tracker, name, type(tensors)(swaps.get(id(tensor), tensor) for tensor in tensors))
            stack.enter_context(tracker)
        yield trackers
