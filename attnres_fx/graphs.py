"""Plan and rewrite a GraphModule, whichever tracer made it."""

import contextlib
import copy

from torch.fx import GraphModule

from attnres_fx.applied import Applied, check_rewritable
from attnres_fx.errors import ChainError, OptionError, TraceError
from attnres_fx.options import Options
from attnres_fx.passes.dataflow import sequence_mutations
from attnres_fx.passes.find import find_chains, has_write
from attnres_fx.passes.graph import tensor_of
from attnres_fx.passes.plan import ChainPlan, first_refusal, plan_chains
from attnres_fx.passes.rewrite import rewrite_chains
from attnres_fx.trace.inputs import ExampleInputs, candidate_inputs
from attnres_fx.trace.shapes import record_shapes


def plan_graph(
    module: GraphModule, example_inputs: ExampleInputs, options: Options
) -> tuple[GraphModule, list[ChainPlan]]:
    """The plans are for a draft of the graph, so that a refusal leaves the module as it was."""
    if not isinstance(module, GraphModule):
        raise OptionError(
            f"rewrite got a {type(module).__name__}. Pass a torch.fx.GraphModule, such as an exported "
            "program's .module(); for any other model, call attnres_fx.apply."
        )
    check_rewritable(module)
    for path, child in module.named_modules():
        if path and isinstance(child, GraphModule) and has_write(child):
            raise ChainError(
                f"The subgraph {path} writes to a residual stream, and depth sources cannot enter it. Trace "
                "the model without activation checkpointing, or call attnres_fx.apply on the model itself."
            )
    draft = GraphModule(module, copy.deepcopy(module.graph))
    sequence_mutations(draft)
    if not any(tensor_of(node) is not None for node in draft.graph.nodes):
        # Where guessed inputs do not fit, the weights usually show the width.
        with contextlib.suppress(TraceError) if example_inputs is None else contextlib.nullcontext():
            record_shapes(draft, candidate_inputs(module, example_inputs))
    return draft, plan_chains(find_chains(draft), options)


def rewrite_graph(module: GraphModule, example_inputs: ExampleInputs, options: Options) -> None:
    draft, plans = plan_graph(module, example_inputs, options)
    if refusal := first_refusal(plans, "The graph"):
        raise refusal
    rewrite_chains(draft, plans, options)
    for name, child in draft.named_children():
        if not hasattr(module, name):
            module.add_module(name, child)
    module.graph = draft.graph
    vars(module)["_attnres"] = Applied(options, module.children())
