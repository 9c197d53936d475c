"""Pipelines on 2 and 4 processes over gloo, against the same model in one process."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import attnres_fx
from attnres_fx.errors import PipelineError
from attnres_fx.pipeline import partition
from bench import pipeline as bench
from tests.chains import Passes
from tests.pipeline_models import (
    BATCH,
    LOOPBACK,
    STREAM_BYTES,
    TOKENS,
    Net,
    assert_gradients_match,
    llama,
    loss_fn,
    on_ranks,
    parameters_of,
    tokens,
    twins,
)
from tests.reference import relative_error

pytestmark = pytest.mark.slow


def schedule_of(name, stages, microbatches, **options):
    schedule = getattr(pipelining, f"Schedule{name}")
    return schedule(stages[0] if name in ("GPipe", "1F1B") else stages, microbatches, loss_fn, **options)


def step(run, stages, ids, target, **inputs):
    """Only the first rank gets the inputs, and only the last the target."""
    losses = []
    args, kwargs = ((ids,), inputs) if stages[0].is_first else ((), {})
    run(*args, **kwargs, target=target if stages[-1].is_last else None, losses=losses)
    return torch.stack(losses).mean() if losses else None


def logits_of(output):
    return getattr(output, "logits", output)


def train_both(schedule, stages, whole, microbatches, steps=3, tolerance=1e-10, **inputs):
    optimizers = [torch.optim.SGD(weights, 0.1) for weights in (parameters_of(stages), whole.parameters())]
    for index in range(steps):
        ids, target = tokens(microbatches, 2 * index), tokens(microbatches, 2 * index + 1)
        loss = step(schedule.step, stages, ids, target, **inputs)
        expected = loss_fn(logits_of(whole(ids, **inputs)), target)
        expected.backward()
        assert not stages[-1].is_last or relative_error(loss, expected) < tolerance
        assert_gradients_match([stage.submod for stage in stages], whole, tolerance)
        assert not any(stage.cache.microbatches for stage in stages)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_wire_matches(plan, schedule, stages, microbatches, **inputs):
    expected = torch.zeros(dist.get_world_size(), dist.get_world_size(), dtype=torch.long)
    for edge, (sender, receiver) in enumerate(zip(plan.ranks, plan.ranks[1:], strict=False)):
        expected[sender, receiver] += microbatches * plan.bytes[edge]
        expected[receiver, sender] += microbatches * plan.backward_bytes[edge]
    with bench.bytes_sent() as counts:
        step(schedule.step, stages, tokens(microbatches), tokens(microbatches), **inputs)
    assert counts.tolist() == expected[dist.get_rank()].tolist()


def live_bytes():
    gc.collect()
    plain = (item for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta)
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in plain})


@pytest.mark.parametrize(("cache", "sent"), [(True, 15), (False, 23)])
@on_ranks(4)
def test_the_layout_of_figure_3_trains_as_one_process_and_sends_what_the_plan_says(cache, sent):
    model, whole = twins(16, 4)
    plan = partition(model, tokens(), ranks=4, stages_per_rank=2, cache=cache)
    assert sum(plan.bytes) == sum(plan.backward_bytes) == sent * STREAM_BYTES
    stages = plan.stages(dist.get_rank(), "cpu")
    for name, microbatches in (("Interleaved1F1B", 8), ("LoopedBFS", 4), ("InterleavedZeroBubble", 4)):
        schedule = schedule_of(name, stages, microbatches)
        train_both(schedule, stages, whole, microbatches, steps=1)
    assert_wire_matches(plan, schedule, stages, microbatches)


@pytest.mark.parametrize(
    ("names", "layout", "block_size"),
    [
        (["GPipe", "1F1B"], {}, 3),
        (["Interleaved1F1B"], {"stages_per_rank": 4}, 1),
        (["ZBVZeroBubble", "DualPipeV"], {"stages_per_rank": 2, "placement": "v"}, 3),
        (["ZBVZeroBubble"], {"stages_per_rank": 2, "placement": "v", "cache": False}, 1),
    ],
    ids=["one stage a rank", "full", "v", "v, full, uncached"],
)
@on_ranks(2)
def test_every_schedule_trains_a_tied_and_masked_model(names, layout, block_size):
    model, whole = twins(8, block_size, tied=True)
    mask = tokens(4, seed=9) > 2
    plan = partition(model, (tokens(), mask[:BATCH]), ranks=2, **layout)
    stages = plan.stages(dist.get_rank(), "cpu")
    for name in names:
        train_both(schedule_of(name, stages, 4), stages, whole, 4, mask=mask)


@on_ranks(4)
def test_1f1b_on_four_ranks_with_a_head_on_its_own():
    model, whole = twins(tied=True)
    stages = partition(model, tokens(), ranks=4, cuts=[1, 5, "head"]).stages(dist.get_rank(), "cpu")
    train_both(schedule_of("1F1B", stages, 6), stages, whole, 6)


@pytest.mark.parametrize("frozen_writes", [0, 3])
@on_ranks(2)
def test_frozen_weights_get_no_gradient_and_cost_no_traffic(frozen_writes):
    model, whole = twins()
    for net in (model, whole):
        net.embed.requires_grad_(False)
        net.layers[:frozen_writes].requires_grad_(False)
    plan = partition(model, tokens(), ranks=2, stages_per_rank=2, checkpoint=True)
    assert plan.backward_bytes[0] == (0 if frozen_writes else STREAM_BYTES)
    stages = plan.stages(dist.get_rank(), "cpu")
    schedule = schedule_of("Interleaved1F1B", stages, 4)
    train_both(schedule, stages, whole, 4)
    assert_wire_matches(plan, schedule, stages, 4)


@on_ranks(2)
def test_a_tied_gradient_accumulates_over_steps():
    model, whole = twins(tied=True)
    stages = partition(model, tokens(), ranks=2).stages(dist.get_rank(), "cpu")
    schedule = schedule_of("GPipe", stages, 2, scale_grads=False)
    for seed in range(3):
        step(schedule.step, stages, tokens(2, seed), tokens(2))
        (2 * loss_fn(whole(tokens(2, seed)), tokens(2))).backward()
    assert_gradients_match([stages[0].submod], whole)


@pytest.mark.parametrize(("name", "stages_per_rank"), [("1F1B", 1), ("Interleaved1F1B", 2)])
@on_ranks(2)
def test_eval_follows_the_mode_and_nothing_piles_up(name, stages_per_rank):
    model, whole = twins(dropout=0.5, tied=True)
    plan = partition(model, tokens(), ranks=2, stages_per_rank=stages_per_rank)
    stages = plan.stages(dist.get_rank(), "cpu")
    schedule, ids = schedule_of(name, stages, 4), tokens(4)
    expected, sizes = loss_fn(whole.eval()(ids), ids), []
    for _ in range(3):
        stages[0].submod.eval()
        gradients = [(weight.grad, weight.grad.clone()) for weight in parameters_of(stages) if sizes]
        evaluated = step(schedule.eval, stages, ids, ids)
        assert not any(stage.cache.microbatches for stage in stages)
        assert all(torch.equal(*pair) for pair in gradients)
        model.train()
        trained = step(schedule.step, stages, ids, ids)
        assert not stages[-1].is_last or relative_error(evaluated, expected) < 1e-10 < abs(trained - expected)
        sizes.append(live_bytes())
    assert sizes[1] == sizes[2]


@on_ranks(2)
def test_a_source_is_stored_once_a_rank_and_freed_with_its_microbatch():
    plan = partition(twins(8, 2)[0], tokens(), ranks=2, stages_per_rank=2)
    stages = plan.stages(dist.get_rank(), "cpu")
    stored, finished = {}, []

    def watch(module, inputs, outputs):
        for microbatch, leaves in stages[0].cache.microbatches.items():
            storages = {StorageWeakRef(leaf.untyped_storage()) for leaf in leaves.values()}
            stored.setdefault(microbatch, set()).update(storages)
        finished.extend(stored.keys() - stages[0].cache.microbatches.keys())
        assert all(storage.expired() for microbatch in finished for storage in stored[microbatch])

    for stage in stages:
        stage.submod.register_forward_hook(watch)
    step(schedule_of("Interleaved1F1B", stages, 8).step, stages, tokens(8), tokens(8))
    assert finished
    assert max(map(len, stored.values())) == 4  # the embedding and three finished blocks


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp in bf16"])
@on_ranks(4)
def test_data_parallelism_on_a_2_by_2_mesh(wrapper):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    model, whole = twins(tied=True)
    plan = partition(model, tokens(), ranks=2, stages_per_rank=2)
    stages = plan.stages(mesh["pp"].get_local_rank(), "cpu", group=mesh["pp"].get_group())
    modules = [stage.submod for stage in stages]
    policy, steps, tolerance = MixedPrecisionPolicy(), 2, 1e-10
    if "bf16" in wrapper:
        policy, steps, tolerance = MixedPrecisionPolicy(torch.bfloat16), 1, 0.05
        whole = twins(tied=True)[0].bfloat16()
    for stage in stages:
        if wrapper == "ddp":
            stage.submod = DistributedDataParallel(stage.submod, process_group=mesh["dp"].get_group())
        else:
            fully_shard(stage.submod, mesh=mesh["dp"], mp_policy=policy)
    schedule = schedule_of("Interleaved1F1B", stages, 4)
    optimizers = [torch.optim.SGD(weights, 0.1) for weights in (parameters_of(stages), whole.parameters())]
    for seed in range(steps):
        ids, target = tokens(8, seed), tokens(8, seed + 1)
        share = [batch.chunk(2)[mesh["dp"].get_local_rank()] for batch in (ids, target)]
        with torch.no_grad():
            step(schedule.eval, stages, *share)
        step(schedule.step, stages, *share)
        loss_fn(whole(ids), target).backward()
        assert_gradients_match(modules, whole, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert set(modules[0].parameters()) <= set(model.parameters())  # and no unsharded copy beside them


@on_ranks(2)
def test_checkpointed_stages_are_fused_and_sharded_and_follow_the_mode():
    model, whole = (net.eval() for net in twins(4, 3, dropout=0.5))
    stages = partition(model, tokens(), ranks=2, cuts=[2], checkpoint=True).stages(dist.get_rank(), "cpu")
    backend = Passes(then="aot_eager", schedule="two_phase")
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    fully_shard(stages[0].submod, mesh=mesh["dp"]).compile(backend=backend)
    schedule = schedule_of("1F1B", stages, 4)
    train_both(schedule, stages, whole, 4, steps=2)
    assert len(backend.graphs) == 1 and "fused_read" in backend.graphs[0].code
    model.train()
    loss = step(schedule.step, stages, tokens(4), tokens(4))
    assert len(backend.graphs) == 2
    assert loss is None or abs(loss - loss_fn(whole(tokens(4)), tokens(4))) > 1e-6


@on_ranks(2)
def test_autocast_around_the_step_changes_what_is_sent():
    model, whole = (net.float() for net in twins())
    whole.read = attnres_fx.read  # the reference would mix in bf16
    with torch.autocast("cpu"):
        planned = partition(model, tokens(), ranks=2, stages_per_rank=2, cuts=[2, 4, 6])
    plan = partition(model, tokens(), ranks=2, stages_per_rank=2, cuts=[2, 4, 6])
    assert sum(planned.bytes) < sum(plan.bytes)
    stages = plan.stages(dist.get_rank(), "cpu")
    schedule = schedule_of("Interleaved1F1B", stages, 4)
    with torch.autocast("cpu", cache_enabled=False):
        train_both(schedule, stages, whole, 4, steps=1, tolerance=0.05)
        assert_wire_matches(planned, schedule, stages, 4)


@on_ranks(2)
def test_a_checkpointed_llama_with_padding_and_positions():
    def build():
        torch.manual_seed(0)
        model = attnres_fx.apply(llama(tie_word_embeddings=True).double(), block_size=3)
        for query in attnres_fx.queries(model):
            torch.nn.init.normal_(query)
        return model

    model, whole = build(), build()
    model.gradient_checkpointing_enable()
    inputs = {
        "attention_mask": (torch.arange(TOKENS) < 3 + tokens(4)[:, :1] % 4).long(),
        "position_ids": tokens(4, seed=5).cumsum(-1),
    }
    example = {"input_ids": tokens(), **{name: tensor[:BATCH] for name, tensor in inputs.items()}}
    plan = partition(model, example, ranks=2, stages_per_rank=2, cuts=[1, "model.layers.2", 7])
    assert plan.bytes == [2 * STREAM_BYTES + 2 * BATCH * TOKENS * 8, 2 * STREAM_BYTES, 2 * STREAM_BYTES]
    stages = plan.stages(dist.get_rank(), "cpu")
    # Llama computes its norms in fp32.
    train_both(schedule_of("Interleaved1F1B", stages, 4), stages, whole, 4, tolerance=1e-4, **inputs)


@on_ranks(2)
def test_ranks_that_start_from_different_seeds_share_the_tied_weight():
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = Net(tied=True)
    stages = partition(model, tokens(), ranks=2).stages(dist.get_rank(), "cpu")
    step(schedule_of("GPipe", stages, 2).step, stages, tokens(2), tokens(2))
    weights = [torch.empty_like(model.embed.weight) for _ in range(2)]
    dist.all_gather(weights, model.embed.weight.detach())
    assert torch.equal(*weights)


@on_ranks(2)
def test_a_schedule_or_a_peer_that_does_not_fit_the_plan_is_refused_on_every_rank():
    rank = dist.get_rank()
    plan = partition(Net(), tokens(), ranks=2, stages_per_rank=2, cache=rank == 0)
    with pytest.raises(PipelineError, match=f"is rank {rank} of 2"):
        plan.stages(1 - rank, "cpu")
    refusals = {
        "ZBVZeroBubble": 'placement="v"',
        "GPipe": "stages_per_rank=1",
        "LoopedBFS": "different plans",
    }
    for name, message in refusals.items():
        stages = plan.stages(rank, "cpu")
        with pytest.raises(PipelineError, match=message):
            step(schedule_of(name, stages, 4).step, stages, tokens(4), tokens(4))


@on_ranks(2)
def test_the_benchmark_counts_the_bytes_of_each_arm():
    shape = bench.Shape(writes=8, block_size=2, width=8, tokens=4, vocab=8)
    rows = bench.measure_steps(shape, stages_per_rank=2, microbatches=2, repeats=1, compile=False)
    stream = 2 * 2 * shape.tokens * shape.width * 4  # both ways, for two microbatches
    assert [row["bytes a step"] for row in rows] == [3 * stream, 9 * stream, 4 * stream]


def test_the_example_learns_under_torchrun_and_saves_a_whole_model(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "pipeline_llama.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--size=tiny", "--steps=12", "--device=cpu", f"--save={tmp_path}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(
        [*launch, example, *options], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 12 and losses[-1] < losses[0] - 0.5
    saved = {name: tensor for path in tmp_path.iterdir() for name, tensor in load_file(path).items()}
    assert saved.keys() == attnres_fx.apply(llama()).state_dict().keys()
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])
