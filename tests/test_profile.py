import json
import shutil

import pytest
import torch
from torch import nn

import attnres_fx
from attnres_fx.internals.inductor import load_module
from attnres_fx.profiling import kernels, measure, workloads
from attnres_fx.trace.inputs import Inputs
from tests.zoo import ZOO

MARKUP = "<img src=x onerror=alert(1)>$\\nothing$"
TOKENS, WIDTH, WRITES = 24, 16, 3
MODELS = ["plain", "attnres", "plain-compiled", "fused"]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({f"{MARKUP}{index}": Layer() for index in range(WRITES)})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def run_profile(folder, device):
    model, x = Stack().to(device), torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    attnres_fx.apply(model, x, block_size=2)
    for query in attnres_fx.queries(model):
        nn.init.normal_(query)
    before = {name: weight.clone() for name, weight in model.named_parameters()}

    def step(model):
        model(x).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-4 * weight.grad

    result = attnres_fx.profile(model, step, folder, x, steps=2)
    assert all(torch.equal(before[name], w) and w.grad is None for name, w in model.named_parameters())
    return result


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    return run_profile(folder, "cpu"), folder


@pytest.mark.slow
def test_profile_accounts_for_every_model_and_kernel(profiled):
    result, folder = profiled
    assert [timing.name for timing in result.timings] == MODELS
    assert all(timing.peak_bytes > WRITES * WIDTH * WIDTH * 4 for timing in result.timings)
    found = {kernel.name: kernel for kernel in result.kernels}
    assert found["attnres::read_forward"].calls == found["attnres::read_backward"].calls == WRITES
    # The reads load 2, 3 and 3 vectors a token and store 1, 2 and 1; statistics and weights add a little.
    vectors = found["attnres::read_forward"].bytes_moved / (TOKENS * WIDTH * 4)
    assert 12 <= vectors < 15
    assert "attnres::read_backward" in str(result)
    assert result.depth[0].stream != result.plain_depth[0].stream
    assert json.loads((folder / "profile.json").read_text())["depth"][0]["weights"] == result.depth[0].weights


@pytest.mark.slow
def test_the_tensorboard_plugin_lists_our_ops_for_the_traced_steps_only(profiled, tmp_path):
    data = pytest.importorskip("torch_tb_profiler.profiler.data")
    calls = {}
    for name in MODELS:
        run = data.RunProfileData.parse(name, 0, str(profiled[1] / name / f"{name}.pt.trace.json"), tmp_path)
        calls[name] = {op.name: op.calls for op in run.op_list_groupby_name if op.name.startswith("attnres")}
    assert calls["plain"] == calls["plain-compiled"] == {}
    assert calls["attnres"] == {"attnres::read": 2 * WRITES}
    assert calls["fused"]["attnres::read_forward"] == 2 * WRITES


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_report_in_a_browser(profiled):
    api = pytest.importorskip("playwright.sync_api")
    url, requests = (profiled[1] / "report.html").as_uri(), []
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert page.locator("#timings td:first-child").all_inner_texts() == MODELS
        assert "attnres::read_forward" in page.locator("#kernels td:first-child").all_inner_texts()
        page.get_by_text("Each write").click()
        assert page.locator("#depth td").first.inner_text() == f"layers.{MARKUP}0"
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert [request for request in requests if not request.startswith("data:")] == [url]


@pytest.mark.gpu
@pytest.mark.slow
def test_triton_kernels_are_accounted_for(tmp_path):
    found = {kernel.name: kernel for kernel in run_profile(tmp_path, "cuda").kernels}
    assert found["attnres_read_forward"].calls == WRITES
    assert found["attnres_read_forward"].bytes_moved >= 12 * TOKENS * WIDTH * 4


GENERATED = """
from types import SimpleNamespace

attnres_read_forward_0, attnres_read_forward_1 = (SimpleNamespace(run=lambda *a, stream: None) for _ in "ab")

def call(x):
    attnres_read_forward_0.run(x, 7, stream=0)
    attnres_read_forward_1.run(x, x, 7, stream=0)
"""


def test_variants_of_a_triton_kernel_are_summed():
    module = load_module(GENERATED)
    original = module.attnres_read_forward_0.run
    with kernels.metered() as traffic:
        for _ in range(3):
            module.call(torch.empty(10))
    step = [
        {"cat": "kernel", "name": "attnres_read_forward", "dur": 3},
        {"cat": "kernel", "name": "attnres_read_forward_1", "dur": 5},
        {"cat": "cpu_op", "name": "attnres_read_forward_1", "dur": 100},
        {"cat": "kernel", "name": "gemm", "dur": 100},
    ]
    expected = kernels.Kernel("attnres_read_forward", 2, pytest.approx(8e-6), 120)
    assert kernels.account(traffic, 2 * step, on_gpu=True, steps=2) == [expected]
    assert module.attnres_read_forward_0.run is original


def test_peak_memory_is_the_most_held_at_once():
    def work():
        held = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return held

    assert measure.peak_bytes(work, torch.device("cpu")) == 6000


def test_decode_steps_continue_the_prompt():
    model, kwargs = ZOO["llama"].build(train=False)
    attnres_fx.apply(model)
    ids = kwargs["input_ids"]
    step = workloads.step_for("decode", Inputs(kwargs={"input_ids": ids}), calls=2)
    decoded = torch.cat([step(model).logits for _ in range(2)], 1)
    whole = model(torch.cat([ids, ids[:, -1:], ids[:, -1:]], 1)).logits
    torch.testing.assert_close(decoded, whole[:, -2:])


def test_bad_calls_are_refused_before_compiling(tmp_path):
    model, x = Stack(), torch.randn(2, WIDTH)
    with pytest.raises(attnres_fx.AttnResError, match="Call its argument"):
        attnres_fx.profile(model, lambda _: model(x), tmp_path, x)
    with pytest.raises(attnres_fx.AttnResError, match="steps=0"):
        attnres_fx.profile(model, print, tmp_path, x, steps=0)
    with pytest.raises(attnres_fx.AttnResError, match="rewritten already"):
        attnres_fx.profile(attnres_fx.apply(model, x), print, tmp_path, x, blocks=2)
