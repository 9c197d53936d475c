"""Give a graph from symbolic_trace the shapes that other tracers record."""

from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from attnres_fx.trace.inputs import Inputs
from attnres_fx.trace.record import first_accepted, stand_in
from attnres_fx.trace.sandbox import sandbox


def record_shapes(module: GraphModule, candidates: list[Inputs]) -> None:
    def run(inputs: Inputs) -> dict[Node, Tensor]:
        args, kwargs = inputs.copy()
        names = [node.target for node in module.graph.find_nodes(op="placeholder")][len(args) :]
        recorder = _Recorder(module, dict(zip(names, map(kwargs.get, names), strict=True)))
        with sandbox(module):
            recorder.run(*args)
        return recorder.values

    for node, value in first_accepted(module, candidates, run).items():
        node.meta["val"] = value


class _Recorder(Interpreter):
    def __init__(self, module: GraphModule, keywords: dict[Any, Any]) -> None:
        super().__init__(module)
        self.keywords = keywords
        self.values: dict[Node, Tensor] = {}

    def run_node(self, node: Node) -> Any:
        result = self.keywords.get(node.target) if node.op == "placeholder" else None
        result = super().run_node(node) if result is None else result
        if isinstance(result, Tensor):
            self.values[node] = stand_in(result)
        return result
