"""Planning, materialising and refusing, and stages on a group of one process."""

import copy
import gc
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model
from torch import nn
from torch.distributed.pipelining import ScheduleLoopedBFS
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import attnres_fx
from attnres_fx.errors import CheckpointError, NotAppliedError, OptionError, PipelineError
from attnres_fx.passes.cuts import SLACK
from attnres_fx.pipeline import partition
from tests import reference
from tests.chains import Passes
from tests.pipeline_models import (
    BATCH,
    STREAM_BYTES,
    TOKENS,
    WIDTH,
    Net,
    assert_gradients_match,
    join,
    llama,
    loss_fn,
    tokens,
    twins,
)
from tests.zoo import ZOO


@pytest.fixture
def alone(tmp_path):
    join(0, 1, tmp_path)
    yield
    dist.destroy_process_group()


def on_one_rank(model, example=None, loss=loss_fn, stages=3, compile=False, **options):
    plan = partition(
        model, tokens() if example is None else example, ranks=1, stages_per_rank=stages, **options
    )
    stages = plan.stages(0, "cpu", compile=compile)
    return ScheduleLoopedBFS(stages, 2, loss), stages


def assert_trains_like(whole, schedule, stages, tolerance=1e-10):
    ids = tokens(2)
    logits, expected = schedule.step(ids, target=ids), whole(ids)
    loss_fn(expected, ids).backward()
    assert reference.relative_error(logits, expected) < tolerance
    assert_gradients_match([stage.submod for stage in stages], whole, tolerance)


def whole_state(plan):
    modules = [module for rank in sorted(set(plan.ranks)) for module in plan.modules(rank, "cpu")]
    return {name: tensor for module in modules for name, tensor in module.state_dict().items()}


def edited(edit):
    """A `Net` whose second sublayer's output goes through `edit(model, update)`."""
    model = Net(4)
    model.register_buffer("count", torch.zeros(()))
    model.layers[1].register_forward_hook(lambda module, args, update: edit(model, update))
    return model


def test_figure_3_of_the_paper():
    model = Net(16, 4).double()
    cached, uncached = (
        partition(model, tokens(), ranks=4, stages_per_rank=2, cache=on) for on in (True, False)
    )
    assert cached.cuts == uncached.cuts == [2, 4, 6, 8, 10, 12, 14]
    assert cached.sent == [2, 2, 3, 2, 2, 2, 2]
    assert uncached.sent == [2, 2, 3, 3, 4, 4, 5]
    assert cached.uncached_bytes == uncached.bytes == [count * STREAM_BYTES for count in uncached.sent]
    assert "embedding, block 1, running sum" in str(cached)
    assert str(cached).split()[-3:] == ["15", f"{15 * STREAM_BYTES:,}", f"{23 * STREAM_BYTES:,}"]


@pytest.mark.parametrize("seed", range(6))
def test_an_edge_carries_exactly_the_sources_that_the_receiver_has_not_seen(seed):
    draw = random.Random(seed)
    ranks, per_rank, size = draw.randint(2, 3), draw.randint(2, 3), draw.randint(1, 5)
    cuts = sorted(draw.sample(range(1, 11), ranks * per_rank - 1))
    placement = ("loop", "v")[seed % 2]
    plan = partition(
        Net(10, size), tokens(), ranks=ranks, stages_per_rank=per_rank, cuts=cuts, placement=placement
    )
    seen, expected = [set() for _ in range(ranks)], []
    for edge, cut in enumerate(cuts):
        sources = {"embedding", *(range(start, min(start + size, cut)) for start in range(0, cut, size))}
        seen[plan.ranks[edge]] |= sources
        expected.append(len(sources - seen[plan.ranks[edge + 1]]))
    assert plan.sent == expected


@pytest.mark.parametrize("vocab", [11, 150, 3000])
def test_no_other_cuts_have_a_cheaper_slowest_stage(vocab):
    model = Net(9, vocab=vocab)
    segments = partition(model, tokens(), ranks=10).costs
    slowest = [
        max(sum(segments[start:stop]) for start, stop in itertools.pairwise([0, *cuts, 10]))
        for cuts in itertools.combinations(range(1, 10), 3)
    ]
    plan = partition(model, tokens(), ranks=4)
    assert max(plan.costs) <= SLACK * min(slowest)
    assert (plan.cuts[-1] == 9) == (vocab == 3000)


def test_ranks_get_equal_shares_when_stages_cannot():
    plan = partition(Net(10, 10), tokens(), ranks=2, stages_per_rank=2)
    writes = [stop - start for start, stop in itertools.pairwise([0, *plan.cuts, 10])]
    assert sum(writes[::2]) == sum(writes[1::2])


def test_of_equally_balanced_cuts_the_one_that_sends_less_wins():
    model = Net(5, 1)
    model.layers[2].up, model.layers[2].down = nn.Identity(), nn.Identity()
    for index in (0, 1, 3, 4):
        width = 4000 if index < 2 else 3950
        model.layers[index].up, model.layers[index].down = nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)
    model.layers = nn.ModuleList(reversed(model.layers))
    later = partition(model, tokens(), ranks=2, cuts=[3])
    plan = partition(model, tokens(), ranks=2)
    assert max(later.costs) < max(plan.costs)
    assert plan.cuts == [2]


def test_a_mask_travels_once_to_each_rank_and_not_as_what_is_made_of_it():
    plan = partition(Net().double(), {"ids": tokens(), "mask": tokens() > 2}, ranks=2, stages_per_rank=2)
    extra = [size - count * STREAM_BYTES for size, count in zip(plan.bytes, plan.sent, strict=True)]
    assert extra == [BATCH * TOKENS, 0, 0]


def test_a_meta_llama_is_materialised_by_rank_and_starts_the_same_in_every_layout():
    def plan_for(**layout):
        with torch.device("meta"):
            model = attnres_fx.apply(llama(tie_word_embeddings=True), blocks=4)
            return model, partition(model, torch.zeros(BATCH, TOKENS, dtype=torch.long), **layout)

    model, plan = plan_for(ranks=4)
    (module,) = plan.modules(1, "cpu")
    real = {name for name, parameter in model.named_parameters() if not parameter.is_meta}
    assert real == dict(module.named_parameters()).keys()
    assert torch.equal(module.get_buffer("model.rotary_emb.inv_freq"), llama().model.rotary_emb.inv_freq)

    state, other = whole_state(plan), whole_state(plan_for(ranks=2, stages_per_rank=3)[1])
    assert state.keys() == model.state_dict().keys()
    assert all(torch.equal(state[name], other[name]) for name in state)
    assert all(not query.any() for query in attnres_fx.queries(model))
    assert all(tensor.eq(1).all() for name, tensor in state.items() if name.endswith("gain"))
    first, last = (state[f"model.layers.{index}.mlp.up_proj.weight"] for index in (0, 3))
    assert first.std() == pytest.approx(0.02, rel=0.2)
    assert not torch.equal(first, last)


def test_a_stage_refuses_weights_of_another_block_size_and_a_plan_another_rule():
    (module,) = partition(attnres_fx.apply(llama(2), block_size=2), tokens(), ranks=2).modules(0, "cpu")
    before = [parameter.clone() for parameter in module.parameters()]
    with pytest.raises(CheckpointError, match="block_size=1"):
        module.load_state_dict(attnres_fx.apply(llama(2), block_size=1).state_dict(), strict=False)
    assert all(map(torch.equal, before, module.parameters()))
    with pytest.raises(PipelineError, match="Highway rule"):
        partition(attnres_fx.apply(llama(2), rule="highway"), tokens(), ranks=2)


def test_a_checkpoint_moves_between_one_device_and_any_layout(tmp_path):
    def build():
        model = Net(tied=True)
        model.layers[5].spare = nn.Linear(2, 2)
        return model

    whole = build()
    save_model(whole, tmp_path / "model.safetensors")  # under one of the tied names only
    saved = load_file(tmp_path / "model.safetensors")
    for layout in ({"ranks": 2, "stages_per_rank": 2}, {"ranks": 3}):
        gathered = {}
        for rank in range(layout["ranks"]):
            with torch.device("meta"):
                model = build()
            for module in partition(model, tokens(), **layout).modules(rank, "cpu"):
                assert not module.load_state_dict(saved, strict=False).missing_keys
                gathered |= module.state_dict()
        saved, restored = gathered, build()
        restored.load_state_dict(saved)
        assert all(map(torch.equal, restored.parameters(), whole.parameters()))


@pytest.mark.parametrize("weight", [nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1, dtype=torch.bool))])
def test_a_weight_that_nothing_initialises_must_be_filled_before_the_first_step(alone, weight):
    model = edited(lambda model, update: update * model.scale)
    model.scale = weight
    schedule, stages = on_one_rank(model.to("meta"), stages=1)
    with pytest.raises(PipelineError, match="'scale'"):
        schedule.step(tokens(2), target=tokens(2))
    stages[0].submod.load_state_dict({"scale": weight}, strict=False)
    assert schedule.step(tokens(2), target=tokens(2)).isfinite().all()
    assert not model.layers[0].query.any()


class Checkpointed(Net):
    def __init__(self, *args, reentrant, **options):
        super().__init__(*args, **options)
        for layer in self.layers:
            layer.forward = lambda *args, run=layer.forward: checkpoint(run, *args, use_reentrant=reentrant)


@pytest.mark.parametrize("how", ["option", "reentrant", "non-reentrant"])
def test_checkpointing_saves_memory_and_changes_no_gradient(alone, how):
    def saved_bytes(model, **options):
        schedule, stages = on_one_rank(model.double(), **options)
        storages = {}

        def count(tensor):
            if not isinstance(tensor, nn.Parameter):
                storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            return tensor

        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            schedule.step(tokens(2), target=tokens(2))
        return sum(storages.values()), [stage.submod for stage in stages]

    plain = twins(dropout=0.2)[0]
    if how == "option":
        size, modules = saved_bytes(twins(dropout=0.2)[0], checkpoint=True, cuts=[2, 5])
    else:
        size, modules = saved_bytes(
            twins(dropout=0.2, cls=Checkpointed, reentrant=how == "reentrant")[0], cuts=[2, 5]
        )
    assert size < 0.5 * saved_bytes(plain, cuts=[2, 5])[0]
    assert_gradients_match(modules, plain)


class Awkward(Net):
    """One table of queries, a first read, a transposed embedding, a counting buffer and two outputs."""

    def __init__(self, **options):
        super().__init__(4, **options)
        self.queries = nn.Parameter(torch.randn(5, WIDTH))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        with torch.no_grad():
            self.calls += 1
        mask = torch.ones(TOKENS, 1, dtype=torch.float64)
        mask[:2] = torch.tensor([0.5])
        sources = [self.embed(ids.T.contiguous()).transpose(0, 1) * 2]
        for index, layer in enumerate(self.layers):
            x = self.read(sources, self.queries[index])
            shared = sources[0].transpose(0, 1).view(-1).view(TOKENS, -1, WIDTH).transpose(0, 1)
            sources.append(layer(x + shared, mask))
        return {"logits": self.head(self.read(sources, self.queries[-1])), "embedding": sources[0]}


def test_an_awkward_model(alone):
    model, whole = twins(cls=Awkward)
    schedule, stages = on_one_rank(
        model, loss=lambda out, ids: loss_fn(out[0], ids) + out[1].mean(), stages=4
    )
    ids, expected = tokens(2), whole(tokens(2))
    schedule.step(ids, target=ids)
    (loss_fn(expected["logits"], ids) + expected["embedding"].mean()).backward()
    assert_gradients_match([stage.submod for stage in stages], whole)
    torch.testing.assert_close(schedule.eval(ids, target=ids), tuple(expected.values()))
    assert model.calls == 4


@pytest.mark.parametrize("name", ["gpt2", "opt", "mixtral", "t5", "timm_vit", "llama_lora"])
def test_third_party_models(alone, name):
    def build():
        torch.manual_seed(0)
        model, inputs = ZOO[name].build()
        inputs = {key: value for key, value in inputs.items() if key != "use_cache"}
        attnres_fx.apply(model.eval(), inputs, block_size=2)
        for query in attnres_fx.queries(model):
            nn.init.normal_(query, std=0.3)
        return model, inputs

    def loss_of(output, target=None):
        return (output if isinstance(output, torch.Tensor) else output[0]).square().mean()

    (model, inputs), (whole, _) = build(), build()
    stages = partition(model, inputs, ranks=1, stages_per_rank=4).stages(0, "cpu")
    ScheduleLoopedBFS(stages, 1, loss_of).step(**inputs, target=torch.zeros(1))
    loss_of(whole(**inputs)).backward()
    for stage in stages:
        for key, parameter in stage.submod.named_parameters():
            torch.testing.assert_close(parameter.grad, whole.get_parameter(key).grad, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_stages_run_through_the_fused_backend(alone):
    model, whole = twins(4, 2)
    schedule, stages = on_one_rank(model.float(), stages=2, compile=True, cuts=[3])
    assert_trains_like(whole, schedule, stages, 1e-4)
    with torch.profiler.profile() as profile:
        schedule.step(tokens(2), target=tokens(2))
    names = [event.name for event in profile.events()]
    assert names.count("CompiledFunctionBackward") == 4
    assert "attnres::read" not in names


def test_each_stage_of_a_checkpointed_llama_is_one_fused_graph(alone):
    model = attnres_fx.apply(llama(2), block_size=2)
    for query in attnres_fx.queries(model):
        nn.init.normal_(query)
    whole, backend = copy.deepcopy(model), Passes()
    model.gradient_checkpointing_enable()
    schedule, stages = on_one_rank(model, stages=2, cuts=[1])
    modules = [stage.submod for stage in stages]
    assert all("checkpoint(" in stage._graph.module.code for stage in stages)
    for stage in stages:
        stage.submod = torch.compile(stage.submod, backend=backend, fullgraph=True)
    schedule.step(tokens(2), target=tokens(2))
    loss_fn(whole(tokens(2)).logits, tokens(2)).backward()
    assert_gradients_match(modules, whole, 1e-4)
    assert [graph.code.count("fused_read(") for graph in backend.graphs] == [0, 4]


def test_a_failed_step_frees_the_cache_and_the_next_one_is_right(alone):
    model, whole = twins()
    schedule, stages = on_one_rank(model)
    storages = []

    def fail(module, inputs):
        storages.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in inputs)
        raise MemoryError

    with stages[2].submod.register_forward_pre_hook(fail), pytest.raises(MemoryError) as kept:
        schedule.step(tokens(2), target=tokens(2))
    assert not stages[0].cache.microbatches
    assert kept.traceback and storages and all(storage.expired() for storage in storages)
    assert_trains_like(whole, schedule, stages)


def test_losses_left_in_a_schedule_by_a_failed_step_are_never_used(alone):
    model, whole = twins()
    schedule, stages = on_one_rank(model)
    bad = torch.cat([tokens(), tokens() + 100])
    with pytest.raises(IndexError):
        schedule.step(tokens(2), target=bad)
    gc.collect()
    assert not stages[0].cache.microbatches
    with pytest.raises(PipelineError, match="build a new schedule"):
        schedule.step(tokens(2), target=tokens(2))
    model.zero_grad()
    assert_trains_like(whole, ScheduleLoopedBFS(stages, 2, loss_fn), stages)


def test_a_step_must_match_the_example(alone):
    model = Net(4)
    model.embed.requires_grad_(False)
    schedule, _ = on_one_rank(model)
    with pytest.raises(PipelineError, match=r"`ids` is torch.int64 \[3, 6\]"):
        schedule.step(tokens(3), target=tokens(3))
    with pytest.raises(PipelineError, match=r"`mask` is .* was absent"):
        schedule.step(ids=tokens(2), mask=tokens(2), target=tokens(2))
    model.embed.requires_grad_(True)
    with pytest.raises(PipelineError, match="Unfreeze it first"):
        schedule.step(tokens(2), target=tokens(2))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("pipeline_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reverse.register_fake(torch.empty_like)
reverse.register_autograd(lambda ctx, gradient: -gradient)


def test_a_custom_op_keeps_its_backward(alone):
    models = []
    for edit in (reverse, Reverse.apply):
        torch.manual_seed(0)
        models.append(edited(lambda model, update, edit=edit: edit(update)).double())
    assert_trains_like(models[1], *on_one_rank(models[0]))


LOOSE = torch.ones(1, requires_grad=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model, x: Reverse.apply(x), "autograd.Function Reverse"),
        (lambda model, x: x.register_hook(torch.neg) and x, "gradient hook"),
        (lambda model, x: x if x.sum() > 0 else -x, "cannot be exported"),
        (lambda model, x: x * random.random(), "draws from `random`"),
        (lambda model, x: setattr(model, "count", model.count + 1), r"assigns to \['count'\]"),
        (lambda model, x: x * LOOSE, "not registered"),
        (lambda model, x: torch.no_grad()(attnres_fx.read)([x, x], model.layers[0].query), "cannot be cut"),
    ],
)
def test_what_export_would_lose_is_refused(edit, message):
    model = edited(edit)
    before = model.state_dict(keep_vars=True)
    with pytest.raises(PipelineError, match=message):
        partition(model, tokens(), ranks=2)
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())


def test_no_cut_separates_the_users_of_a_buffer_that_changes():
    model = edited(lambda model, x: x * model.count.add_(1))
    model.layers[2].register_forward_hook(lambda module, args, x: x * model.count)
    assert partition(model, tokens(), ranks=2).cuts != [2]
    with pytest.raises(PipelineError, match=r"after write 2: .*changed in place"):
        partition(model, tokens(), ranks=2, cuts=[2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ranks": 0}, OptionError, "ranks=0"),
        ({"stages_per_rank": 1.5}, OptionError, "stages_per_rank=1.5"),
        ({"ranks": 10**9}, OptionError, "limit"),
        ({"placement": "w"}, OptionError, "placement"),
        ({"ranks": 4}, PipelineError, "2 writes allow 2"),
        ({"cuts": [1, 2]}, OptionError, "Pass 1 that rise"),
        ({"cuts": [3]}, OptionError, "from 1 to 2"),
        ({"cuts": ["layers.7"]}, OptionError, "layers.7"),
        ({"cuts": "head"}, OptionError, "list"),
        ({"example_inputs": None}, OptionError, "one microbatch"),
        ({"example_inputs": {"tokens": tokens()}}, PipelineError, "do not fit"),
        ({"example_inputs": (tokens(), object())}, PipelineError, "cannot take mask"),
        ({"model": Net(2, read=reference.read)}, NotAppliedError, "apply"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        partition(**{"model": Net(2), "example_inputs": tokens(), "ranks": 2, **options})


def test_stages_need_a_process_group_and_a_rank_of_the_plan():
    plan = partition(Net(2), tokens(), ranks=2)
    with pytest.raises(PipelineError, match="init_process_group"):
        plan.stages(0, "cpu")
    with pytest.raises(OptionError, match="from 0 to 1"):
        plan.modules(2, "cpu")
