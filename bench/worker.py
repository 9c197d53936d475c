"""Check and time one arm of one case. Each runs in a process of its own: `python -m bench.worker JOB`."""

import gc
import importlib.util
import json
import math
import os
import socket
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config

from attnres_fx.profiling import measure
from bench import chain, models, scaling
from bench.arms import Arm
from bench.cases import PUBLISHED, Case
from bench.turns import Queue

# On the relative error, in the 2-norm, of the output and of each gradient.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "autocast": 0.1}
WARMUPS = 2
FEWEST_STEPS, ENOUGH_SECONDS = 5, 6.0  # a slow arm stops early once it has both

_PACKAGES = dict(zip(PUBLISHED, ("fla", "fla", "flash_attn_res", "liger_kernel", "attnres"), strict=True))


def run(case: Case, name: str, repeats: int, queue: Queue | None = None) -> dict[str, Any]:
    if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name]) is None:
        return {"status": "missing", "detail": f"{_PACKAGES[name]} is not installed"}
    device, queue = torch.device(case.device), queue or Queue()
    if case.model == "passes":
        with queue.turn(alone=True):
            return {"status": "ok", **scaling.measure(case)}
    if device.type == "cuda":
        # A graph cannot be captured on the default stream, and autograd ties a parameter to one stream.
        torch.cuda.set_stream(torch.cuda.Stream())
        if not case.cold:
            queue.tune_in_turns()
            # Or a step's activations would crowd the device for as long as its backward pass compiles.
            autograd_config.force_non_lazy_backward_lowering = True
    torch.manual_seed(0)
    arm = (chain if case.model == "chain" else models).build(case, name)

    def step() -> None:
        arm.step()
        arm.model.zero_grad()

    start = time.perf_counter()
    measure.seconds(step, device)
    row: dict[str, Any] = {"status": "ok", "first_call_seconds": time.perf_counter() - start, **arm.facts}
    _free_memory()
    with queue.turn():  # a whole model's reference takes much of the device's memory
        row |= _check(arm, TOLERANCES[case.dtype])
        torch.cuda.empty_cache()
    if row["status"] != "ok":
        return row
    _free_memory()
    with queue.turn(alone=True):
        row |= _measure(arm, step, device, repeats)
        if name == "copies":
            row["bandwidth"] = measure.copy_bandwidth(device)
        torch.cuda.empty_cache()
    if device.type == "cuda":
        row |= _kernels(step, device, queue)  # last, as launches stay slower once the profiler has been on
        if name == "fla-gluon" and not any("gluon" in kernel for kernel in row["kernels"]):
            return {"status": "failed", "detail": "fla fell back to its Triton kernels"}
    return row


def _free_memory() -> None:
    """For the other arms. Frozen, the compilers' objects do not slow the collections that a turn makes."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()


def _measure(arm: Arm, step: measure.Work, device: torch.device, repeats: int) -> dict[str, Any]:
    peak = sum(weight.nbytes for weight in arm.model.parameters()) + measure.peak_bytes(step, device)
    times = _times(_as_graph(step) if arm.replay and device.type == "cuda" else step, device, repeats)
    return dict(peak_bytes=peak, seconds=statistics.median(times), fastest=min(times), slowest=max(times))


def _kernels(step: measure.Work, device: torch.device, queue: Queue) -> dict[str, Any]:
    """The count of a step's launches, and for each kernel its count and its seconds."""

    def step_in_turn() -> None:
        with queue.turn():
            measure.seconds(step, device)

    kernels: dict[str, list[float]] = defaultdict(list)
    for event in measure.events_of(step_in_turn, device):
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kernels[event["name"]].append(event["dur"] / 1e6)
    totals = {name: [len(times), sum(times)] for name, times in kernels.items()}
    return {"launches": sum(map(len, kernels.values())), "kernels": totals}


def _times(work: measure.Work, device: torch.device, repeats: int) -> list[float]:
    for _ in range(WARMUPS):
        measure.seconds(work, device)
    times: list[float] = []
    while len(times) < repeats and (len(times) < FEWEST_STEPS or sum(times) < ENOUGH_SECONDS):
        times.append(measure.seconds(work, device))
    return times


def _check(arm: Arm, tolerance: float) -> dict[str, Any]:
    runs = []
    for _ in range(2):
        runs.append(arm.results())
        arm.model.zero_grad()
    gc.collect()
    errors = {name: _error(runs[0][name], value) for name, value in arm.expected().items()}
    repeatable = all(torch.equal(value, runs[1][name]) for name, value in runs[0].items())
    if wrong := [f"{name} is off by {error:.2g}" for name, error in errors.items() if not error <= tolerance]:
        return {"status": "wrong", "detail": ", ".join(wrong)}
    return {"error": max(errors.values()), "repeatable": repeatable}


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    return ((found.double() - expected).norm() / expected.double().norm()).item()


def _as_graph(step: measure.Work) -> measure.Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def main(path: Path) -> None:
    """Reads the job from the file, and writes the result beside it. Standard input is the runner."""
    job = json.loads(path.read_text())
    case = Case(**job["case"] | {"arms": tuple(job["case"]["arms"])})
    row = run(case, job["arm"], job["repeats"], Queue(socket.socket(fileno=os.dup(0))))
    path.with_name("result.json").write_text(json.dumps(row))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
