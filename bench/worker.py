"""Check and time one arm of one case. Each runs in a process of its own: `python -m bench.worker JOB`."""

import gc
import importlib.util
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from attnres_fx.profiling import measure
from bench import chain, models, scaling
from bench.arms import Arm
from bench.cases import PUBLISHED, Case

# On the relative error, in the 2-norm, of the output and of each gradient.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "autocast": 0.1}
WARMUPS = 2
FEWEST_STEPS, ENOUGH_SECONDS = 5, 6.0  # a slow arm stops early once it has both

_PACKAGES = dict(zip(PUBLISHED, ("fla", "fla", "flash_attn_res", "liger_kernel", "attnres"), strict=True))


def run(case: Case, name: str, repeats: int) -> dict[str, Any]:
    """With no `repeats`, only fills the compilers' caches."""
    if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name]) is None:
        return {"status": "missing", "detail": f"{_PACKAGES[name]} is not installed"}
    if case.model == "passes":
        return {"status": "ok", **scaling.measure(case)}
    device = torch.device(case.device)
    if device.type == "cuda":
        # A graph cannot be captured on the default stream, and autograd ties a parameter to one stream.
        torch.cuda.set_stream(torch.cuda.Stream())
        # A launch setting that was tuned while other arms compiled must not be kept.
        inductor_config.autotune_local_cache = False
    torch.manual_seed(0)
    arm = (chain if case.model == "chain" else models).build(case, name)

    def step() -> None:
        arm.step()
        arm.model.zero_grad()

    start = time.perf_counter()
    measure.seconds(step, device)
    row: dict[str, Any] = {"status": "ok", "first_call_seconds": time.perf_counter() - start, **arm.facts}
    if not repeats:
        return row
    row |= _check(arm, TOLERANCES[case.dtype])
    if row["status"] != "ok":
        return row
    weights = sum(weight.nbytes for weight in arm.model.parameters())
    row["peak_bytes"] = weights + measure.peak_bytes(step, device)
    if name == "copies":
        row["bandwidth"] = measure.copy_bandwidth(device)
    timed = _as_graph(step) if arm.replay and device.type == "cuda" else step
    times = _times(timed, device, repeats)
    row |= {"seconds": statistics.median(times), "fastest": min(times), "slowest": max(times)}
    if device.type == "cuda":
        # Last, as launches stay slower once the profiler has been on.
        kinds = ("kernel", "gpu_memcpy", "gpu_memset")
        launches = [event["name"] for event in measure.events_of(step, device) if event.get("cat") in kinds]
        row["launches"] = len(launches)
        if name == "fla-gluon" and launches and not any("gluon" in launch for launch in launches):
            return {"status": "failed", "detail": "fla fell back to its Triton kernels"}
    return row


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
    """Reads the job from the file, and writes the result beside it."""
    job = json.loads(path.read_text())
    case = Case(**job["case"] | {"arms": tuple(job["case"]["arms"])})
    path.with_name("result.json").write_text(json.dumps(run(case, job["arm"], job["repeats"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
