"""The Triton kernels without a GPU: interpreted, built for sm_90, and inside Inductor's CUDA output."""

import contextlib
import re

import pytest
import torch

pytest.importorskip("triton")

from attnres_fx.codegen import kernels, mix_plan, read_plan, score_plan, softmax_plan
from attnres_fx.codegen.launch import H100_PROCESSORS, Runner
from attnres_fx.codegen.read_plan import ReadSpec
from attnres_fx.codegen.steps import far_softmax, score_sources, stack_directions
from tests.chains import Chain, Passes, errors
from tests.reference import relative_error
from tests.without_gpu import CudaOutput, build, interpreted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def interpreted_errors(model, x, schedule="two_phase", wrap=lambda run: run):
    with interpreted():
        return errors(wrap(torch.compile(model, backend=Passes(schedule=schedule), fullgraph=True)), model, x)


@pytest.mark.parametrize(
    ("schedule", "chain"),
    [
        ("two_phase", dict(writes=7, block=3, norm="layer", fanout=3)),
        ("two_phase", dict(writes=8, block=1, norm="unknown", width=131)),
        ("two_phase", dict(writes=4, block=2, norm="offset", width=1536)),
        ("two_phase", dict(writes=20, block=20, norm="bare", width=5)),
        ("two_phase", dict(writes=4, block=4, norm="offset", width=4100)),
        ("direct", dict(writes=4, block=1, width=7168)),
        ("direct", dict(writes=10, block=1, width=4100)),
        ("direct", dict(writes=14, block=1, width=8)),
    ],
)
def test_interpreted_fp32_matches_float64(schedule, chain):
    model = Chain(**chain)
    found = interpreted_errors(model, torch.randn(3, len(model.queries[0])), schedule)
    assert max(found.values()) < 2e-5, found


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_interpreted_half_precision_is_no_worse_than_the_definition(dtype):
    model, x = Chain(writes=8, block=3, width=96).to(dtype), torch.randn(16, 96).to(dtype)
    plain = model.textbook(dtype)
    ours, theirs = interpreted_errors(model, x), errors(plain, plain, x)
    assert all(ours[name] <= theirs[name] for name in ours), (ours, theirs)


def test_interpreted_autocast():
    found = interpreted_errors(Chain(writes=4, fanout=2), torch.randn(8, 24), wrap=torch.autocast("cpu"))
    assert max(found.values()) < 0.05


@pytest.mark.parametrize(("sources", "reads"), [(3, 6), (8, 8), (35, 17)])
def test_interpreted_mix_with_packed_tokens_and_several_launches(sources, reads, monkeypatch):
    monkeypatch.setattr(mix_plan, "PACKING_TOKENS", 1)
    values, d_fars, weights = (
        torch.randn(sources, 3, 70),
        torch.randn(reads, 3, 70),
        torch.rand(3, reads, sources),
    )
    later = [value.cos() if index % 2 else None for index, value in enumerate(values)]
    with interpreted():
        fars = kernels.mix_forward(list(values), weights)
        d_values, d_weights = kernels.mix_backward(list(values), weights, list(d_fars), later)
    expected = torch.einsum("trs,rtd->std", weights, d_fars)
    expected[1::2] += values[1::2].cos()
    torch.testing.assert_close(torch.stack(fars), torch.einsum("trs,std->rtd", weights, values))
    torch.testing.assert_close(torch.stack(d_values), expected)
    torch.testing.assert_close(d_weights, torch.einsum("rtd,std->trs", d_fars, values))


@pytest.mark.parametrize("parameters", [BF16, FP32])
def test_interpreted_scores_of_bf16_sources_keep_fp32_accuracy(parameters):
    queries, gains = torch.randn(2, 16, 200).to(parameters)
    sources = torch.randn(2, 70, 200).bfloat16()
    with interpreted():
        directions, terms, *_ = stack_directions(list(queries), list(gains), dtype=BF16)
        scores = score_sources(list(sources), directions, terms, first=0, sizes=[5, 1, 10], eps=0.0)[:3]
    keys = torch.nn.functional.normalize(sources.double(), dim=-1) * 200**0.5
    expected = keys @ (queries.double() * gains).T
    torch.testing.assert_close(torch.cat(scores, -1).double(), expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_interpreted_score_gradients_over_many_tokens(dtype):
    sources, later = torch.randn(2, 2, 150, 70).to(dtype)
    # Numbers that bf16 holds, so that rounding them changes nothing.
    directions, rstds = torch.randn(19, 70).bfloat16().float(), 2.0 ** torch.randint(-1, 2, (2, 150))
    scores, d_scores = torch.randn(2, 2, 150, 19).bfloat16().float()
    pieces, d_pieces = (list(whole.split([6, 1, 12], -1)) for whole in (scores, d_scores))
    with interpreted():
        d_sources, d_directions = kernels.score_backward(
            list(sources), directions, pieces, rstds, d_pieces, list(later)
        )
    d_dots = d_scores * rstds.unsqueeze(-1)
    shrinks = (d_dots.double() * scores).sum(-1) * rstds / 70
    expected = later + d_dots.double() @ directions.double() - shrinks.unsqueeze(-1) * sources
    torch.testing.assert_close(torch.stack(d_sources), expected.to(dtype))
    expected = torch.einsum("str,std->rd", d_dots.double(), sources.double())
    torch.testing.assert_close(d_directions, expected.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("sizes", "reads"), [([1], 1), ([2, 1, 4], 6), ([32, 32, 3], 17)])
@pytest.mark.parametrize("device", [interpreted, contextlib.nullcontext])
def test_far_softmax_of_large_scores(sizes, reads, device):
    def outcome(softmax, scores):
        weights, *lses = softmax(scores.requires_grad_())
        loss = (weights * pulls).sum() + (torch.stack(lses, -1) * pulls[..., 0].cos()).sum()
        return [value.double() for value in (weights, *lses, *torch.autograd.grad(loss, scores))]

    def textbook(scores):
        return scores.softmax(0).permute(1, 2, 0), *scores.logsumexp(0).T

    scores, pulls = torch.randn(sum(sizes), 37, reads) - 200, torch.randn(37, reads, sum(sizes))
    with device():
        found = outcome(lambda scores: far_softmax(scores.split(sizes)), scores)
    torch.testing.assert_close(found, outcome(textbook, scores.detach().double()), rtol=1e-5, atol=2e-6)


def planned(width, dtype, near=2, far=7, reads=6, tokens=16_384):
    """Each kernel's launch at a real size."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    launches, row, vector, scalars = [], empty(tokens, width), empty(width), empty(tokens, dtype=FP32)
    run, spec = Runner(torch.device("meta"), launches.append), ReadSpec(1e-6, 3.0, dtype, None, dtype)
    parameters = (row, scalars, empty(width, dtype=FP32), None, vector, None)
    stats = read_plan.read_forward(run, [row] * (near - 1), [row, row], *parameters, True, *spec)[-1]
    read_plan.read_backward(run, [row] * near, *parameters, stats, None, [row], [row] * near, None, *spec)
    weights = empty(tokens, reads, far, dtype=FP32)
    mix_plan.mix_forward(run, [row] * far, weights)
    mix_plan.mix_backward(run, [row] * far, weights, [row] * reads, [row] * far)
    terms = [empty(9 * 6, width)] * (4 // dtype.itemsize)
    scores, rstds = score_plan.score_forward(run, [row] * 2, terms, [6] * 9, 1e-6)
    score_plan.score_backward(run, [row] * 2, terms[0].float(), scores, rstds, scores, [row] * 2)
    weights, lses = softmax_plan.softmax_forward(run, scores)
    softmax_plan.softmax_backward(run, lses, weights, weights)
    return launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "spill"),
    [
        (dict(width=2048, dtype=BF16), 0),
        (dict(width=4096, dtype=FP16, reads=12), 64),
        (dict(width=768, dtype=FP32), 64),
        (dict(width=7168, dtype=BF16, near=1, reads=24, tokens=4096), 96),
    ],
)
def test_builds_for_sm90_with_wide_accesses_and_no_atomics(shape, spill):
    for launch in planned(**shape):
        kernel = build(launch)
        assert kernel.spilled <= spill, launch.name
        assert kernel.shared <= 99 * 1024, launch.name  # what the smallest supported GPU has
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), launch.name
        # A group's scores for a token are too few for wide stores.
        if launch.template not in ("sum_shares", "score_forward", "softmax_forward", "softmax_backward"):
            assert re.search(r"st\.global\.v4", kernel.ptx), launch.name
        if launch.template != "sum_shares":
            assert not re.search(r"(ld|st)\.global\S*\.b16", kernel.ptx), launch.name


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(768, BF16), (2048, BF16), (2048, FP32)])
def test_all_programs_of_a_block_read_fit_on_the_device_at_once(width, dtype):
    launch = next(launch for launch in planned(width, dtype) if launch.template == "read_backward")
    threads = launch.programs // H100_PROCESSORS * launch.warps * 32
    assert threads * build(launch).registers <= 65_536


@pytest.mark.slow
@pytest.mark.parametrize(("width", "count"), [(4096, 24), (7168, 9), (7168, 32), (4096, 65)])
def test_a_read_of_many_sources_spills_nothing(width, count):
    launches, row = [], torch.empty(16, width, dtype=BF16, device="meta")
    run, spec = Runner(row.device, launches.append), ReadSpec(1e-6, 1.0, raw=BF16)
    trains = count <= read_plan.MOST_NEAR
    read_plan.read_forward(run, [row] * count, [], None, None, row[0], row[0], None, None, trains, *spec)
    kernel = build(launches[0])
    assert kernel.spilled == 0 and not re.search(r"ld\.global\S*\.b16", kernel.ptx)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "count"), [(768, 1), (4096, 5), (4096, 8), (7168, 3)])
def test_a_decoding_read_issues_all_its_loads_before_it_needs_one(width, count):
    launches, row = [], torch.empty(16, width, dtype=BF16, device="meta")
    run, spec = Runner(row.device, launches.append), ReadSpec(1e-6, 1.0, summed=BF16, normed=BF16)
    vectors = [row[0]] * 3
    read_plan.read_forward(run, [row] * count, [row, row], None, None, *vectors, None, False, *spec)
    order = re.findall(r"\b(LDG|FMUL|FFMA|HFMA2\.BF16)", build(launches[0]).assembly)
    assert set(order[: order.count("LDG")]) == {"LDG"}


def test_interpreted_loop_over_near_sources_merges_a_far_mix():
    far, *sources = torch.randn(28, 3, 8)
    query, far_lse, spec = torch.randn(8), 3 * torch.randn(3), ReadSpec(1e-6, 1.0, raw=FP32)
    with interpreted():
        found = kernels.read_forward(sources, [], far, far_lse, query, None, None, None, False, *spec)[1]
    scores = torch.nn.functional.rms_norm(torch.stack(sources).double(), (8,), eps=1e-6) @ query.double()
    weights = torch.cat([scores, far_lse[None]]).softmax(0)
    torch.testing.assert_close(found, (weights[..., None] * torch.stack([*sources, far])).sum(0).float())


@pytest.mark.slow
@torch.no_grad()
def test_cuda_output_loops_over_many_sources():
    model, x = Opaque(writes=8, block=1, width=4100, fanout=1), torch.randn(1, 1, 4100)
    output, run = through_cuda_output(model, "auto")
    assert relative_error(run(x), model.textbook()(x.double())) < 1e-4
    assert "for first in" in output.codes[0] and output.build_ours()


def through_cuda_output(model, schedule, **settings):
    output = CudaOutput()
    return output, torch.compile(model, backend=Passes(output, schedule=schedule), fullgraph=True, **settings)


class Opaque(Chain):
    """Sublayers are bare matmuls, so any kernel on the stream is the chain's own."""

    activation = staticmethod(lambda update: update)


def stream_kernels(code, size):
    """Inductor's own launches that cover a whole stream."""
    calls = re.findall(r"^ +triton_\w+\.run\((.*)\)", code, flags=re.M)
    return [
        call for call in calls if re.search(rf"\b({size[0] * size[1]}|{size[0]}, {size[1]}), stream", call)
    ]


@pytest.mark.slow
def test_cuda_output_for_training_runs_and_leaves_inductor_only_the_first_norm():
    model, x = Opaque(writes=6, block=2, width=32, fanout=1).bfloat16(), torch.randn(7, 32).bfloat16()
    output, run = through_cuda_output(model, "two_phase")
    assert max(errors(run, model, x).values()) < 0.03
    for index, direction in enumerate(["forward", "backward"]):
        launches = output.launches(index)
        assert launches.count(f"attnres_read_{direction}") == 6
        assert {f"attnres_{kernel}_{direction}" for kernel in ("mix", "softmax", "score")} <= {*launches}
        assert len(stream_kernels(output.codes[index], x.shape)) == 1
    assert all(".target sm_90" in ptx for ptx in output.build_ours())


@pytest.mark.slow
def test_cuda_output_under_autocast_mixes_fp32_and_bf16_sums():
    model = Opaque(writes=4, block=3, width=32, fanout=1)
    output, run = through_cuda_output(model, "two_phase")
    assert max(errors(torch.autocast("cpu")(run), model, torch.randn(7, 32)).values()) < 0.02
    assert output.launches(1).count("attnres_read_backward") == 4


@pytest.mark.slow
@torch.no_grad()
def test_cuda_output_for_decoding_is_one_kernel_a_write():
    model, x = Opaque(writes=4, block=2, width=32, fanout=1), torch.randn(1, 1, 32)
    output, run = through_cuda_output(model, "auto")
    torch.testing.assert_close(run(x), model.textbook()(x.double()).float())
    assert output.launches(0)[1:] == ["attnres_read_forward"] * 4
    assert output.build_ours()


@pytest.mark.slow
def test_cuda_output_for_one_token_of_odd_width_with_autotuning():
    model = Opaque(writes=2, block=2, width=37)
    output, run = through_cuda_output(model, "two_phase")
    with torch._inductor.config.patch(max_autotune_pointwise=True):
        assert max(errors(run, model, torch.randn(38)[1:].unsqueeze(0)).values()) < 1e-5
    assert len(output.build_ours()) >= 2 * len({*re.findall(r"attnres_\w+_\d+", output.codes[0])})


@pytest.mark.slow
def test_cuda_output_with_dynamic_shapes_and_checkpoints():
    model = Chain(writes=4, block=2, width=32, norm="layer", checkpointed=True)
    output, run = through_cuda_output(model, "two_phase", dynamic=True)
    for tokens in (5, 9):
        assert max(errors(run, model, torch.randn(tokens, 32)).values()) < 1e-5
    assert len(output.codes) == 2 and "attnres_mix_forward" in output.launches(1)
    assert output.build_ours()
