"""The backend's passes, run on the CPU kernels without Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from attnres_fx.codegen import kernels
from attnres_fx.codegen.listing import launches_of
from attnres_fx.codegen.read_plan import MOST_NEAR
from attnres_fx.codegen.steps import far_mix, fused_read, score_sources
from attnres_fx.passes.cost import choose_groups, prices_for, recomputing_is_cheap
from attnres_fx.passes.fuse import reads_in
from attnres_fx.passes.graph import op_name
from tests import models, reference
from tests.chains import NORMS, Chain, Passes, errors, results


def check(model, x=None, tolerance=1e-11, then="eager", **options):
    backend = Passes(then, **{"schedule": "two_phase", **options})
    x = torch.randn(2, 3, 24, dtype=torch.float64) if x is None else x
    found = errors(torch.compile(model.to(x.dtype), backend=backend, fullgraph=True), model, x)
    assert max(found.values()) < tolerance, found
    return backend


def names(backend):
    return {op_name(node) for module in backend.graphs for node in module.graph.nodes}


@pytest.mark.parametrize(
    ("block", "schedule"), [(1, "two_phase"), (3, "two_phase"), (9, "auto"), (2, "direct")]
)
def test_matches_the_definition_with_no_add_or_norm_left(block, schedule):
    backend = check(Chain(writes=8, block=block), schedule=schedule)
    assert len(backend.calls(fused_read)) == 8
    assert bool(backend.calls(far_mix)) == (schedule == "two_phase")
    assert len(backend.calls(torch.rms_norm) + backend.calls(F.rms_norm)) == 1  # the embedding's
    assert not names(backend) & {"add", "read"}


@pytest.mark.parametrize("norm", NORMS)
def test_norms(norm):
    steps = check(Chain(writes=4, norm=norm, fanout=3)).calls(fused_read)
    assert [step.kwargs["copies"] for step in steps] == ([0] * 4 if norm == "unknown" else [3, 3, 3, 1])


class Odd(Chain):
    """A chain in which `change(index, sources)` and `use(index, read)` may do something unusual."""

    def __init__(self, change=lambda index, sources: sources, use=lambda index, read: (read, 0)):
        super().__init__()
        self.change, self.use = change, use

    def forward(self, x):
        sources, update, extras = [x], x.sin(), 0
        for index, query in enumerate(self.queries):
            sources = [*sources[:-1], sources[-1] + update] if index % 2 else [*sources, update]
            gain = self.gains[index].flip(0) if index == 4 else 2 * self.gains[index] if index % 3 else None
            hidden, extra = self.use(index, self.read(self.change(index, sources), query, gain, 1e-6, 1.0))
            update = self.norm(hidden, self.weights[index], None).view(x.shape).sin()
            extras = extras + extra
        return update + extras


def overwrite_a_source(index, sources):
    if index == 3:
        sources[1].mul_(2)
    return sources


@torch.no_grad()
def without_gradient(value):
    return value.cos()


@torch.library.custom_op("attnres_tests::add", mutates_args=())
def not_an_add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left - right


not_an_add.register_fake(lambda left, right: left - right)
not_an_add.register_autograd(lambda ctx, gradient: (gradient, -gradient))

ODDITIES = {
    "a user's op named add": dict(change=lambda index, sources: [*sources, not_an_add(*sources[:2])]),
    "reversed sources": dict(change=lambda index, sources: sources[::-1]),
    "a source twice": dict(change=lambda index, sources: [*sources, sources[0], sources[-1]]),
    "a sliding window": dict(change=lambda index, sources: [sources[0], *sources[1:][-2:]]),
    "one source": dict(change=lambda index, sources: sources[-1:] if index == 3 else sources),
    "the sum used first": dict(change=lambda index, sources: [*sources, sources[-1].cos()]),
    "the read used twice": dict(use=lambda index, read: (read, read.cos())),
    "two norms": dict(use=lambda index, read: (read, F.layer_norm(read, (24,)))),
    "a reshape": dict(use=lambda index, read: (read.reshape(-1, 24), 0)),
    "a read changed in place": dict(use=lambda index, read: (read.add_(1), 0)),
    "a copy in place": dict(use=lambda index, read: (torch.empty_like(read).copy_(read), 0)),
    "no_grad between": dict(use=lambda index, read: (read, without_gradient(read) if index == 2 else 0)),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_unusual_chains(oddity):
    assert len(check(Odd(**ODDITIES[oddity])).calls(fused_read)) == 6


@torch.no_grad()
def test_a_source_changed_in_place_is_read_afresh():
    model, x = Odd(change=overwrite_a_source).double(), torch.randn(3, 24, dtype=torch.float64)
    compiled = torch.compile(model, backend=Passes(schedule="two_phase"), fullgraph=True)
    torch.testing.assert_close(compiled(x), model.textbook()(x))


def test_frozen_parts():
    model = Chain(fanout=1).double()
    (
        model.weights.requires_grad_(False),
        model.gains.requires_grad_(False),
        model.maps[:2].requires_grad_(False),
    )
    x, twin = torch.randn(3, 24, dtype=torch.float64), model.textbook()
    torch.compile(model, backend=Passes(schedule="two_phase"))(x).sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_strided_input():
    check(Chain(writes=4), torch.randn(24, 3, 2, dtype=torch.float64).permute(2, 1, 0))


def test_empty_input():
    model = Chain(writes=2)
    found = results(torch.compile(model, backend=Passes("aot_eager")), model, torch.randn(0, 3, 24))
    assert found["output"].shape == (0, 3, 24) and not found["queries"].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_worse_than_the_definition(dtype):
    model, x = Chain(writes=8, block=3, width=96).to(dtype), torch.randn(64, 96).to(dtype)
    plain = model.textbook(dtype)
    ours, theirs = (
        errors(torch.compile(model, backend=Passes(schedule="two_phase")), model, x),
        errors(plain, plain, x),
    )
    assert all(ours[name] <= theirs[name] for name in ours), (ours, theirs)


def test_autocast_casts_are_absorbed():
    model, backend = Chain(writes=4, fanout=1), Passes("aot_eager", schedule="two_phase")
    found = errors(torch.autocast("cpu")(torch.compile(model, backend=backend)), model, torch.randn(16, 24))
    assert max(found.values()) < 0.05
    assert [step.kwargs["normed"] for step in backend.calls(fused_read)] == [torch.bfloat16] * 3 + [
        torch.float32
    ]
    casts = [node for node in backend.graphs[0].graph.nodes if op_name(node) == "to"]
    assert [cast.args[0].op for cast in casts] == ["placeholder"]  # the embedding, for the far passes


@pytest.mark.parametrize(
    ("writes", "sums"),
    [
        (torch.bfloat16, [torch.bfloat16, torch.float32, torch.bfloat16] * 2),
        (torch.float16, [torch.float32] * 6),
    ],
)
def test_under_autocast_only_running_sums_stay_in_fp32(writes, sums):
    model, x = Chain(writes=6, block=3, width=128, fanout=1), torch.randn(64, 128)
    backend, autocast = Passes("aot_eager", schedule="two_phase"), torch.autocast("cpu", writes)
    ours, uncompiled = (
        errors(autocast(torch.compile(model, backend=backend)), model, x),
        errors(autocast(model), model, x),
    )
    assert [step.kwargs["summed"] for step in backend.calls(fused_read)] == sums
    assert all(ours[name] <= 1.3 * uncompiled[name] for name in ours), (ours, uncompiled)


def test_sources_of_two_dtypes():
    model, x = Odd(change=lambda index, sources: sources), torch.randn(16, 24)
    model.norm = lambda hidden, weight, _: F.rms_norm(hidden, (24,), weight).bfloat16()
    compiled = torch.compile(model, backend=Passes(schedule="two_phase"))
    found, expected = results(compiled, model, x), results(model, model, x)
    assert all(reference.relative_error(found[name], expected[name]) < 0.03 for name in expected)


def test_a_fragment_takes_and_returns_sources():
    model = Chain().double()
    state = [value.requires_grad_() for value in torch.randn(4, 3, 24, dtype=torch.float64).clone()]
    outputs = [
        layer(4, *state)
        for layer in (
            torch.compile(model.layer, backend=Passes("aot_eager", schedule="two_phase")),
            model.textbook().layer,
        )
    ]
    gradients = [torch.autograd.grad(sum(value.sin().sum() for value in output), state) for output in outputs]
    torch.testing.assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]))


def test_rewritten_model_with_dynamic_shapes_compiles_once():
    model, backend = models.rewritten(depth=2, block_size=2), Passes("aot_eager", schedule="two_phase")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    models.assert_computes_attnres(model, compiled, ids=models.tokens(2, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        models.assert_computes_attnres(model, compiled, ids=models.tokens(3, 70))
    assert all(step.kwargs["copies"] for step in backend.calls(fused_read))


class Partitioned:
    """Keeps the forward and backward graphs that the partitioner makes."""

    def __call__(self, module, inputs):
        self.graphs = []

        def keep(graph, _):
            self.graphs.append(graph.graph)
            return make_boxed_func(graph)

        return aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)(
            module, inputs
        )

    def saved_vectors(self):
        values = [node.meta["val"] for node in self.graphs[1].find_nodes(op="placeholder")]
        return (
            len({value.untyped_storage() for value in values if value.shape == (2, 3, 24)}) - 1
        )  # the tangent

    def backward(self, op):
        return self.graphs[1].find_nodes(op="call_function", target=op)


def test_autograd_sums_no_gradient_of_a_source():
    check(Chain(), then=(graphs := Partitioned()), recompute=False)
    sums = [
        node for node in graphs.backward(torch.ops.aten.add.Tensor) if node.meta["val"].shape == (2, 3, 24)
    ]
    assert len(sums) <= 3  # around the embedding's norm
    assert not graphs.backward(kernels.mix_forward)


def test_the_cpu_recomputes_the_mixes():
    check(Chain(), then=(graphs := Partitioned()))
    assert graphs.backward(kernels.mix_forward)


@pytest.mark.parametrize(("width", "dtype"), [(768, torch.float32), (512, torch.bfloat16)])
def test_a_gpu_recomputes_the_mixes_of_a_transformer_and_not_of_a_bare_chain(width, dtype):
    stream, layers = torch.empty(4096, width, dtype=dtype, device="meta"), 12
    assert recomputing_is_cheap(stream, 2 * layers, weights=12 * width**2 * layers)
    assert not recomputing_is_cheap(stream, 2 * layers, weights=0)


def test_a_memory_budget_recomputes_the_mixes(monkeypatch):
    monkeypatch.setattr("attnres_fx.passes.schedule.recomputing_is_cheap", lambda *_: False)
    check(Chain(), then=(roomy := Partitioned()))
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.99):
        check(Chain(), then=(short := Partitioned()))
    assert short.backward(kernels.mix_forward)
    assert short.saved_vectors() <= roomy.saved_vectors() - 6


def test_checkpointed_layers_share_a_schedule_and_save_one_vector_each():
    backend = check(Chain(writes=8, block=4, checkpointed=True), then=(graphs := Partitioned()))
    assert backend.calls(far_mix) and graphs.backward(kernels.mix_forward)
    assert graphs.saved_vectors() <= 1 + 4


def test_selective_checkpoint_regions_are_entered():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)

    class Selective(Chain):
        def layer(self, *state):
            return checkpoint(super().layer, *state, use_reentrant=False, context_fn=contexts)

    model, backend = Selective(writes=4).double(), Passes("aot_eager")
    plain = Chain(writes=4).double()
    plain.load_state_dict(model.state_dict())
    x, twin = torch.randn(3, 24, dtype=torch.float64), plain.textbook()
    found = results(torch.compile(model, backend=backend, fullgraph=True), model, x)
    torch.testing.assert_close(found, results(twin, twin, x))
    regions = list(backend.graphs[0].children())
    assert len(regions) == 2 and not any(reads_in(region.graph) for region in regions)


def test_sources_that_a_middle_group_leaves_out():
    class Gap(Chain):
        def forward(self, x):
            read, waves = x, [(x * pitch).cos() for pitch in range(1, 9)]
            for index, (query, gain) in enumerate(zip(self.queries, self.gains, strict=True)):
                seen = waves[4:] if index // 4 == 1 else waves[:4]
                read = self.read([x, *seen, read.sin()], query, gain, 1e-6, 1.0)
            return read

    steps = check(Gap(writes=12)).calls(score_sources)
    windows = sorted((step.kwargs["first"], *step.kwargs["sizes"]) for step in steps)
    assert windows == [(0, 4), (0, 4, 4, 4), (4, 4), (8, 4)]


def test_one_read_of_300_sources():
    model, backend = Chain(writes=1).double(), Passes()
    sources = [value.requires_grad_() for value in torch.randn(300, 2, 24, dtype=torch.float64).clone()]
    outputs = [
        read(sources, model.queries[0], model.gains[0], 1e-6, 1.0)
        for read in (torch.compile(model.read, backend=backend), model.textbook().read)
    ]
    gradients = [torch.autograd.grad(output.sin().sum(), [*sources, model.queries[0]]) for output in outputs]
    torch.testing.assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]))
    assert backend.calls(far_mix)


def launches(writes, block, tokens, training):
    with torch.device("meta"):
        model, x = Chain(writes, block, width=2048).bfloat16(), torch.empty(tokens, 2048).bfloat16()
    backend = Passes(lambda module, inputs: lambda *_: [x])
    with torch.set_grad_enabled(training):
        torch.compile(model, backend=backend, fullgraph=True)(x.requires_grad_(training))
        return launches_of(backend.graphs[0])


@pytest.mark.parametrize(
    ("writes", "block", "training", "vectors"), [(48, 6, False, 6.5), (48, 6, True, 16), (24, 1, True, 29.5)]
)
def test_traffic_per_write(writes, block, training, vectors):
    moved = sum(launch.bytes_moved for launch in launches(writes, block, 16_384, training))
    assert 4 < moved / (writes * 16_384 * 2048 * 2) < vectors


def test_an_observer_can_list_the_launches():
    def observer(stage, module):
        found[stage] = [launch.template for launch in launches_of(module)]

    found = {}
    check(Chain(writes=1), then="aot_eager", schedule="direct", observer=observer)
    assert found["captured"] == []
    assert found["relayed"] == ["read_forward", "read_backward", "sum_shares"]


def test_decoding_launches_one_kernel_a_write():
    assert [launch.name for launch in launches(16, 2, 64, False)] == ["attnres_read_forward"] * 16


def test_groups_of_a_long_full_chain_stay_near_its_square_root():
    stream = nn.Parameter(torch.empty(16_384, 2048, dtype=torch.bfloat16, device="meta"))
    counts = range(2, 402)
    groups = choose_groups(
        counts, [(1 << count - 1) - 1 for count in counts], prices_for(stream, "auto", False)
    )
    assert [group.start for group in groups] == [0, *(group.stop for group in groups[:-1])]
    assert 13 <= len(groups) <= 50
    assert all(counts[group.stop - 1] - group.far.bit_count() <= MOST_NEAR for group in groups)
