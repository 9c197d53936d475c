import ast
import json
import subprocess
import sys

import pytest
import torch

import attnres_fx
from attnres_fx.cli import main
from attnres_fx.profiling import run
from tests.zoo import ZOO


@pytest.fixture
def saved(tmp_path):
    """A rewritten Llama whose queries are not zero."""
    model, _ = ZOO["llama"].build()
    for query in attnres_fx.queries(attnres_fx.apply(model, block_size=4)):
        torch.nn.init.normal_(query)
    model.save_pretrained(tmp_path / "saved")
    return model, str(tmp_path / "saved")


def plan(capsys, *arguments):
    assert main(["explain", *arguments, "--json", "--traceback"]) == 0
    (chain,) = json.loads(capsys.readouterr().out)["chains"]
    return len(chain["writes"]), chain["block_size"], chain["width"]


def test_explain_and_dump_need_only_the_config(tmp_path, capsys):
    from transformers import LlamaConfig

    LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    arguments = str(tmp_path), "--block-size", "2", "--dtype", "bfloat16", "--dump", str(tmp_path / "dump")
    assert plan(capsys, *arguments) == (4, 2, 4096)
    files = {path.name: path.read_text() for path in (tmp_path / "dump" / "graph_0").iterdir()}
    assert files["0_captured.py"].count("attnres.read") == 4
    assert "attnres.read" not in files["3_fused.py"]
    launched = [line.split()[0] for line in files["launches.txt"].splitlines()[2:]]
    assert sum(name.startswith("attnres_read_backward") for name in launched) == 4
    for name in launched:
        assert "@triton.jit" in files[name]
        ast.parse(files[name])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tests.zoo:ToyGPT", (6, 1, 32)),
        ("vit_tiny_patch16_224", (24, 3, 192)),
        ("timm/test_vit", (12, 2, 64)),
    ],
)
def test_explain_takes_a_factory_or_a_timm_name(capsys, name, expected):
    assert plan(capsys, name) == expected


def test_explain_shows_a_saved_model_as_it_was_rewritten(saved, capsys, tmp_path):
    assert plan(capsys, saved[1], "--mode", "prefill", "--dump", str(tmp_path)) == (6, 4, 32)
    launches = (tmp_path / "graph_0" / "launches.txt").read_text()
    assert launches.count("attnres_read_forward") == 6 and "backward" not in launches


def test_a_refused_model_is_explained_and_exits_with_1(tmp_path, capsys):
    ZOO["bert"].build()[0].config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path)]) == 1
    assert "Refused" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["train", "prefill", "decode"])
def test_profile_reads_the_queries_of_a_saved_model(saved, tmp_path, monkeypatch, mode):
    """Compiling and tracing are left to test_profile.py."""
    seen = {}

    def compare(model, step, *_):
        with attnres_fx.diagnose(model) as depth:
            seen["logits"] = step(model).logits
        seen.update(queries=attnres_fx.queries(model), depth=depth.chains[0])

    monkeypatch.setattr(run, "compare", compare)
    sizes = ["--batch", "3", "--tokens", "5", "--device", "cpu"]
    assert main(["profile", saved[1], "--out", str(tmp_path / "out"), "--mode", mode, *sizes]) == 0
    assert all(map(torch.equal, seen["queries"], attnres_fx.queries(saved[0])))
    assert seen["logits"].shape[:2] == (3, 1 if mode == "decode" else 5)
    assert (seen["depth"].gradient[0] > 0) == (mode == "train")


@pytest.mark.parametrize(
    ("arguments", "hidden", "cause"),
    [
        ("explain {tmp}/absent", None, "no such folder"),
        ("explain {tmp}", None, "model_type"),
        ("explain tests.zoo:Absent", None, "has no attribute 'Absent'"),
        ("explain absent_module:build", None, "No module named 'absent_module'"),
        ("explain builtins:dict", None, "returns a dict"),
        ("explain timm/absent", None, "Unknown model"),
        ("explain tests.zoo:ToyGPT --eps 0", None, "eps=0.0"),
        ("explain tests.zoo:ToyGPT --dump {tmp}/file/dump", None, "Cannot write to"),
        ("profile tests.zoo:ToyGPT --out {tmp}/file", None, "Cannot write to"),
        ("profile tests.zoo:ToyGPT --out {tmp} --mode decode --tokens 4", None, "causal language model"),
        ("profile tests.zoo:ToyGPT --out {tmp} --tokens 65 --device cpu", None, "IndexError"),
        ("profile tests.zoo:ToyGPT --out {tmp} --tokens 4 --rule hc", None, "another rule"),
        ("profile {tmp}/saved --out {tmp} --tokens 65", None, "takes 64 positions"),
        ("profile tests.zoo:ToyGPT --out {tmp}", "matplotlib", ".[profile]"),
        ("explain {tmp}", "transformers", ".[hf]"),
        ("explain timm/test_vit", "timm", ".[timm]"),
    ],
)
def test_a_mistake_gets_one_line(request, tmp_path, capsys, monkeypatch, arguments, hidden, cause):
    (tmp_path / "file").touch()
    if "saved" in arguments:
        request.getfixturevalue("saved")
        capsys.readouterr()
    if hidden:
        monkeypatch.setitem(sys.modules, hidden, None)
    assert main([word.format(tmp=tmp_path) for word in arguments.split()]) == 1
    output = capsys.readouterr()
    (line,) = [line for line in output.err.splitlines() if line and not line.startswith("Loading weights")]
    assert line.startswith("attnres-fx: error: ") and cause in line and not output.out


@pytest.mark.slow
def test_a_wrong_name_fails_in_one_line_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "attnres_fx", "explain", "nobody/nothing"]
    done = subprocess.run(command, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "Cannot load 'nobody/nothing'" in line
