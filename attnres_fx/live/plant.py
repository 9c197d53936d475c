"""Give a module its roles, by moving it to a subclass of the same name.

Unlike a hook, a subclass is seen by graphs compiled earlier; unlike a bound method, it survives pickling.
"""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import nn

from attnres_fx.errors import StreamError
from attnres_fx.internals import eager
from attnres_fx.live import checkpointing
from attnres_fx.live.script import Entry, Layer
from attnres_fx.live.tensor_parallel import notice_token_shards
from attnres_fx.live.tracker import Tracker, active_trackers, pause_trackers
from attnres_fx.rules import Rule


def plant(module: nn.Module, roles: Sequence[Entry | Layer]) -> None:
    """A module with no roles is a branch: it runs with the trackers off."""
    entries = [role for role in roles if isinstance(role, Entry)]
    layers = {role.key: role for role in roles if isinstance(role, Layer)}
    methods = frozenset(entry.method for entry in entries) | ({"forward"} if layers else frozenset())
    vars(module).update(_attnres_entries=tuple(entries), _attnres_layers=layers)
    _move(module, _subclass(vars(type(module)).get("_attnres_base", type(module)), methods))
    if isinstance(module, nn.TransformerEncoderLayer):
        module.register_forward_pre_hook(_rule_out_fast_path)
    if any(layer.visits[0].order == 0 for layer in layers.values()):
        module.register_forward_pre_hook(_require_trackers)
    _prepare(max((len(entry.script.layers) for entry in entries), default=1))


def uproot(module: nn.Module) -> None:
    """Back to the class that `plant` found, which may be called without a tracker."""
    _move(module, type(module).__bases__[0])
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _require_trackers]:
        del module._forward_pre_hooks[key]


def _move(module: nn.Module, to: type[nn.Module]) -> None:
    original, module.__class__ = type(module).forward, to
    # Wrappers such as accelerate's hooks keep the method they wrap, bound, on the instance.
    for name, value in vars(module).items():
        if isinstance(value, types.MethodType) and value.__self__ is module and value.__func__ is original:
            vars(module)[name] = types.MethodType(to.forward, module)


def _rule_out_fast_path(module: nn.Module, args: Any) -> None:
    """A layer with a hook does not run as one fused op, which has the plain adds inside."""


def _require_trackers(module: Any, args: Any) -> None:
    """A patch that replaces the forward of both the owner and its layers leaves only this hook of ours."""
    for layer in module._attnres_layers.values():
        _tracker_for(layer, module)


def _prepare(layers: int) -> None:
    checkpointing.install()
    eager.prepare_dynamo(layers)


@functools.cache
def _subclass(base: type[nn.Module], methods: frozenset[str]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        layers = max((len(entry.script.layers) for entry in _entries(self)), default=1)
        return _blank, (base, methods, layers), self.__getstate__()

    overrides = {name: _playing(base, name) for name in methods} or {"forward": _untracked(base)}
    members: dict[str, Any] = {name: _in_place_of(base, name, method) for name, method in overrides.items()}
    members |= {"_attnres_forward": members.get("forward")}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members |= {"__reduce_ex__": __reduce_ex__, "__prepare_scriptable__": _refuse_script}
    # Slicing a Sequential builds a new instance of its class, with no roles.
    members |= {"_attnres_base": base, "_attnres_entries": (), "_attnres_layers": {}}
    if issubclass(base, nn.Sequential):
        members |= {"__iter__": _steps_of_sequential, "__len__": lambda self: len(list(iter(self)))}
    return types.new_class(base.__name__, (base,), exec_body=lambda namespace: namespace.update(members))


def _blank(base: type, methods: frozenset[str], layers: int) -> nn.Module:
    _prepare(layers)
    return object.__new__(_subclass(base, methods))


def _entries(module: Any) -> tuple[Entry, ...]:
    return module._attnres_entries


def _playing(base: type[nn.Module], name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        entered = []
        for layer in self._attnres_layers.values() if name == "forward" else ():
            tracker = _tracker_for(layer, self)
            entered.append((tracker, tracker.enter(self, layer.visits, args, kwargs)))
        entries = [entry for entry in self._attnres_entries if entry.method == name]
        output = _run_chains(entries, getattr(base, name), self, args, kwargs)
        for tracker, outer in entered:
            tracker.leave(outer, output)
        return output

    return method


def _untracked(base: type[nn.Module]) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        paused = pause_trackers()
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            for tracker in paused:
                eager.push_mode(tracker)

    return method


def _in_place_of(base: type[nn.Module], name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo keeps its graphs, and counts recompilations, by code object.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.wraps(getattr(base, name))(method)


def _run_chains(
    entries: list[Entry], method: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    if not entries:
        return method(module, *args, **kwargs)
    notice_token_shards(module, entries[0].script.key)
    tracker = Tracker(entries[0].script, module)
    with tracker:
        output = _run_chains(entries[1:], method, module, args, kwargs)
    tracker.finish(must_have_run=entries[0].traced)
    return output


def _tracker_for(layer: Layer, module: nn.Module) -> Tracker:
    for tracker in active_trackers()[::-1]:
        if tracker.script.key == layer.key:
            return tracker
    raise StreamError(
        f"This {type(module).__name__} is a layer of an AttnRes chain, and needs the outputs of the layers "
        f"before it. Call it through {layer.owner}, and replace that method only before apply. To checkpoint "
        "the layer, use torch.utils.checkpoint."
    )


def _steps_of_sequential(module: nn.Sequential) -> Iterator[nn.Module]:
    return iter([child for child in nn.Sequential.__iter__(module) if not isinstance(child, Rule)])


def _refuse_script(module: nn.Module) -> NoReturn:
    raise StreamError(
        "torch.jit.script reads the source, which has plain residuals. Use torch.export instead."
    )
