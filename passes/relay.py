"""Relays each source from step to step, so that its gradient is summed inside the kernels."""

from torch.fx import Graph, Node, map_arg

from attnres_fx.codegen.steps import TAKE_SOURCES
from attnres_fx.passes.fuse import item
from attnres_fx.passes.graph import op_name
from attnres_fx.passes.motion import Motion, switches_gradients


def relay_sources(graph: Graph) -> None:
    """Give each step, and each add, the alias of a source that the last step to take it returned."""
    motion = Motion(graph)
    last: dict[Node, tuple[Node, int]] = {}

    def alias(source: Node) -> Node:
        return item(*last[source], like=source) if source in last else source

    for node in list(graph.nodes):
        if switches_gradients(node):
            last.clear()
        elif node.target in TAKE_SOURCES:
            sources: list[Node] = list(node.args[0])
            node.args = map_arg(node.args, alias)
            if node.meta["stream"].requires_grad:
                for index, source in enumerate(sources, -len(sources)):
                    if motion.is_settled(source, node):
                        last[source] = node, index
        elif op_name(node) == "add":
            node.args = map_arg(node.args, alias)
