"""`torch.compile(backend="attnres")` through Inductor, on the CPU and on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from attnres_fx import backend
from attnres_fx.errors import OptionError
from tests.chains import Chain, Passes, errors, results

TWO_PHASE = {"attnres.schedule": "two_phase"}
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def compiled(model, options=TWO_PHASE, **settings):
    return torch.compile(model, backend="attnres", fullgraph=True, options=options, **settings)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_length_and_repeats_bitwise(device):
    model = Chain(writes=4, norm="layer", checkpointed=True).to(device)
    run, x = compiled(model, dynamic=True), torch.randn(3, 700, 24, device=device)
    assert max(errors(run, model, torch.randn(2, 5, 24, device=device)).values()) < 1e-5
    with torch.compiler.set_stance("fail_on_recompile"):
        assert max(errors(run, model, x).values()) < 1e-5
        torch.testing.assert_close(results(run, model, x), results(run, model, x), rtol=0, atol=0)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_token_count_may_depend_on_the_data():
    model = Chain(writes=4)
    passes = Passes("aot_eager", schedule="two_phase")
    run = torch.compile(lambda x: model(x[x[:, 0] > 0]), backend=passes, fullgraph=True)
    assert max(errors(run, model, torch.rand(9, 24) + 0.1).values()) < 1e-5


@pytest.mark.slow
@torch.no_grad()
def test_the_cache_hits_until_the_kernels_change(monkeypatch):
    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.testing.assert_close(compiled(read, options=None)(x, query), read(x, query))
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    def read(x, query):
        return torch.ops.attnres.read([x[0], x[1]], query, None, 1e-6, 1.0)

    x, query = torch.randn(2, 3, 8), torch.randn(8)
    with torch._inductor.utils.fresh_cache():
        assert [hits(), hits()] == [(0, 0), (1, 1)]
        monkeypatch.setattr(backend, "_source_hash", lambda: b"edited")
        assert hits() == (0, 0)


@pytest.mark.parametrize(
    "options", [{"attnres.shedule": 1}, {"attnres.schedule": "x"}, {"attnres.recompute": "no"}]
)
def test_bad_options(options):
    with pytest.raises(OptionError, match=r"attnres\."):
        compiled(Chain(writes=1), options)(torch.randn(2, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "chain"),
    [
        (8193, dict(writes=12, block=4, width=2048)),
        (257, dict(writes=12, block=1, width=1536, norm="layer")),
        (64, dict(writes=40, block=1, width=96, norm="unknown")),
        (300, dict(writes=6, block=3, width=7168, norm="offset")),
        (33, dict(writes=4, block=2, width=16_384)),
        (1, dict(writes=4, block=2, width=101, fanout=3)),
    ],
)
def test_gpu_matches_the_definition(tokens, chain, dtype):
    model, x = Chain(**chain).to("cuda", dtype), torch.randn(tokens, chain["width"], device="cuda").to(dtype)
    plain = model.textbook(dtype)
    ours, theirs = errors(compiled(model), model, x), errors(plain, plain, x)
    assert all(ours[name] <= max(1.2 * theirs[name], 2e-5) for name in ours), (ours, theirs)


@pytest.mark.gpu
def test_gpu_autocast():
    model, x = Chain(width=768, norm="layer", fanout=1).cuda(), torch.randn(512, 768, device="cuda")
    plain, autocast = model.textbook(torch.float32), torch.autocast("cuda", torch.bfloat16)
    ours, theirs = errors(autocast(compiled(model)), model, x), errors(autocast(plain), plain, x)
    assert all(ours[name] <= 1.3 * theirs[name] for name in ours), (ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_gpu_cuda_graphs(mode):
    model = Chain(writes=12, block=3, width=1024).cuda()
    run = torch.compile(model, backend="attnres", mode=mode)
    counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert max(errors(run, model, torch.randn(4096, 1024, device="cuda")).values()) < 1e-4
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_gpu_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 75e9:
        pytest.skip("needs 75 GB of GPU memory")
    model = Chain(writes=2, block=2, width=4096).to("cuda", torch.bfloat16)
    x = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tail = x[-8:].detach().double().requires_grad_()
    found, expected = compiled(model)(x)[-8:].clone(), model.textbook()(tail)
    (gradient,), (wanted,) = torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), tail)
    torch.testing.assert_close(
        (found.double(), gradient[-8:].double()), (expected, wanted), rtol=0.05, atol=0.1
    )
