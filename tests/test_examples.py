import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

import attnres_fx
from tests.stacks import llama

EXAMPLES = Path(__file__).parent.parent / "examples"
TINY = ["--layers", "2", "--width", "32"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path / "out"), *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return attnres_fx.from_pretrained(tmp_path / "out")

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_pretrain(run, capsys):
    model = run("pretrain.py", *TINY, "--steps", "10")
    first, last = losses(capsys.readouterr().out)
    assert last < first - 0.5
    assert all(query.any() for query in attnres_fx.queries(model))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_finetune_lora(run, tmp_path):
    letters = tokenizers.models.BPE({chr(32 + code): code for code in range(96)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    for part in (llama(), tokenizer):
        part.save_pretrained(tmp_path / "base")
    model = run("finetune_lora.py", "--model", str(tmp_path / "base"), "--steps", "2")
    assert all(query.any() for query in attnres_fx.queries(model))


@pytest.mark.slow
def test_fsdp2_trains_and_resumes(tmp_path):
    def torchrun(ranks, steps):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*launcher, EXAMPLES / "fsdp2.py", *TINY, "--out", tmp_path, f"--steps={steps}"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
        return losses(subprocess.check_output(command, env=env, text=True, timeout=600))

    first, last = torchrun(ranks=2, steps=10)
    (resumed,) = torchrun(ranks=1, steps=11)
    assert max(last, resumed) < first - 0.5
