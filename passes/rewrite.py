"""Rewrite the chains of an FX graph into depth sources and reads."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from attnres_fx.options import Options
from attnres_fx.passes import stream_ops
from attnres_fx.passes.dataflow import Dataflow
from attnres_fx.passes.find import Write
from attnres_fx.passes.graph import op_name, tensor_of
from attnres_fx.passes.links import Link
from attnres_fx.passes.plan import ChainPlan, build_rule


def rewrite_chains(module: GraphModule, plans: list[ChainPlan], options: Options) -> None:
    """Each write becomes a call of its rule, a new child of `module`, as in a rewritten live model."""
    count, replaced = 0, []
    for plan in (plan for plan in plans if plan.selected):
        state: Any = ()
        for site, write in zip(plan.sites, plan.chain.writes, strict=True):
            name, count = f"attnres_{count}", count + 1
            module.add_module(name, build_rule(options, site, _like(module, write[-1].add)))
            state = _replace(write, name, state)
            replaced.append((plan.chain.flow, write))
    for flow, write in replaced:
        _erase(flow, write)
    module.graph.lint()
    module.recompile()


def _like(module: GraphModule, add: Node) -> torch.Tensor:
    """New parameters follow the module's own, or the stream where a graph takes its weights as inputs."""
    weights = (weight for weight in module.parameters() if weight.is_floating_point())
    like = next(weights, tensor_of(add))
    return torch.empty(0) if like is None else like


def _replace(write: Write, rule: str, state: Any) -> Node:
    last = write[-1].add
    graph = last.graph
    with graph.inserting_before(last):
        first, *others = map(_update, write)
        step = graph.call_module(rule, (sum(others, first).node, write[0].skip, state))
        read, state = (graph.call_function(operator.getitem, (step, index)) for index in range(2))
    read.meta = dict(last.meta)
    last.replace_all_uses_with(read)
    return state


def _update(link: Link) -> Proxy:
    proxy: Any = GraphAppendingTracer(link.add.graph).proxy
    args, kwargs = map_arg((link.add.args, link.add.kwargs), proxy)
    return stream_ops.update_of(op_name(link.add), args, kwargs, link.position)


def _erase(flow: Dataflow, write: Write) -> None:
    """Dead-code elimination would also drop in-place ops, whose results look unused."""
    for link in reversed(write):
        for form in reversed(flow.forms(link.add)):
            if not form.users and (form is link.add or link is not write[-1]):
                form.graph.erase_node(form)
