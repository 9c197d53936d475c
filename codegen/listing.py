"""The kernels that a scheduled graph launches, found without running them and without a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from attnres_fx.codegen.kernels import PLANS, run_plan
from attnres_fx.codegen.launch import Launch, Runner
from attnres_fx.internals.inductor import TorchDispatchMode, fake_inputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in PLANS:
            return op(*args, **(kwargs or {}))
        return run_plan(lambda device: Runner(device, self.launches.append), PLANS[op], *args)


def launches_of(module: GraphModule) -> list[Launch]:
    """The forward pass's launches, then the backward pass's, of a scheduled graph on a GPU."""
    with fake_inputs(module) as inputs, _Recorder() as recorder:
        outputs = [
            output for output in module(*inputs) if isinstance(output, Tensor) and output.requires_grad
        ]
        leaves = [leaf for leaf in inputs if isinstance(leaf, Tensor) and leaf.requires_grad]
        if outputs:
            torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    return recorder.launches
