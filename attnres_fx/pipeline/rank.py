"""What the stages of one rank share: caches, graphs, tied weights, and the checks before a step."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_fx.errors import PipelineError
from attnres_fx.internals.pipelining import compute_dtype
from attnres_fx.passes.partition import StageGraph
from attnres_fx.pipeline.cache import Cache
from attnres_fx.pipeline.materialise import is_blank
from attnres_fx.pipeline.module import StageModule
from attnres_fx.pipeline.program import Program
from attnres_fx.pipeline.ties import Tie, Ties, local
from attnres_fx.pipeline.weights import replace_weights


class Rank:
    def __init__(
        self,
        program: Program,
        modules: Mapping[int, StageModule],
        ties: Sequence[Tie],
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.layout, self.modules, self.device, self.group = program.layout, modules, device, group
        self.caches: dict[int, Cache] = defaultdict(Cache)
        self._program = program
        self._current = program.planned
        self._ties = Ties(ties, program.trainable, self.layout.ranks, modules, group)
        self._tables: list[dict] = []
        self._enlisted: set[int] = set()
        self._unfinished: set[int] = set()
        self._connected = False

    @property
    def graphs(self) -> list[StageGraph]:
        return self._current.stages

    def table(self) -> dict:
        """A dict for what a stage keeps about each microbatch, emptied with the caches."""
        self._tables.append({})
        return self._tables[-1]

    def free(self) -> None:
        for cache in self.caches.values():
            cache.clear()
        for table in self._tables:
            table.clear()

    def inputs(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Tensor]:
        tensors = (
            tensor.to(self.device).contiguous() for tensor in self._program.microbatch.match(args, kwargs)
        )
        return dict(zip(self._current.inputs, tensors, strict=True))

    def enlist(self, stage: int, ranks: Mapping[int, int], has_backward: bool) -> None:
        """Begins a step, once the schedule has called on every stage of the rank."""
        self.free()
        if tuple(ranks[index] for index in sorted(ranks)) != self.layout.ranks:
            raise PipelineError(
                f"The schedule runs the stages on ranks {[ranks[index] for index in sorted(ranks)]} and the "
                f'plan on {list(self.layout.ranks)}. Partition with placement="v" for ZBVZeroBubble and '
                'DualPipeV, and with placement="loop" for the other schedules.'
            )
        self._enlisted = {stage} if stage == min(self.modules) else self._enlisted | {stage}
        if self._enlisted == self.modules.keys():
            self._unfinished = set(self.modules)
            self._current = self._program.graphs(self.device, compute_dtype(self.modules[stage]))
            for index, module in self.modules.items():
                module.use_graph(self.graphs[index])
            self._ties.begin_step(has_backward)

    def finish(self, stage: int) -> None:
        self._unfinished.remove(stage)
        if not self._unfinished:
            self._ties.sum_gradients()

    def connect(self) -> None:
        if self._enlisted != self.modules.keys():
            raise PipelineError(
                f"The schedule runs stages {sorted(self._enlisted)} of this rank's {list(self.modules)}. "
                "Give it all of them in order; GPipe and 1F1B need stages_per_rank=1."
            )
        if not self._connected:
            self._check_agreement()
            self._ties.share_values()
            self._ties.begin_step(has_backward=False)
            self._check_weights()
            # FSDP gives a stage new, sharded parameters. The model must not keep the whole ones alive.
            for module in reversed(list(self.modules.values())):
                replace_weights(self._program.model, dict(module.named_parameters()))
            self._connected = True

    def _check_agreement(self) -> None:
        """Ranks with different plans would hang, or take one tensor for another."""
        edges = [[(v.like.shape, v.like.dtype, v.needs_grad) for v in graph.sends] for graph in self.graphs]
        plan = self.layout, self._program.cuts, edges, sorted(self._program.trainable)
        digest = zlib.crc32(repr(plan).encode())
        extremes = torch.tensor([digest, -digest], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum() != 0:
            raise PipelineError(
                "The ranks have different plans. Give each the same model, example_inputs and options, "
                "freeze the same weights, and step them under the same autocast."
            )

    def _check_weights(self) -> None:
        for index, module in self.modules.items():
            if blank := [
                name for name in self.graphs[index].state if is_blank(local(module.weight_named(name)))
            ]:
                raise PipelineError(
                    f"{blank} are NaN, or left the meta device with nothing to initialise them. Load or fill "
                    "them in `stage.submod`, or give their modules a `reset_parameters`."
                )
