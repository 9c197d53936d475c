"""Run one step function on the plain model and on its AttnRes twin, uncompiled and compiled."""

import functools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from attnres_fx.api import apply
from attnres_fx.applied import named_rules, options_of
from attnres_fx.diagnostics import Depth, diagnose, plain_twin
from attnres_fx.diagnostics.twin import twin_of, unrewritten
from attnres_fx.errors import OptionError
from attnres_fx.internals.observe import uncompiled_copy
from attnres_fx.profiling import kernels, measure
from attnres_fx.profiling.results import Profile, Timing
from attnres_fx.rules import AttnRes
from attnres_fx.trace.inputs import ExampleInputs

Step = Callable[[nn.Module], object]

# The first call compiles, and a size that changes in the second compiles once more.
WARMUP_STEPS = 3
TRACED_STEPS = 2
_BASELINES = {
    "plain": "plain",
    "attnres": "plain",
    "plain-compiled": "plain-compiled",
    "fused": "plain-compiled",
}


def most_calls(steps: int) -> int:
    """How often a step function is called with one model: also for the trace, memory and depth."""
    return WARMUP_STEPS + steps + (1 + TRACED_STEPS) + 2 + 1


def profile(
    model: nn.Module,
    step: Step,
    out: str | os.PathLike[str],
    example_inputs: ExampleInputs = None,
    *,
    steps: int = 10,
    **options: Any,
) -> Profile:
    """Time `step(model)` with plain residuals and with AttnRes, and write traces and a report to `out`.

    The step is given copies, so `model` stays as it is. `options` are those of `apply`; a model that is
    rewritten already keeps its own, and its learned queries.
    """
    if not isinstance(model, nn.Module) or not callable(step):
        raise OptionError("profile takes a torch.nn.Module, then a function that runs one step on a model.")
    if type(steps) is not int or steps < 1:
        raise OptionError(f"steps={steps!r} is not a count. Pass an integer of at least 1.")
    folder = prepare(out)
    model = uncompiled_copy(model)
    return compare(model, step, folder, example_inputs, steps, type(model).__name__, options)


def prepare(out: str | os.PathLike[str]) -> Path:
    """Fail now on what would fail after minutes of compiling."""
    import matplotlib  # noqa: F401
    import tensorboard  # noqa: F401

    return writable(out)


def writable(out: str | os.PathLike[str]) -> Path:
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OptionError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from error
    return Path(out)


def rewritten(model: nn.Module, example_inputs: ExampleInputs, options: dict[str, Any]) -> nn.Module:
    """A model that is rewritten already takes no options: `apply` says so."""
    return model if options_of(model) and not options else apply(model, example_inputs, **options)


def compare(
    model: nn.Module,
    step: Step,
    folder: Path,
    example_inputs: ExampleInputs,
    steps: int,
    title: str,
    options: dict[str, Any],
) -> Profile:
    """Rewrites `model` itself."""
    from torch.utils.tensorboard import SummaryWriter

    from attnres_fx.profiling.page import render

    device = next(rewritten(model, example_inputs, options).parameters()).device
    if not all(isinstance(rule, AttnRes) for _, rule in named_rules(model)):
        raise OptionError("profile compares AttnRes with plain residuals. For another rule, use diagnose.")
    if device.type not in ("cpu", "cuda"):
        raise OptionError(f"The model is on {device}. Move it to the CPU or to a CUDA device.")
    models = {
        "plain": unrewritten(model),
        "attnres": model,
        "plain-compiled": _compiled(unrewritten(model)),
        "fused": _compiled(twin_of(model), backend="attnres"),
    }
    runs: dict[str, measure.Work] = {
        name: functools.partial(_run, step, variant) for name, variant in models.items()
    }
    depth, plain_depth = (_depth(step, each) for each in (model, plain_twin(model, example_inputs)))
    timings = _timings(models, runs, device, steps)
    result = Profile(
        title,
        f"{measure.hardware(device)}; torch {torch.__version__}",
        measure.copy_bandwidth(device),
        timings,
        _traces(runs, device, folder),
        depth.chains,
        plain_depth.chains,
    )
    with SummaryWriter(folder / "depth") as writer:
        depth.log(writer, 0, plain=plain_depth)
    # JSON has no NaN.
    data = json.loads(json.dumps(result.to_dict()), parse_constant=lambda _: None)
    (folder / "profile.json").write_text(json.dumps(data, indent=1))
    sites = [rule.site for _, rule in named_rules(model)]
    (folder / "report.html").write_text(render(result, sites), encoding="utf-8")
    return result


def _compiled(model: nn.Module, **settings: Any) -> nn.Module:
    """Compiling `forward` also reaches a step that calls `generate`."""
    vars(model)["forward"] = torch.compile(model.forward, **settings)
    return model


def _run(step: Step, model: nn.Module) -> None:
    step(model)
    model.zero_grad()


def _depth(step: Step, model: nn.Module) -> Depth:
    # The same seed gives both models the same dropout.
    with torch.random.fork_rng(), diagnose(model) as depth:
        _run(step, model)
    if not depth.chains:
        raise OptionError("The step did not run the model that it was given. Call its argument.")
    return depth


def _timings(
    models: dict[str, nn.Module], runs: dict[str, measure.Work], device: torch.device, steps: int
) -> list[Timing]:
    warmups, times = {}, {name: list[float]() for name in runs}
    for name, run in runs.items():
        calls = tqdm(range(WARMUP_STEPS), f"warming up {name}")
        warmups[name] = sum(measure.seconds(run, device) for _ in calls)
    # In turns, so that a change in the machine's speed falls on all alike.
    for _ in tqdm(range(steps), "timing"):
        for name, run in runs.items():
            times[name].append(measure.seconds(run, device))
    return [
        Timing(
            name,
            _BASELINES[name],
            statistics.median(times[name]),
            min(times[name]),
            max(times[name]),
            warmups[name],
            sum(weight.nbytes for weight in models[name].parameters()) + measure.peak_bytes(run, device),
        )
        for name, run in tqdm(runs.items(), "measuring memory")
    ]


def _traces(runs: dict[str, measure.Work], device: torch.device, folder: Path) -> list[kernels.Kernel]:
    """Each model is a run of its own in TensorBoard. Returns the fused model's kernels."""
    events = {}
    with kernels.metered() as traffic:
        for name, run in tqdm(runs.items(), "tracing"):
            path = writable(folder / name) / f"{name}.pt.trace.json"
            events[name] = measure.record(run, device, path, TRACED_STEPS)
    return kernels.account(traffic, events["fused"], device.type == "cuda", TRACED_STEPS)
