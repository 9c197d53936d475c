"""The compiler's own time against the size of the graph. On the meta device, which is scheduled as a GPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from attnres_fx.backend import Options, run_passes
from bench import arms
from bench.cases import Case
from bench.chain import Plain


def measure(case: Case) -> dict[str, float]:
    def example(case: Case) -> tuple[Plain, dict[str, float]]:
        model = Plain(case)
        return model, arms.rewrite(model, torch.ones(1, 2, case.width, dtype=arms.dtype_of(case)), case)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        facts["nodes"] = len(module.graph.nodes)
        start = time.perf_counter()
        run_passes(module, inputs, Options())
        facts["seconds"] = time.perf_counter() - start
        return module.forward

    # A short chain goes first and pays for the imports.
    for each in (replace(case, writes=4, block_size=2), case):
        model, facts = example(each)
        x = torch.empty(1, case.tokens, case.width, dtype=arms.dtype_of(case), device="meta")
        torch.compile(model.to("meta"), backend=backend, fullgraph=True, dynamic=False)(x)
    return facts
