"""Turn a chain of a recorded graph into a script, and into roles for the modules that play it."""

import inspect
from dataclasses import dataclass, replace
from itertools import groupby

from torch import nn
from torch.fx import GraphModule, Node

from attnres_fx.errors import ChainError
from attnres_fx.live.script import Anchor, Entry, Layer, Script, Step, Visit
from attnres_fx.passes import stream_ops
from attnres_fx.passes.dataflow import operand, values_of
from attnres_fx.passes.find import Chain
from attnres_fx.passes.graph import location_of, module_of, op_name, tensor_of
from attnres_fx.trace.record import Call, Trace, own_methods

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_UNNAMED = "?"


@dataclass(frozen=True)
class Casting:
    """The modules that take part in one chain."""

    owner: Call
    layers: list[Call]
    hosts: list[Call]  # for each write, the call whose module will hold its parameters
    script: Script
    visits: list[Visit]
    involved: set[Call]  # every call in which the tracker has something to see
    holder: nn.Module
    other_methods: list[str]  # of the holder, which may run the chain too

    def same_as(self, other: "Casting") -> bool:
        """Whether the two are one piece of code run on two inputs."""
        return (self.owner.module, self.script, self.visits) == (
            other.owner.module,
            other.script,
            other.visits,
        )


def cast(model: nn.Module, trace: Trace, chain: Chain, siblings: list[Chain]) -> Casting:
    """`siblings` are all the chains of the trace."""
    owner = _owner(chain)
    if isinstance(owner.module, GraphModule):
        raise ChainError(f"module {owner.path} is an FX graph. Pass that graph to attnres_fx.rewrite.")
    layers = _layers(trace, chain, owner, siblings)
    steps, forms = _steps(chain, owner)
    host = {node: next((call for call in node.meta["calls"] if call in layers), owner) for node in steps}
    hosts = [host[write[-1].add] for write in chain.writes]
    visits: list[Visit] = []
    own_steps: list[Step] = []
    for call, nodes in groupby(steps, host.__getitem__):
        played = tuple(steps[node] for node in nodes)
        if call is owner:
            own_steps += played
        else:
            visits.append(Visit(len(visits), played, _stream_argument(call, forms), len(own_steps)))
    starts_in_layer = host[chain.links[0].add] is not owner and visits[0].stream
    script = Script(
        key="",
        owner=f"{type(owner.module).__name__}.{owner.method}",
        steps=tuple(own_steps),
        layers=tuple(call.path.removeprefix(owner.path).lstrip(".") for call in layers),
        anchor=None if starts_in_layer else _anchor(chain, owner),
        follows=_follows(chain),
        repeats=False,
    )
    holder, names = _holder(model, chain, owner, list(layers))
    others = _other_methods(holder, names, owner) if holder is owner.module or not own_steps else []
    return Casting(owner, list(layers), hosts, script, visits, _involved(chain, owner, steps), holder, others)


def roles(
    casting: Casting, rules: list[str], key: str, repeats: bool
) -> dict[nn.Module, list[Entry | Layer]]:
    """What each module has to do, given the attribute name of each write's rule."""
    names = iter(rules)

    def named(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        return tuple(replace(step, rule=next(names)) if step.rule else step for step in steps)

    own_steps: tuple[Step, ...] = ()
    visits: dict[nn.Module, list[Visit]] = {}
    for call, visit in zip(casting.layers, casting.visits, strict=True):
        own_steps += named(casting.script.steps[len(own_steps) : visit.owner_steps_before])
        visits.setdefault(call.module, []).append(replace(visit, steps=named(visit.steps)))
    own_steps += named(casting.script.steps[len(own_steps) :])
    script = replace(casting.script, key=key, steps=own_steps, repeats=repeats)
    found: dict[nn.Module, list[Entry | Layer]] = {
        casting.owner.module: [Entry(script, casting.owner.method, True)]
    }
    for method in casting.other_methods:
        found.setdefault(casting.holder, []).append(Entry(script, method, False))
    for module, played in visits.items():
        found.setdefault(module, []).append(Layer(key, script.owner, tuple(played)))
    return found


def _owner(chain: Chain) -> Call:
    stacks = (link.add.meta["calls"] for link in chain.links)
    shared = [calls[0] for calls in zip(*stacks, strict=False) if len(set(calls)) == 1]
    if not shared:
        raise ChainError(f"it is written outside the model's methods, in {location_of(chain.links[0].add)}.")
    return shared[-1]


def _layer_of(add: Node, owner: Call) -> Call | None:
    calls = add.meta["calls"]
    below = calls[calls.index(owner) + 1 :] if owner in calls else ()
    for call in below:
        runs_children = type(call.module).forward is nn.Sequential.forward
        if call.method == "forward" and call.module is not owner.module and not runs_children:
            return call
    return None


def _layers(trace: Trace, chain: Chain, owner: Call, siblings: list[Chain]) -> dict[Call, None]:
    """The calls below the owner that write, in order. A module that has other uses too is no layer."""
    calls = [call for link in chain.links if (call := _layer_of(link.add, owner))]
    modules = {call.module for call in calls}
    writing = {call for other in siblings for link in other.links for call in link.add.meta["calls"]}
    helpers = {
        call.module for call in trace.calls if call.method == "forward" and call not in writing
    } & modules
    return dict.fromkeys(call for call in calls if call.module not in helpers)


def _follows(chain: Chain) -> tuple[str, ...]:
    return tuple(sorted({op_name(node) for link in chain.links[1:] for node in link.on_stream}))


def _start(chain: Chain, owner: Call) -> Node:
    """The earliest form of the embedding that the owner's call sees."""
    node = chain.links[0].skip
    while node in chain.flow.carrier and owner in node.meta["calls"]:
        node = chain.flow.carrier[node]
    return node


def _steps(chain: Chain, owner: Call) -> tuple[dict[Node, Step], set[Node]]:
    """Follow the stream as the tracker will. Returns the adds it meets, and every form the stream takes."""
    flow, follows = chain.flow, _follows(chain)
    planned = {link.add: Step(link.position, True) for link in chain.links}
    planned |= {write[-1].add: Step(write[-1].position, True, _UNNAMED) for write in chain.writes}
    current = {_start(chain, owner)}
    steps, forms = {}, set(current)
    for node in flow.order:
        if node in planned:
            steps[node], current = planned[node], {node}
        elif not current.isdisjoint(node.all_input_nodes) and owner in node.meta["calls"]:
            positions = stream_ops.skip_positions(op_name(node), *values_of(node))
            if hits := [position for position in positions if operand(node, position) in current]:
                steps[node] = Step(hits[0], False)
            edited = stream_ops.mutates(op_name(node)) and node.all_input_nodes[0] in current
            if (
                edited
                or flow.carrier.get(node) in current
                or (op_name(node) in follows and _same_shape(node, current))
            ):
                current.add(node)
        if node in current:
            forms.add(node)
    return steps, forms


def _involved(chain: Chain, owner: Call, steps: dict[Node, Step]) -> set[Call]:
    nodes = [*steps, *(node for link in chain.links for node in link.on_stream)]
    for node, step in steps.items():
        form = operand(node, step.position)
        while form in chain.flow.carrier and owner in form.meta["calls"]:
            nodes.append(form)
            form = chain.flow.carrier[form]
    return {call for node in nodes for call in node.meta.get("calls", ())}


def _same_shape(node: Node, current: set[Node]) -> bool:
    result = tensor_of(node)
    operands = map(tensor_of, current.intersection(node.all_input_nodes))
    return result is not None and any(value is not None and value.shape == result.shape for value in operands)


def _stream_argument(call: Call, forms: set[Node]) -> tuple[int | str, ...]:
    keys = [key for key, node in call.arguments.items() if node in forms]
    if not keys:
        return ()
    # A layer may also be handed the embedding, as the first is twice over: the first argument decides.
    parameters = inspect.signature(type(call.module).forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][
        1:
    ]
    return next(((index, name) for index, name in enumerate(names) if keys[0] in (index, name)), (keys[0],))


def _anchor(chain: Chain, owner: Call) -> Anchor:
    flow, start = chain.flow, _start(chain, owner)
    inside = [node for node in flow.order if owner in node.meta.get("calls", ())]
    reader = next(node for node in inside if any(arg is start for arg in node.args))
    anchor = Anchor(op_name(reader), [arg is start for arg in reader.args].index(True), chain.width or 0, 0)
    earlier = inside[: inside.index(reader)]
    return replace(anchor, nth=sum(anchor.fits(op_name(node), values_of(node)[0]) for node in earlier))


def _holder(model: nn.Module, chain: Chain, owner: Call, layers: list[Call]) -> tuple[nn.Module, set[str]]:
    """The module that keeps the chain's layers or sublayers as attributes, and the names of those."""
    branches = [node for link in chain.links for node in chain.flow.readers(link.source)]
    paths = [call.path for call in layers] or [
        module_of(node) for node in branches if owner in node.meta["calls"]
    ]
    holder = owner.path.split(".") if owner.path else []
    while holder and layers and isinstance(model.get_submodule(".".join(holder)), _CONTAINERS):
        holder.pop()
    names = {name for path in paths for name in path.split(".")[len(holder) :][:1]}
    return model.get_submodule(".".join(holder)), names


def _other_methods(holder: nn.Module, names: set[str], owner: Call) -> list[str]:
    """Methods that may loop over the same layers, such as one that returns intermediate features."""

    def mentions(method: str) -> bool:
        code = getattr(inspect.unwrap(getattr(type(holder), method)), "__code__", None)
        return code is not None and not names.isdisjoint(code.co_names)

    methods = filter(mentions, own_methods(holder))
    return [method for method in methods if (holder, method) != (owner.module, owner.method)]
