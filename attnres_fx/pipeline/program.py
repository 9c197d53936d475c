"""The stage graphs of a model, exported again whenever something changes that a graph bakes in."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from attnres_fx.errors import OptionError, PipelineError
from attnres_fx.passes.cuts import balanced_cuts
from attnres_fx.passes.partition import StageGraph, split
from attnres_fx.pipeline.capture import Capture, capture
from attnres_fx.pipeline.inputs import Microbatch
from attnres_fx.pipeline.layout import Layout
from attnres_fx.pipeline.weights import slots_of

_KEPT = 4  # train and eval, with autocast and without


@dataclass(frozen=True)
class Graphs:
    stages: list[StageGraph]
    inputs: list[str]  # what stages call the tensors of a microbatch


class Program:
    def __init__(
        self,
        model: nn.Module,
        microbatch: Microbatch,
        layout: Layout,
        cuts: Sequence[int | str] | None,
        checkpoint: bool,
    ) -> None:
        self.model, self.microbatch, self.layout, self._checkpoint = model, microbatch, layout, checkpoint
        self.trainable = {name for name, slot in slots_of(model).items() if slot.tensor.requires_grad}
        device = _likely_device(model)
        self.capture = capture(model, microbatch, self.trainable, device, None)
        if cuts is None:
            self.cuts = balanced_cuts(self.capture.liveness, layout.ranks, layout.holders)
        else:
            self.cuts = self._resolve(cuts)
        self.planned = self._split(self.capture)
        self._graphs = {self._situation(device, None): self.planned}

    def graphs(self, device: torch.device, dtype: torch.dtype | None) -> Graphs:
        """For the model's present mode and the present autocast state."""
        graphs = self._graphs.pop(self._situation(device, dtype), None)
        graphs = graphs or self._split(capture(self.model, self.microbatch, self.trainable, device, dtype))
        self._graphs[self._situation(device, dtype)] = graphs
        if len(self._graphs) > _KEPT:
            del self._graphs[next(iter(self._graphs))]
        return graphs

    def _situation(self, device: torch.device, dtype: torch.dtype | None) -> Hashable:
        """Plain attributes cover `training`, dropout rates and the switches for checkpointing."""
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        settings = tuple(value for value in attributes if type(value) in (bool, int, float))
        dtypes = tuple(parameter.dtype for parameter in self.model.parameters())
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return device, dtype, autocast, dtypes, settings

    def _split(self, captured: Capture) -> Graphs:
        liveness = captured.liveness
        if (writes := len(liveness.reads)) != len(self.capture.liveness.reads):
            raise PipelineError(
                f"The model now makes {writes} writes, and made {len(self.capture.liveness.reads)} "
                "when it was partitioned. Partition it again."
            )
        for cut, reason in liveness.obstacles().items():
            if cut in self.cuts:
                raise PipelineError(f"The model cannot be cut after write {cut}: {reason}. Cut elsewhere.")
        stages = split(liveness, captured.state, self.cuts, self.layout.holders, self._checkpoint)
        return Graphs(stages, [node.name for node in liveness.inputs])

    def _resolve(self, named: Sequence[int | str]) -> list[int]:
        count, writes = len(self.layout.ranks) - 1, len(self.capture.liveness.reads)
        if not isinstance(named, list | tuple | range):
            raise OptionError(f"partition got cuts={named!r}. Pass a list of write counts or module names.")
        cuts = []
        for name in named:
            cut = self.capture.first_use(name) if isinstance(name, str) else name
            if type(cut) is not int:
                raise OptionError(
                    f"partition cannot cut at {name!r}. Pass a count of writes, or the name of a module "
                    "whose weights the model uses."
                )
            cuts.append(cut)
        if len(cuts) != count or cuts != sorted(set(cuts)) or not all(1 <= cut <= writes for cut in cuts):
            raise OptionError(
                f"partition got cuts after writes {cuts}. Pass {count} that rise, from 1 to {writes}."
            )
        return cuts


def _likely_device(model: nn.Module) -> torch.device:
    """Where the stages will probably run. A wrong guess costs one more export."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            return parameter.device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
