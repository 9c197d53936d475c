"""Write the graph after each pass, and the Triton kernels of the last. Needs no GPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.fx import GraphModule

from attnres_fx.backend import Options, run_passes
from attnres_fx.codegen.launch import Launch
from attnres_fx.codegen.listing import launches_of
from attnres_fx.trace.inputs import Inputs


def dump(model: nn.Module, inputs: Inputs, folder: Path) -> None:
    """Each graph that Dynamo captures of the rewritten model gets a folder of its own."""
    graphs: list[tuple[GraphModule, dict[str, str]]] = []

    def backend(module: GraphModule, values: Sequence[Any]) -> Callable[..., Any]:
        stages: dict[str, str] = {}

        def observer(stage: str, graph: GraphModule) -> None:
            stages[stage] = graph.print_readable(print_output=False)

        run_passes(module, values, Options(observer=observer))
        graphs.append((module, stages))
        return module.forward

    # The backward kernels are listed from the forward graph.
    with torch.set_grad_enabled(model.training):
        torch.compile(model, backend=backend, dynamic=False)(*inputs.args, **inputs.kwargs)
        for number, (module, stages) in enumerate(graphs):
            files = {f"{order}_{stage}.py": text for order, (stage, text) in enumerate(stages.items())}
            if "scheduled" in stages:
                files |= _kernel_files(launches_of(module))
            target = folder / f"graph_{number}"
            target.mkdir(exist_ok=True)
            for name, text in files.items():
                (target / name).write_text(text, encoding="utf-8")


def _kernel_files(launches: list[Launch]) -> dict[str, str]:
    """Each distinct kernel, and the table of launches."""
    names: dict[str, str] = {}
    rows = []
    for launch in launches:
        name = names.setdefault(launch.source, f"{launch.name}_{len(names)}.py")
        rows.append((name, launch.programs, launch.warps, launch.bytes_moved))
    table = tabulate(rows, ("kernel", "programs", "warps", "bytes moved"))
    return {name: source for source, name in names.items()} | {"launches.txt": table + "\n"}
