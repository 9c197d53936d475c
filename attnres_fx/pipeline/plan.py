"""`partition` and the plan that it returns."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor, nn
from torch.fx import Node

from attnres_fx.errors import OptionError, PipelineError
from attnres_fx.internals.export import uncompiled
from attnres_fx.passes.cuts import segment_costs
from attnres_fx.pipeline.inputs import Microbatch
from attnres_fx.pipeline.layout import Layout
from attnres_fx.pipeline.materialise import materialise
from attnres_fx.pipeline.module import StageModule, stage_class
from attnres_fx.pipeline.program import Program
from attnres_fx.pipeline.rank import Rank
from attnres_fx.pipeline.stage import Stage
from attnres_fx.pipeline.weights import aliases_of, share_out, slots_of
from attnres_fx.rules import AttnRes, Rule
from attnres_fx.trace.inputs import ExampleInputs, candidate_inputs


def partition(
    model: nn.Module,
    example_inputs: ExampleInputs,
    *,
    ranks: int,
    stages_per_rank: int = 1,
    cache: bool = True,
    cuts: Sequence[int | str] | None = None,
    placement: str = "loop",
    checkpoint: bool = False,
) -> "Plan":
    """Plan a pipeline for a model with AttnRes reads. Changes nothing and needs no process group.

    Args:
        model: Rewritten by `apply`, or written with `read`. It may be on the meta device.
        example_inputs: One microbatch. Only its shapes and dtypes matter.
        cache: Whether a rank keeps the sources it has seen, so that they are not sent to it again.
        cuts: Where each stage but the first begins: a count of writes, or a module's name. Balanced if None.
        placement: "loop" deals stages to the ranks in turn; "v" goes back and forth, for V-shaped schedules.
        checkpoint: Whether to recompute each read and sublayer in backward. The model's own
            checkpointing is kept without it.
    """
    layout = Layout.of(ranks, stages_per_rank, placement, cache)
    if not isinstance(model, nn.Module):
        raise OptionError(f"partition got a {type(model).__name__}. Pass an nn.Module.")
    if example_inputs is None:
        raise OptionError("partition got no example_inputs. Pass one microbatch.")
    model = uncompiled(model)
    _check_model(model)
    microbatch = Microbatch(model, candidate_inputs(model, example_inputs)[0])
    return Plan(Program(model, microbatch, layout, cuts, checkpoint))


def _check_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Rule):
            if not isinstance(module, AttnRes):
                raise PipelineError(f"The {type(module).__name__} rule cannot be pipelined. Use AttnRes.")
        elif type(module).get_extra_state is not nn.Module.get_extra_state:
            raise PipelineError(f"`{name}` has extra state, which a stage would not save. Make it a buffer.")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise PipelineError(
                f"`{name}` is a {type(parameter).__name__}, and stages hold plain parameters. "
                "Partition first, then shard each `stage.submod`."
            )


class Plan:
    """Print it to see the stages and edges. Figures are for one microbatch.

    Attributes:
        cuts: For each edge, how many writes come before it.
        sent: For each edge, how many stream-sized tensors cross in the forward pass.
        bytes: For each edge, all the bytes that cross in the forward pass, masks and positions included.
        backward_bytes: For each edge, the bytes of the gradients that come back.
        cached_bytes, uncached_bytes: What `bytes` would be with the cache and without, at the same cuts.
        ranks: For each stage, its rank.
        costs: For each stage, its estimated forward FLOPs.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._liveness = program, program.capture.liveness
        layout, liveness = program.layout, self._liveness
        self.cuts, self.ranks = list(program.cuts), list(layout.ranks)
        self._spans = list(itertools.pairwise([0, *self.cuts, len(liveness.reads) + 1]))
        costs = segment_costs(liveness)
        self.costs = [sum(costs[start:stop]) for start, stop in self._spans]

        cached, uncached = (
            liveness.edges(self.cuts, dataclasses.replace(layout, cache=cache).holders)
            for cache in (True, False)
        )
        self._edges = cached if layout.cache else uncached
        self.sent = [sum(map(self._is_stream_sized, edge)) for edge in self._edges]
        self.bytes = [_bytes(edge) for edge in self._edges]
        self.backward_bytes = [_bytes(liveness.needs_grad.intersection(edge)) for edge in self._edges]
        self.cached_bytes, self.uncached_bytes = list(map(_bytes, cached)), list(map(_bytes, uncached))

        self._aliases = aliases_of(program.model)
        self._shares = share_out(self._aliases, [stage.state for stage in program.planned.stages])

    def modules(self, rank: int, device: torch.device | str) -> list[StageModule]:
        """The modules of a rank's stages. Needs no process group.

        Moves the model's own weights for those stages to `device`, and initialises any on the meta device.
        """
        model, indices = self._program.model, self._program.layout.stages_on(rank)
        names = [name for index in indices for name in self._shares[index]]
        materialise(model, names, torch.device(device), self._program.capture.initial_values())
        slots, saved = slots_of(model), model.state_dict().keys()
        modules: list[StageModule] = []
        taken: set[Tensor] = set()
        for index in indices:
            tensors = {name: slots[name].tensor for name in self._shares[index]}
            # A parameter on two stages of a rank would be sharded, reduced and stepped twice.
            copies = {
                tensor: nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
                for tensor in taken.intersection(tensors.values())
            }
            taken.update(tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
            tensors = {name: copies.get(tensor, tensor) for name, tensor in tensors.items()}
            modules.append(stage_class(index)(tensors, saved, self._aliases, model))
            modules[-1].use_graph(self._program.planned.stages[index])
        return modules

    def stages(
        self,
        rank: int,
        device: torch.device | str,
        *,
        group: dist.ProcessGroup | None = None,
        compile: bool | None = None,
    ) -> list[Stage]:
        """A rank's stages, for any schedule of `torch.distributed.pipelining`.

        Args:
            rank: This process's rank in `group`.
            group: The pipeline's process group, if it is not the whole world.
            compile: Whether stages run through `backend="attnres"`. By default they do on CUDA.
        """
        layout = self._program.layout
        if not dist.is_initialized():
            raise PipelineError("Stages need a process group. Call `dist.init_process_group` first.")
        found = dist.get_rank(group), dist.get_world_size(group)
        if found != (rank, max(layout.ranks) + 1):
            raise PipelineError(
                f"This process is rank {found[0]} of {found[1]}, and asked for rank {rank} of "
                f"{max(layout.ranks) + 1}. Pass the pipeline's own `group` and the rank within it."
            )
        device = torch.empty(0, device=device).device  # with its index
        modules = dict(zip(layout.stages_on(rank), self.modules(rank, device), strict=True))
        if device.type == "cuda" if compile is None else compile:
            for module in modules.values():
                module.compile(backend="attnres", dynamic=False)
        shared = Rank(self._program, modules, self._ties(), device, group)
        return [Stage(shared, index) for index in modules]

    def __repr__(self) -> str:
        slots, writes = slots_of(self._program.model), len(self._liveness.reads)
        stages = [
            (
                stage,
                self.ranks[stage],
                f"{start + 1} to {min(stop, writes)}" if start < writes else "none",
                sum(
                    t.numel() for t in {slots[n].tensor for n in self._shares[stage] if slots[n].is_parameter}
                ),
                f"{self.costs[stage] / max(sum(self.costs), 1):.1%}",
            )
            for stage, (start, stop) in enumerate(self._spans)
        ]
        edges: list[tuple] = [
            (f"{edge} > {edge + 1}", ", ".join(map(self._describe, nodes)) or "nothing", *figures)
            for edge, (nodes, *figures) in enumerate(
                zip(self._edges, self.sent, self.cached_bytes, self.uncached_bytes, strict=True)
            )
        ]
        edges.append(("all", "", sum(self.sent), sum(self.cached_bytes), sum(self.uncached_bytes)))
        return "\n\n".join(
            [
                f"{writes} writes in {len(stages)} stages on {max(self.ranks) + 1} ranks, "
                f"cache {'on' if self._program.layout.cache else 'off'}",
                tabulate(stages, ["stage", "rank", "writes", "parameters", "cost"], intfmt=","),
                tabulate(edges, ["edge", "carries", "sent", "bytes, cached", "bytes, uncached"], intfmt=","),
            ]
        )

    def _ties(self) -> list[dict[int, str]]:
        slots = slots_of(self._program.model)
        holders: dict[str, dict[int, str]] = {}
        for stage, names in enumerate(self._shares):
            for name in names:
                if slots[name].is_parameter:
                    holders.setdefault(self._aliases[name][0], {}).setdefault(stage, name)
        return [tie for tie in holders.values() if len(tie) > 1]

    def _is_stream_sized(self, node: Node) -> bool:
        tensor = node.meta["val"]
        is_source = node in self._liveness.sources
        return is_source or (
            tensor.is_floating_point() and tensor.shape == self._liveness.reads[0].meta["val"].shape
        )

    def _describe(self, node: Node) -> str:
        liveness = self._liveness
        if node in liveness.inputs:
            return list(self._program.microbatch.tensors)[liveness.inputs.index(node)]
        if node not in liveness.sources:
            return f"{node.name} {list(node.meta['val'].shape)}"
        _, block = place = liveness.sources[node]
        final = {other: source for source, other in liveness.sources.items()}[place]
        return "embedding" if block == 0 else f"block {block}" if node is final else "running sum"


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(node.meta["val"].nbytes for node in nodes)
