"""Opens checkpoint regions, so that one schedule spans them."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from attnres_fx.internals.inductor import checkpoint_body, recompute_in


def graphs_in(module: GraphModule) -> Iterator[GraphModule]:
    """The graph and all its subgraphs."""
    return (graph for graph in module.modules() if isinstance(graph, GraphModule))


def open_checkpoints(module: GraphModule) -> None:
    """Replace each region by its nodes, tagged for recomputation as the region would tag them."""
    for region, call in enumerate(list(module.graph.nodes)):
        body = checkpoint_body(module, call)
        if body is not None and _can_open(call, body):
            _open(module, call, body, region)


def _can_open(call: Node, body: GraphModule) -> bool:
    # Tags would not reach into a nested subgraph, which `get_attr` fetches.
    is_flat = not any(node.op in ("get_attr", "call_module") for node in body.graph.nodes)
    return is_flat and all(user.target is operator.getitem for user in call.users)


def _open(module: GraphModule, call: Node, body: GraphModule, region: int) -> None:
    graph, fetch = module.graph, call.all_input_nodes[0]
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                recompute_in(copy, region)
    results: Any = map_arg(body.graph.output_node().args[0], copies.__getitem__)
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)
    if not fetch.users:
        graph.erase_node(fetch)
        module.delete_submodule(str(fetch.target))
