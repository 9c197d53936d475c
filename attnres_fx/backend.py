"""`torch.compile(model, backend="attnres")`: the passes in order, then Inductor."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn, Self

from torch.fx import GraphModule

from attnres_fx import codegen, ops
from attnres_fx.codegen.lowering import register_lowerings
from attnres_fx.codegen.steps import STEPS
from attnres_fx.errors import AttnResError, OptionError
from attnres_fx.guard import refusal
from attnres_fx.internals import inductor, lowering
from attnres_fx.passes.cost import SCHEDULES
from attnres_fx.passes.fuse import fuse, reads_in
from attnres_fx.passes.recognise import recognise_reads
from attnres_fx.passes.regions import graphs_in, open_checkpoints
from attnres_fx.passes.relay import relay_sources
from attnres_fx.passes.schedule import schedule

Observer = Callable[[str, GraphModule], object]


@dataclass(frozen=True)
class Options:
    """Set by `options={"attnres.schedule": ...}`. None leaves the choice to the backend."""

    schedule: str = "auto"
    recompute: bool | None = None
    observer: Observer | None = None  # called with each stage's name and the graph after it

    @classmethod
    def split(cls, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Our options, and Inductor's."""
        known = {f"attnres.{field.name}": field.name for field in fields(cls)}
        if unknown := [key for key in options if key.startswith("attnres") and key not in known]:
            raise OptionError(f"The backend got the unknown options {unknown}. Choose from {list(known)}.")
        ours = cls(**{known[key]: value for key, value in options.items() if key in known})
        if ours.schedule not in SCHEDULES:
            raise OptionError(f"attnres.schedule is {ours.schedule!r}. Choose from {list(SCHEDULES)}.")
        if not isinstance(ours.recompute, bool | None):
            raise OptionError(f"attnres.recompute is {ours.recompute!r}. Pass True, False or None.")
        return ours, {key: value for key, value in options.items() if key not in known}


def run_passes(module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
    """Turn the reads of `module` and of its subgraphs into scheduled steps, in place."""

    def stage(name: str, action: Callable[[GraphModule], object] = bool) -> None:
        for graph in list(graphs_in(module)):
            action(graph)
            graph.graph.lint()
            graph.recompile()
        if options.observer:
            options.observer(name, module)

    stage("captured")
    stage("recognised", recognise_reads)
    if (error := refusal(module, inputs)) is not None:
        raise error
    if not any(reads_in(graph.graph) for graph in graphs_in(module)):
        return
    stage("opened", open_checkpoints)
    stage("fused", lambda graph: fuse(graph.graph))
    stage("scheduled", lambda graph: schedule(graph.graph, options.schedule, options.recompute))
    stage("relayed", lambda graph: relay_sources(graph.graph))


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    try:
        ours, theirs = Options.split(options or {})
        run_passes(module, inputs, ours)
    except AttnResError as error:  # raised here, Dynamo would wrap it in an error of its own
        return functools.partial(_refuse, error)
    register_lowerings()
    return inductor.compile_with_inductor(module, inputs, mode, theirs, STEPS, _version(module))


backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def _refuse(error: AttnResError, *_: Any) -> NoReturn:
    raise error


@functools.cache
def _source_hash() -> bytes:
    folder = Path(codegen.__file__).parent
    files = [*sorted(folder.glob("*.py")), *sorted(folder.glob("*.jinja")), ops.__file__, lowering.__file__]
    return hashlib.sha256(b"".join(Path(str(file)).read_bytes() for file in files)).digest()


def _version(module: GraphModule) -> str:
    """What Inductor's cache keys do not see: the code behind the steps, and the marks for recomputation."""
    regions = [inductor.region_of(node) for graph in graphs_in(module) for node in graph.graph.nodes]
    return hashlib.sha256(_source_hash() + repr(regions).encode()).hexdigest()
