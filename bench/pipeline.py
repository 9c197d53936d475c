"""What cross-stage caching saves.

python -m bench.pipeline plans                           # bytes for Kimi K3's chain, from plans alone
torchrun --nproc-per-node 2 -m bench.pipeline steps      # step time and bytes on the wire
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from tqdm import tqdm

import attnres_fx
from attnres_fx.pipeline import partition

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Shape:
    writes: int
    block_size: int
    width: int
    tokens: int  # in a microbatch
    vocab: int


KIMI_K3 = Shape(writes=186, block_size=24, width=7168, tokens=4096, vocab=256)
SMALL = Shape(writes=32, block_size=4, width=256, tokens=256, vocab=256)


class Layer(nn.Module):
    """One write. All cost the same, so that only the chain shapes a plan."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def plain_model(shape: Shape) -> nn.Sequential:
    torch.manual_seed(0)
    layers = (Layer(shape.width) for _ in range(shape.writes))
    head = nn.Sequential(nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocab))
    return nn.Sequential(nn.Embedding(shape.vocab, shape.width), *layers, head)


def rewritten(model: nn.Module, shape: Shape) -> nn.Module:
    return attnres_fx.apply(model, torch.zeros(1, 2, dtype=torch.long), block_size=shape.block_size)


def compare_plans(shape: Shape, layouts: list[tuple[int, int]]) -> list[dict[str, Any]]:
    with torch.device("meta"):
        model = plain_model(shape).bfloat16()
    rewritten(model, shape)
    rows = []
    for ranks, stages_per_rank in tqdm(layouts, leave=False):
        stages = ranks * stages_per_rank
        rows.append({"ranks": ranks, "a rank": stages_per_rank, "C": stages})
        if stages > shape.writes + 1:
            continue
        ids = torch.zeros(1, shape.tokens, dtype=torch.long)
        plan = partition(model, ids, ranks=ranks, stages_per_rank=stages_per_rank)
        stream = shape.tokens * shape.width * torch.bfloat16.itemsize
        rows[-1] |= {
            "mean MiB, cached": statistics.mean(plan.cached_bytes) / MIB,
            "mean MiB, uncached": statistics.mean(plan.uncached_bytes) / MIB,
            "most MiB, cached": max(plan.cached_bytes) / MIB,
            "most MiB, uncached": max(plan.uncached_bytes) / MIB,
            "sent, cached": sum(plan.sent),
            "sent, uncached": sum(plan.uncached_bytes) // stream,
            "C(C-1)/2": stages * (stages - 1) // 2,
            "x blocks a stage": (stages - 1) / 2 * shape.writes / shape.block_size,
        }
    return rows


@contextlib.contextmanager
def bytes_sent() -> Iterator[Tensor]:
    """Counts, by receiving rank, what this process hands to the backend."""
    counts, send = torch.zeros(dist.get_world_size(), dtype=torch.long), dist.ProcessGroup.send

    def counting(group: dist.ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        counts[peer] += sum(tensor.nbytes for tensor in tensors)
        return send(group, tensors, peer, tag)

    with mock.patch.object(dist.ProcessGroup, "send", counting):
        yield counts


def stages_of_each_arm(
    shape: Shape, stages_per_rank: int, device: torch.device, compile: bool
) -> dict[str, list]:
    """All three arms cut at the same, evenly spaced writes."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = ranks * stages_per_rank
    cuts = [shape.writes * stage // count for stage in range(1, count)]
    plain, bounds = plain_model(shape), [0, *(cut + 1 for cut in cuts), None]
    arms: dict[str, list] = {"plain residual": []}
    for stage in range(rank, count, ranks):
        module = plain[bounds[stage] : bounds[stage + 1]].to(device)
        module.compile(disable=not compile)
        arms["plain residual"].append(PipelineStage(module, stage, count, device))
    ids = torch.zeros(1, shape.tokens, dtype=torch.long)
    for name, cache in (("AttnRes, uncached", False), ("AttnRes, cached", True)):
        model = rewritten(plain_model(shape), shape)
        plan = partition(model, ids, ranks=ranks, stages_per_rank=stages_per_rank, cache=cache, cuts=cuts)
        arms[name] = plan.stages(rank, device, compile=compile)
    return arms


def measure_steps(
    shape: Shape, stages_per_rank: int, microbatches: int, repeats: int, compile: bool, device: str = "cpu"
) -> list[dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(shape.vocab, (microbatches, shape.tokens), generator=generator).to(device)

    def loss_fn(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    def step(schedule: Any, losses: list[Tensor] | None = None) -> float:
        dist.barrier()
        start = time.perf_counter()
        schedule.step(
            *([ids] if dist.get_rank() == 0 else []), target=ids, losses=losses, return_outputs=False
        )
        dist.barrier()
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    schedules = {
        name: ScheduleInterleaved1F1B(stages, microbatches, loss_fn)
        if len(stages) > 1
        else Schedule1F1B(stages[0], microbatches, loss_fn)
        for name, stages in stages_of_each_arm(shape, stages_per_rank, ids.device, compile).items()
    }
    rows = {}
    for name, schedule in schedules.items():
        step(schedule)  # compiles, and lets torch's own stages exchange their shapes
        losses: list[Tensor] = []
        with bytes_sent() as counts:
            step(schedule, losses)
        totals = torch.tensor(
            [counts.sum(), sum(loss.item() for loss in losses)], dtype=torch.float64, device=device
        )
        dist.all_reduce(totals)
        rows[name] = {"arm": name, "loss": totals[1].item() / microbatches, "bytes a step": int(totals[0])}
        # Fresh queries leave the model's function as it was.
        torch.testing.assert_close(rows[name]["loss"], rows["plain residual"]["loss"], rtol=1e-3, atol=0)
    rounds = [{name: step(schedule) for name, schedule in schedules.items()} for _ in range(repeats)]
    for name, row in rows.items():
        times = [1000 * timings[name] for timings in rounds]
        row |= {"median ms": statistics.median(times), "least ms": min(times)}
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    plans, steps = commands.add_parser("plans"), commands.add_parser("steps")
    for command, default in ((plans, KIMI_K3), (steps, SMALL)):
        for name, value in dataclasses.asdict(default).items():
            command.add_argument(f"--{name.replace('_', '-')}", type=int, default=value)
    plans.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32])
    plans.add_argument("--stages-per-rank", type=int, nargs="+", default=[1, 2, 4, 8])
    steps.add_argument("--stages-per-rank", type=int, default=4)
    steps.add_argument("--microbatches", type=int, default=8)
    steps.add_argument("--repeats", type=int, default=7)
    steps.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    steps.add_argument("--compile", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available())
    options = parser.parse_args()
    shape = Shape(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Shape)})

    if options.command == "plans":
        rows = compare_plans(shape, list(itertools.product(options.ranks, options.stages_per_rank)))
        print(shape, tabulate(rows, "keys", "github", floatfmt=".0f", missingval="-"), sep="\n\n")
        return
    if options.device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(options.device))
    rows = measure_steps(
        shape, options.stages_per_rank, options.microbatches, options.repeats, options.compile, options.device
    )
    if dist.get_rank() == 0:
        print(f"{shape} on {dist.get_world_size()} ranks, {options.device}, {dist.get_backend()}\n")
        print(tabulate(rows, "keys", "github", floatfmt=("", ".4f", "", ".0f", ".0f"), intfmt=","))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
