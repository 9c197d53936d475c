"""Record depth statistics with hooks that exist only inside a `with` block."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from attnres_fx.applied import named_rules
from attnres_fx.codegen.definition import depth_weights
from attnres_fx.codegen.precision import wide_dtype
from attnres_fx.errors import NotAppliedError, OptionError
from attnres_fx.internals.observe import unseen_by_dispatch_modes
from attnres_fx.rules import AttnRes, Rule, State

MAGNITUDES = ("stream", "output", "gradient")


@dataclass(frozen=True)
class ChainDepth:
    """Each list has an entry for each write that ran. A magnitude is an RMS over all tokens and channels."""

    number: int
    writes: list[int]  # positions in the chain, from 1 as `explain` prints them
    modules: list[str]
    stream: list[float]  # the read after the write, which the next sublayer sees
    output: list[float]  # what the sublayer wrote
    gradient: list[float]  # of the loss by that output; NaN where no backward pass came
    weights: list[list[float]]  # each read's mean weight on each of its sources; empty for other rules


class _Mean:
    """Stays on the device until it is asked for, so that recording waits for no kernel."""

    def __init__(self) -> None:
        self.total: Tensor | float = 0.0
        self.count = 0

    def add_squares(self, values: Tensor | None) -> None:
        if values is not None:
            lengths = torch.linalg.vector_norm(values.detach(), dim=-1, dtype=wide_dtype([values]))
            self.add(lengths.square().sum(), values.numel())

    def add(self, total: Tensor, count: int) -> None:
        self.total, self.count = self.total + total, self.count + count

    def value(self) -> Tensor:
        return torch.as_tensor(self.total / self.count if self.count else math.nan)


class _Probe:
    """The forward hook of one write."""

    def __init__(self, path: str, rule: Rule) -> None:
        self.module, self.site = path.rpartition(".")[0], rule.site
        self.means = {name: _Mean() for name in (*MAGNITUDES, "weights")}
        self._autograd = ModuleTracker()

    def __call__(self, rule: Rule, args: tuple[Any, ...], result: tuple[Tensor, State]) -> None:
        update, (read, state) = args[0], result
        # A reentrant checkpoint builds its graph only when it recomputes.
        if update.requires_grad:
            update.register_hook(self.means["gradient"].add_squares)
        if self._autograd.is_bw:
            return
        with torch.no_grad(), unseen_by_dispatch_modes():
            self.means["stream"].add_squares(read)
            self.means["output"].add_squares(update)
            if isinstance(rule, AttnRes):
                weights = depth_weights(state, rule.query, rule.gain, self.site.eps).reshape(-1, len(state))
                # Dropped layers leave a read with fewer sources than planned.
                self.means["weights"].add(
                    F.pad(weights.sum(0), (0, self.site.sources - len(state))), len(weights)
                )


class Depth:
    """What `diagnose` has recorded, over every call of the model in its block."""

    def __init__(self, probes: list[_Probe]) -> None:
        self._probes = probes

    @property
    def chains(self) -> list[ChainDepth]:
        """One for each chain that ran."""
        ran = [probe for probe in self._probes if probe.means["stream"].count]
        return [_summary(number, list(group)) for number, group in groupby(ran, lambda p: p.site.chain)]

    def log(self, writer: Any, step: int, *, tag: str = "depth", plain: "Depth | None" = None) -> None:
        """Add scalars and figures to a TensorBoard `SummaryWriter`. The figures show `plain` alongside."""
        from attnres_fx.diagnostics.plots import figures

        for chain in self.chains:
            prefix = f"{tag}_{chain.number}"
            series = {name: getattr(chain, name) for name in MAGNITUDES}
            series["embedding_weight"] = [row[0] for row in chain.weights]
            for name, values in series.items():
                for write, value in zip(chain.writes, values, strict=False):
                    writer.add_scalar(f"{prefix}_{name}/write_{write:03}", value, step)
            for name, figure in figures(chain, plain.chains if plain else []).items():
                writer.add_figure(f"{prefix}/{name}", figure, step, close=False)


def _summary(number: int, probes: list[_Probe]) -> ChainDepth:
    magnitudes = {name: [p.means[name].value().sqrt().item() for p in probes] for name in MAGNITUDES}
    weights = [p.means["weights"].value().tolist() for p in probes if p.means["weights"].count]
    writes, modules = [p.site.index + 1 for p in probes], [p.module for p in probes]
    return ChainDepth(number, writes, modules, weights=weights, **magnitudes)


@contextlib.contextmanager
def diagnose(model: nn.Module, *, writer: Any = None, step: int = 0, every: int = 1) -> Iterator[Depth]:
    """Record the forward and backward passes in the block, which run uncompiled.

    With a TensorBoard `writer`, the record is logged at `step`. Unless `every` divides `step`, the model
    runs as if the block were not there.
    """
    if type(every) is not int or every < 1:
        raise OptionError(f"every={every!r} is not a count. Pass an integer of at least 1.")
    if step % every:
        yield Depth([])
        return
    probes = {rule: _Probe(path, rule) for path, rule in named_rules(model)}
    if not probes:
        raise NotAppliedError(
            f"{type(model).__name__} is not rewritten. Call attnres_fx.apply(model) first, or diagnose "
            "attnres_fx.plain_twin(model) to see its plain residuals."
        )
    depth = Depth(list(probes.values()))
    with contextlib.ExitStack() as stack:
        # A graph compiled earlier would not call the hooks.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for rule, probe in probes.items():
            # Ahead of FSDP's hook, which frees the gathered query.
            stack.enter_context(rule.register_forward_hook(probe, prepend=True))
        yield depth
    if writer is not None:
        depth.log(writer, step)
