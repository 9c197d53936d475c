"""The kinds of graph that the pattern matchers must read."""

import torch
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode


def dynamo_graph(module, inputs, **options):
    graphs = []

    def keep(gm, _):
        graphs.append(gm)
        return gm

    torch.compiler.reset()
    torch.compile(module, backend=keep, fullgraph=True, **options)(*inputs)
    return graphs[0]


def export_graph(module, inputs):
    return torch.export.export(module, tuple(inputs)).module()


def aten_graph(module, inputs):
    return torch.export.export(module, tuple(inputs)).run_decompositions().module()


class _Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.graph, self.nodes = Graph(), {}

    def bind(self, node: Node, tensor):
        node.meta["val"] = torch.empty_like(tensor, device="meta")
        self.nodes[tensor] = node

    def node(self, value):
        if isinstance(value, torch.Tensor) and value not in self.nodes:
            with self.graph.inserting_before():
                self.bind(self.graph.placeholder(f"input_{len(self.nodes)}"), value)
        return self.nodes[value] if isinstance(value, torch.Tensor) else value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            operands = torch.fx.node.map_aggregate((args, kwargs or {}), self.node)
            self.bind(self.graph.call_function(func, *operands), result)
        return result


def recorded_graph(module, inputs):
    """What a TorchFunctionMode sees. Cheap, and the inputs are its last placeholders."""
    recorder = _Recorder()
    for tensor in reversed(inputs):
        recorder.node(tensor)
    with recorder:
        result = module(*inputs)
    recorder.graph.output(torch.fx.node.map_aggregate(result, recorder.node))
    return GraphModule(torch.nn.Module(), recorder.graph)
