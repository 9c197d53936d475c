"""Scenarios that every rank runs in one gloo group. Each checks itself against one process in float64."""

import functools
import json
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import attnres_fx
from attnres_fx.applied import named_rules
from attnres_fx.codegen.steps import fused_read
from attnres_fx.errors import CheckpointError, StreamError
from tests import reference
from tests.chains import Passes
from tests.stacks import IDS, Net, assert_gradients, expected_gradients, llama, loss_of, trained

SCENARIOS = {}


def scenario(*variants):
    def register(function):
        for variant in variants or [{}]:
            name = "-".join([function.__name__, *(f"{key}={value}" for key, value in variant.items())])
            SCENARIOS[name] = functools.partial(function, **variant)

    return register


def my_rows():
    return IDS.chunk(dist.get_world_size())[dist.get_rank()]


@functools.cache
def mesh(*shape):
    return init_device_mesh(
        "cpu", shape or (dist.get_world_size(),), mesh_dim_names=("dp", "tp")[-len(shape or [1]) :]
    )


def compiled_layers(layers, backend):
    for layer in layers:
        layer.compile(backend=backend, fullgraph=True)


@scenario({}, {"checkpointed": True})
def ddp(checkpointed=False):
    model = trained(Net(checkpointed=checkpointed))
    wrapped = DistributedDataParallel(model)
    assert_gradients(wrapped, model, expected_gradients(model), my_rows())
    assert not wrapped.will_sync_module_buffers()  # so one rank can still evaluate alone


@scenario()
def ddp_with_graph_splits():
    model, backend = trained(Net()), Passes(then="aot_eager", schedule="two_phase")
    wrapped = torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.003), backend=backend)
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        assert_gradients(wrapped, model, expected_gradients(model), my_rows())
    assert len(backend.graphs) > 2
    assert len(backend.calls(fused_read)) == 4


def shard(model, layers, over=None, **options):
    for module in (*layers, model):
        fully_shard(module, mesh=over or mesh(), **options)
    return model


@scenario({}, {"checkpointed": True}, {"compiled": True})
def fsdp2(checkpointed=False, compiled=False):
    model, backend = trained(Net(checkpointed=checkpointed)), Passes(then="aot_eager")
    expected = expected_gradients(model)
    compiled_layers(model.layers if compiled else [], backend)
    assert_gradients(shard(model, model.layers), model, expected, my_rows())
    assert len(backend.calls(fused_read)) == 4 * compiled


@scenario()
def fsdp2_under_an_outer_compile():
    model, backend = trained(Net()), Passes()
    expected = expected_gradients(model)
    assert_gradients(torch.compile(shard(model, model.layers), backend=backend), model, expected, my_rows())
    assert len(backend.calls(fused_read)) == 4


@scenario()
def fsdp2_with_reentrant_checkpoints():
    model = trained(llama(use_cache=False)).train()
    expected = expected_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_gradients(shard(model, model.model.layers), model, expected, my_rows())


@scenario()
def fsdp2_mixed_precision():
    model = trained(llama(layers=2))
    expected = expected_gradients(model)
    shard(model, model.model.layers, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_gradients(model, model, expected, my_rows(), tolerance=0.2)
    assert all(query.grad.dtype == torch.float32 for query in attnres_fx.queries(model))


def from_meta(**options):
    with torch.device("meta"):
        model = attnres_fx.apply(llama(layers=2), **{"block_size": 2, **options})
    shard(model, model.model.layers).to_empty(device="cpu")
    model.init_weights()
    return model


@scenario()
def fsdp2_from_the_meta_device():
    model = from_meta()
    for _, rule in named_rules(model):
        assert rule.query.full_tensor().eq(0).all()
        assert rule.gain.full_tensor().eq(1).all()
    source = trained(llama(layers=2))
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, source.state_dict() if dist.get_rank() == 0 else {}, options=options)
    assert_gradients(model, model, expected_gradients(source), my_rows())


@scenario()
def fsdp2_checkpoints():
    folder, model = Path(sys.argv[1], "dcp"), trained(llama(layers=2))
    expected = expected_gradients(model)
    shard(model, model.model.layers)
    optimizer = torch.optim.AdamW(attnres_fx.param_groups(model, 0.0))
    loss_of(model(my_rows()), my_rows()).backward()
    optimizer.step()
    dcp.save(dict(zip("mo", states.get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)

    restored = from_meta()
    resumed = torch.optim.AdamW(attnres_fx.param_groups(restored, 0.0))
    state = dict(zip("mo", states.get_state_dict(restored, resumed), strict=True))
    dcp.load(state, checkpoint_id=folder)
    states.set_state_dict(restored, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_gradients(restored, restored, expected, my_rows())
    ours, theirs = attnres_fx.queries(restored)[-1], attnres_fx.queries(model)[-1]
    assert torch.equal(
        resumed.state[ours]["exp_avg"].to_local(), optimizer.state[theirs]["exp_avg"].to_local()
    )

    with pytest.raises(dcp.CheckpointException, match="_extra_state"):
        dcp.load({"m": from_meta(block_size=1)}, checkpoint_id=folder)
    with pytest.raises(CheckpointError, match=r"torch\.distributed\.checkpoint"):
        attnres_fx.save(model, folder)
    whole = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    model.save_pretrained(folder / "whole", state_dict=whole, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    plain = attnres_fx.from_pretrained(folder / "whole")
    assert_gradients(plain, plain, expected, IDS)


def parallelize(model, stream, over=None, norm=tp.SequenceParallel):
    """`stream` is how the residual stream travels: whole or by tokens, as DTensors or as local tensors."""
    tokens, local = Shard(1) if "tokens" in stream else Replicate(), "local" in stream
    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=tokens, use_local_output=local),
        "layers.*.up?": tp.ColwiseParallel(input_layouts=tokens),
        "layers.*.down?": tp.RowwiseParallel(output_layouts=tokens, use_local_output=local),
        "head": tp.ColwiseParallel(input_layouts=tokens, output_layouts=Replicate()),
    }
    if "tokens" in stream:
        plan |= {"layers.*.norm?": norm(use_local_output=local), "norm": norm(use_local_output=local)}
    elif not local:
        plan["embed"] = tp.ColwiseParallel(output_layouts=Replicate(), use_local_output=False)
        for module in model.modules():
            if isinstance(module, nn.RMSNorm):
                distribute_module(module, mesh())
    return tp.parallelize_module(model, over or mesh(), plan)


STREAMS = [{"stream": stream} for stream in ("whole,local", "whole", "tokens,local", "tokens")]


@scenario(
    *STREAMS,
    *({**stream, "declared": True} for stream in STREAMS),
    {"stream": "tokens", "uneven": True},
    {"stream": "tokens,local", "compiled": True},
    {"stream": "tokens", "declared": True, "compiled": True},
)
def tensor_parallel(stream, declared=False, uneven=False, compiled=False):
    model, ids = trained(Net()), IDS[:1, :7] if uneven else IDS
    expected, backend = expected_gradients(model, ids), Passes(then="aot_eager", schedule="two_phase")
    parallelize(model, stream)
    if declared:
        attnres_fx.distribute_reads(model, mesh(), sequence_parallel="tokens" in stream)
    run = torch.compile(model, backend=backend, fullgraph=True) if compiled else model
    assert_gradients(run, model, expected, ids)
    assert len(backend.calls(fused_read)) == 4 * compiled
    assert all(
        type(query.grad) is (DTensor if declared else torch.Tensor) for query in attnres_fx.queries(model)
    )


@scenario(*STREAMS[2:])
def sequence_parallel_with_fsdp2(stream):
    model, grid = trained(Net(checkpointed=True)), mesh(dist.get_world_size() // 2, 2)
    expected = expected_gradients(model)
    shard(parallelize(model, stream, grid["tp"]), model.layers, grid["dp"])
    assert_gradients(model, model, expected, IDS.chunk(grid["dp"].size())[grid["dp"].get_local_rank()])


@scenario()
def tensor_parallel_llama():
    model = trained(llama(layers=2))
    expected = expected_gradients(model)
    styles = {"colwise": tp.ColwiseParallel, "rowwise": tp.RowwiseParallel}
    plan = {f"model.{path}": styles[style]() for path, style in model.config.base_model_tp_plan.items()}
    assert_gradients(tp.parallelize_module(model, mesh(), plan), model, expected, IDS)


class OwnStyle(tp.SequenceParallel):
    @staticmethod
    def _prepare_input_fn(placements, module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, placements, run_check=False)

    @staticmethod
    def _prepare_output_fn(local, module, output, mesh):
        return output.to_local()


@scenario()
def unknown_token_shards_are_refused_until_declared():
    model = trained(Net())
    expected = expected_gradients(model)
    parallelize(model, "tokens,local", norm=OwnStyle)
    with pytest.raises(StreamError, match="distribute_reads"):
        model(IDS)
    attnres_fx.distribute_reads(model, mesh(), sequence_parallel=True)
    assert_gradients(model, model, expected, IDS)


@scenario(*STREAMS[2:])
def other_rules_refuse_to_train_on_token_shards(stream):
    model = trained(Net(), rule="highway")
    expected = model(IDS)
    with torch.no_grad():
        assert reference.relative_error(parallelize(model, stream)(IDS), expected) < 1e-5
    with pytest.raises(StreamError, match="Highway does not sum"):
        model(IDS)


@scenario(*STREAMS[2:])
def sharded_prefill(stream):
    """The reads add no communication, and hold one rank's share of the sources."""

    @torch.no_grad()
    def collectives(model):
        with CommDebugMode() as counter:
            model(IDS)
        return counter.get_total_counts()

    @torch.no_grad()
    def source_bytes(model):
        held = []
        with named_rules(model)[-1][1].register_forward_hook(lambda _, args, output: held.extend(output[1])):
            model(IDS)
        return sum((source + 0).untyped_storage().nbytes() for source in held)

    model = trained(Net())
    whole = source_bytes(model)
    assert (
        source_bytes(parallelize(model, stream)) * dist.get_world_size() == whole == 3 * IDS.numel() * 16 * 4
    )
    assert collectives(model) == collectives(parallelize(Net(), stream))


def main(folder, rank, ranks, *prefixes):
    torch.set_num_threads(1)
    store, wait = f"file://{folder}/store", timedelta(seconds=180)
    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(ranks), timeout=wait)
    failures = {}
    for name, run in SCENARIOS.items():
        if name.startswith(prefixes):
            torch.compiler.reset()
            try:
                run()
                failures[name] = ""
            except (Exception, pytest.fail.Exception, dcp.CheckpointException):
                failures[name] = traceback.format_exc()
            Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(1)  # DTensor keeps gloo's threads alive, and one that frees a tensor during exit aborts


if __name__ == "__main__":
    main(*sys.argv[1:])
