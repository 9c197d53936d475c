"""Plan a live model's rewrite, and carry it out whole or not at all."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from attnres_fx.applied import Applied, check_rewritable, is_sharded
from attnres_fx.errors import ChainError, OptionError
from attnres_fx.live.branches import find_branches
from attnres_fx.live.casting import Casting, cast, roles
from attnres_fx.live.plant import plant
from attnres_fx.live.script import Entry, Layer
from attnres_fx.options import Options
from attnres_fx.passes.find import Chain, find_chains
from attnres_fx.passes.graph import tensor_of
from attnres_fx.passes.plan import ChainPlan, build_rule, plan_chains
from attnres_fx.trace.inputs import ExampleInputs, Inputs, candidate_inputs
from attnres_fx.trace.record import trace
from attnres_fx.trace.sandbox import sandbox
from attnres_fx.trace.weightless import is_weightless


@dataclass(frozen=True)
class Analysis:
    inputs: Inputs
    plans: list[ChainPlan]
    castings: list[Casting]  # one for each plan
    repeated: set[int]  # the chains that one call of their owner runs more than once
    branches: set[nn.Module]


def analyse(model: nn.Module, example_inputs: ExampleInputs, options: Options) -> Analysis:
    check_rewritable(model)
    if any(map(is_sharded, model.parameters())):
        raise OptionError(
            "The model is sharded, and new parameters would not be. Rewrite it before sharding it."
        )
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise OptionError(
            "DistributedDataParallel would not average the new parameters. Rewrite before wrapping."
        )
    recorded = trace(model, candidate_inputs(model, example_inputs))
    found = find_chains(recorded.graph)
    chains: list[Chain] = []
    castings: list[Casting] = []
    repeated = set()
    everything = [cast(model, recorded, chain, found) for chain in found]
    for chain, casting in zip(found, everything, strict=True):
        twin = next((number for number, other in enumerate(castings) if casting.same_as(other)), None)
        if twin is None:
            chains.append(chain)
            castings.append(casting)
        elif castings[twin].owner is casting.owner:
            repeated.add(twin)
    branches = find_branches(recorded, everything)
    return Analysis(recorded.inputs, plan_chains(chains, options), castings, repeated, branches)


def install(model: nn.Module, analysis: Analysis, options: Options) -> None:
    with undone_on_error(model):
        cast_roles: dict[nn.Module, list[Entry | Layer]] = {}
        counts: Counter[nn.Module] = Counter()
        weightless = is_weightless(model)
        for plan, casting in zip(analysis.plans, analysis.castings, strict=True):
            if not plan.selected:
                continue
            names = []
            for site, write, host in zip(plan.sites, plan.chain.writes, casting.hosts, strict=True):
                names.append(f"attnres_{counts[host.module]}")
                counts[host.module] += 1
                like = _like(host.module, write[-1].add, weightless)
                host.module.add_module(names[-1], build_rule(options, site, like).train(host.module.training))
            key = f"{plan.number}:{plan.path}"
            for module, played in roles(casting, names, key, plan.number in analysis.repeated).items():
                cast_roles.setdefault(module, []).extend(played)
        for module, played in cast_roles.items():
            plant(module, played)
        for module in analysis.branches.difference(cast_roles):
            plant(module, [])
        _rehearse(model, analysis.inputs)
        # A transformers model is looked up by its config. Others may pickle in ways that forbid a cycle.
        itself = [model] if hasattr(model, "config_class") else []
        vars(model)["_attnres"] = Applied(options, [*itself, *model.children()])


def _like(host: nn.Module, add: torch.fx.Node, weightless: bool) -> Tensor:
    """New parameters take the dtype of the host's own, and sit where the stream is when it gets there."""
    stream = tensor_of(add)
    assert stream is not None
    dtypes = (
        weight.dtype for weight in host.parameters() if weight.is_floating_point() and weight.itemsize > 1
    )
    return torch.empty(
        0, dtype=next(dtypes, stream.dtype), device="meta" if weightless else add.meta["device"]
    )


def _rehearse(model: nn.Module, inputs: Inputs) -> None:
    """A model that does not follow its script is refused now, and not at its first real call."""
    args, kwargs = inputs.copy()
    try:
        with sandbox(model):
            model(*args, **kwargs)
    except Exception as error:
        raise ChainError(
            f"{type(model).__name__} did not run as planned once rewritten, and is left as it was. "
            f"Its layers must run through their class's forward, the same way each time. It raised: {error}"
        ) from error


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    classes = {module: type(module) for module in model.modules()}
    containers = [vars(module) for module in classes]
    filled = ("_modules", "_forward_pre_hooks", "_load_state_dict_pre_hooks")
    containers += [held[name] for held in containers for name in filled]
    contents = list(map(dict, containers))
    try:
        yield
    except BaseException:
        for module, cls in classes.items():
            module.__class__ = cls
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            container.update(content)
        raise
