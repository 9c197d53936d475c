"""Stop the backend from quietly compiling a model that nobody rewrote."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from attnres_fx.applied import belongs_to_rewritten_model
from attnres_fx.errors import NotAppliedError
from attnres_fx.passes.find import find_chains
from attnres_fx.passes.fuse import reads_in
from attnres_fx.passes.graph import location_of
from attnres_fx.passes.obstacles import Kind
from attnres_fx.passes.regions import graphs_in


def refusal(module: GraphModule, inputs: Sequence[Any]) -> NotAppliedError | None:
    """A graph without reads is fine if it has no chain, or is a fragment of a rewritten model."""
    graphs = list(graphs_in(module))
    if any(reads_in(graph.graph) for graph in graphs):
        return None
    chains = [chain for graph in graphs for chain in find_chains(graph)]
    kinds = [chain.obstacle and chain.obstacle.kind for chain in chains]
    plain = [chain for chain, kind in zip(chains, kinds, strict=True) if kind in (None, Kind.POST_NORM)]
    if not plain or Kind.NATIVE in kinds or belongs_to_rewritten_model([*inputs, *module.parameters()]):
        return None
    return NotAppliedError(
        f"The model has ordinary residuals, in {location_of(plain[0].links[0].add)}, and a backend cannot "
        "add parameters. Before torch.compile, add the line: attnres_fx.apply(model)"
    )
