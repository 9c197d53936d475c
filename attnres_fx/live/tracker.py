"""Follow the stream through one run of a chain, and put a rule's read in place of each planned add.

Dynamo traces this code like the model's own, so a compiled graph holds the reads and nothing of the tracker.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnres_fx.errors import StreamError
from attnres_fx.internals import eager
from attnres_fx.live.script import Script, Step, Visit
from attnres_fx.passes import stream_ops
from attnres_fx.passes.graph import function_name
from attnres_fx.rules import State

_CHECKPOINT_OPTIONS = (
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
)
_RETRACE = "Call apply on a fresh model with example_inputs that take this path, after any edit to its layers"


class Tracker(TorchFunctionMode):
    def __init__(self, script: Script, owner: nn.Module) -> None:
        super().__init__()
        self.script = script
        self.owner = owner
        self.forms: list[Tensor] = []  # the current stream, with each cast and reshape of it
        self.views: list[Tensor] = []  # other tensors that share its memory
        self.state: State = ()
        self.pending: State = ()  # of an unfinished write: the stream before it, and what it has added
        self.host = owner
        self.steps = script.steps
        self.cursor = 0
        self.next_visit = 0
        self.anchors_passed = 0
        self.in_traced_checkpoint = False
        self.needs_graph = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name == "add" and not kwargs and (step := self._usual_write(args)):
            return self._write(step, args[step.position], args[1 - step.position], None)
        if name == "unflatten":
            func = torch.unflatten  # Dynamo cannot trace the method's call to super()
        elif name == "tag_activation_checkpoint" and torch.compiler.is_dynamo_compiling():
            return self._trace_checkpoint(func, args[0], args[1:], kwargs)
        if not self.forms:
            self._look_for_embedding(name, args)
        if name in stream_ops.WATCHED or name in self.script.follows or stream_ops.mutates(name):
            return self._watch(func, name, args, kwargs)
        return func(*args, **kwargs)

    def enter(
        self, layer: nn.Module, visits: Sequence[Visit], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Start on a layer's steps. Returns what `leave` needs."""
        ahead = [visit for visit in visits if visit.order >= self.next_visit]
        if not ahead and self.script.repeats and visits[0].order == 0:
            self._check_steps(len(self.steps))
            self._restart()
        elif not ahead:
            self._refuse(f"{type(layer).__name__} ran out of order, or more often than planned")
        visit = (ahead or visits)[0]
        self._check_steps(visit.owner_steps_before)
        stream = _argument(visit.stream, args, kwargs)
        if not self.forms and self.script.anchor is None:
            self._check_skipped(visit.order)
            if stream is None:
                self._refuse(f"{type(layer).__name__} was not given its stream as an argument")
            self.forms = [stream]
        elif self.forms and stream is not None and not _among(stream, self.forms):
            self._adopt(stream)
        outer = self.host, self.steps, self.cursor
        self.host, self.steps, self.cursor, self.next_visit = layer, visit.steps, 0, visit.order + 1
        return outer

    def leave(self, outer: Any, output: Any) -> None:
        self._check_steps(len(self.steps))
        self.host, self.steps, self.cursor = outer
        # Forms that stay behind would otherwise be extra outputs of a compiled layer.
        returned = output if isinstance(output, (tuple, list)) else [output]
        self.forms = [form for form in self.forms if _among(form, returned)] or self.forms
        self.views = []

    def finish(self, must_have_run: bool) -> None:
        if not must_have_run and self.cursor == 0:
            return
        self._check_steps(len(self.steps))
        if not self.forms:
            self._check_skipped(len(self.script.layers))

    def _trace_checkpoint(self, checkpoint: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo hands a checkpoint to the mode as one op, and would trace its body with the mode off."""

        def tracked(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        if self.in_traced_checkpoint:  # sources cannot leave two regions; the outer one recomputes both
            return tracked(*args, **{key: kwargs[key] for key in kwargs if key not in _CHECKPOINT_OPTIONS})
        self.in_traced_checkpoint = True
        result = checkpoint(tracked, *args, **kwargs)
        self.in_traced_checkpoint = False
        return result

    def _restart(self) -> None:
        self.forms, self.views, self.state, self.pending = [], [], (), ()
        self.cursor = self.next_visit = self.anchors_passed = 0

    def _look_for_embedding(self, name: str, args: Sequence[Any]) -> None:
        anchor = self.script.anchor
        if anchor is not None and anchor.fits(name, args) and not eager.in_compiled_graph():
            if self.anchors_passed == anchor.nth:
                self.forms = [args[anchor.position]]
            self.anchors_passed += 1

    def _usual_write(self, args: Sequence[Any]) -> Step | None:
        """The next step, if this add is that write on two like tensors. `_watch` agrees, but takes longer."""
        if len(args) != 2 or not self.forms or self.cursor == len(self.steps):
            return None
        step = self.steps[self.cursor]
        stream, update = args[step.position], args[1 - step.position]
        if not step.writes or stream is not self.forms[0] or not isinstance(update, Tensor):
            return None
        if stream.shape != update.shape or eager.in_compiled_graph():
            return None
        self.cursor += 1
        return step

    def _watch(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = stream_ops.operands(args, kwargs)
        changed = operands[0] if stream_ops.mutates(name) and operands else kwargs.get("out")
        held = [index for index, value in enumerate(operands[:2]) if _among(value, self.forms)]
        if (held or changed is not None) and eager.in_compiled_graph():
            return func(*args, **kwargs)
        if not held:
            self._check_unchanged(name, changed)
            result = func(*args, **kwargs)
            if operands and _among(operands[0], self.views):
                self._note_view(name, operands, result)
            return result
        positions = [index for index in stream_ops.skip_positions(name, args, kwargs) if index in held]
        step = self._next_step(positions) if positions else None
        if step is not None and step.writes:
            update = stream_ops.update_of(name, args, kwargs, step.position)
            return self._write(step, operands[step.position], update, changed)
        result = func(*args, **kwargs)
        if stream_ops.carried(name, args, kwargs, result) in held or self._followed(name, result):
            if isinstance(result, Tensor) and not _among(result, self.forms):
                self.forms = [*self.forms, result]
        else:
            self._check_unchanged(name, changed)
            self._note_view(name, operands, result)
        return result

    def _note_view(self, name: str, operands: Sequence[Any], result: Any) -> None:
        if isinstance(result, Tensor) and stream_ops.may_be_view(name, operands):
            self.views = [*self.views, result]

    def _followed(self, name: str, result: Any) -> bool:
        shapes = [form.shape for form in self.forms] if name in self.script.follows else []
        return isinstance(result, Tensor) and any([result.shape == shape for shape in shapes])

    def _next_step(self, positions: list[int]) -> Step:
        if self.cursor == len(self.steps) or self.steps[self.cursor].position not in positions:
            self._refuse(f"{type(self.host).__name__} made an add on the stream that is not in the plan")
        self.cursor += 1
        return self.steps[self.cursor - 1]

    def _write(self, step: Step, stream: Tensor, update: Tensor, changed: Tensor | None) -> Tensor:
        if self.needs_graph and not torch.compiler.is_compiling() and eager.in_autograd_function():
            raise StreamError(
                f"{type(self.host).__name__} writes to the stream inside a custom autograd.Function, whose "
                "backward knows nothing of the depth sources. Use torch.utils.checkpoint to checkpoint it."
            )
        # An in-place add overwrites a tensor that is about to become a source.
        if changed is update:
            update = update.clone()
        elif changed is not None and not self.state and not self.pending:
            stream = stream.clone()
        before, total = (self.pending[0], self.pending[1] + update) if self.pending else (stream, update)
        if step.rule is None:
            self.pending, result = (before, total), stream + update
        else:
            rule = getattr(self.host, step.rule)
            result, state = rule(total, before, self.state)
            # The sources are freed after their last read, before the head needs its memory.
            self.state = state if rule.site.index + 1 < rule.site.writes else ()
            self.pending = ()
        result = result if changed is None else changed.copy_(result)
        self.forms, self.views = [result], []
        return result

    def _adopt(self, stream: Tensor) -> None:
        """Hooks such as FSDP's hand a layer a new tensor. It is the stream only if its values are."""
        known = self.forms[0]
        message = self._message(
            "the stream was changed between two layers, which the depth sources cannot follow"
        )
        if stream.numel() != known.numel() or stream.shape[-1] != known.shape[-1]:
            raise StreamError(message)
        if torch.is_grad_enabled() and known.requires_grad and not stream.requires_grad:
            raise StreamError(
                self._message("the stream was detached between two layers, but its sources were not")
            )
        eager.require_equal(stream, known, message)
        self.forms = [stream]

    def _check_unchanged(self, name: str, changed: Any) -> None:
        under_way = self.state or self.pending  # the embedding and the chain's output are the model's to edit
        if under_way and changed is not None and _among(changed, [*self.forms, *self.views, *self.state]):
            self._refuse(f"`{name}` edited the stream in place, which the depth sources cannot follow")

    def _check_steps(self, expected: int) -> None:
        if self.cursor != expected:
            self._refuse(f"{type(self.host).__name__} made {self.cursor} adds on the stream, not {expected}")

    def _check_skipped(self, count: int) -> None:
        """The first layers may be dropped in training. They may not have run unseen."""
        if count == 0:
            return
        layers = [
            module
            for module in self.owner.modules()
            if self.script.key in vars(module).get("_attnres_layers", ())
        ]
        patched = any([_is_patched(layer) for layer in layers])
        if not self.owner.training or patched or len(layers) < len(set(self.script.layers)):
            self._refuse("the chain's first layer did not run, or was replaced")

    def _message(self, cause: str) -> str:
        return f"{self.script.owner} cannot compute AttnRes on this call: {cause}. {_RETRACE}."

    def _refuse(self, cause: str) -> NoReturn:
        raise StreamError(self._message(cause))


def active_trackers() -> list[Tracker]:
    """Outermost first."""
    return [mode for mode in map(eager.mode_at, range(eager.count_modes())) if isinstance(mode, Tracker)]


def pause_trackers() -> list[Tracker]:
    """Take the trackers off the top of the mode stack, and return them outermost first."""
    paused: list[Tracker] = []
    while count := eager.count_modes():
        mode = eager.mode_at(count - 1)
        if not isinstance(mode, Tracker) or (not mode.forms and mode.script.anchor is not None):
            break
        paused = [eager.pop_mode(), *paused]
    return paused


def _is_patched(layer: nn.Module) -> bool:
    planted = getattr(type(layer), "_attnres_forward", None)
    return "forward" in vars(layer) or type(layer).forward is not planted


def _among(value: Any, tensors: Sequence[Any]) -> bool:
    if isinstance(value, Tensor):
        for tensor in tensors:
            if value is tensor:
                return True
    return False


def _argument(keys: Sequence[int | str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    for key in keys:
        value = kwargs.get(key) if isinstance(key, str) else args[key] if key < len(args) else None
        if isinstance(value, Tensor):
            return value
    return None


@eager.constant_under_dynamo
def _name_of(func: Any) -> str:
    return _cached_name(getattr(func, "__name__", ""))


_cached_name = functools.cache(function_name)
eager.never_compile_alone(Tracker.__torch_function__)
