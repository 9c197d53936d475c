import json
import math
import os
import socket
import subprocess
import sys
import threading
import types
from dataclasses import replace

import pytest
import torch

from bench import chain, reads, report, worker
from bench.__main__ import main
from bench.cases import SUITES, Case
from bench.results import Result
from bench.runner import Runner
from bench.targets import judge
from bench.turns import Queue, Turns
from tests import reference

CHAIN = Case("chain", "train", 5, 2, 32, 70, dtype="float32", device="cpu")
LLAMA = Case("llama", "train", 4, 3, 32, 70, dtype="float32", device="cpu")


def test_the_chain_that_arms_are_checked_against_is_attnres():
    model, x = chain._model(CHAIN, "definition").double(), torch.randn(3, 32, dtype=torch.float64)
    depth = reference.Depth(x, model.depth.queries, model.depth.gains, CHAIN.block_size, "mean")
    hidden = x
    for norm in model.norms[:-1]:
        hidden = depth(norm(hidden).roll(1, -1))
    torch.testing.assert_close(model(x), model.norms[-1](hidden))
    assert torch.autograd.gradcheck(lambda x: chain.sublayer(x, 1), x.requires_grad_())


@pytest.mark.parametrize(
    ("case", "arm"),
    [
        (replace(CHAIN, norm="layer", dtype="autocast"), "ours-eager"),
        (replace(CHAIN, mode="decode", tokens=1, dtype="bfloat16"), "textbook-eager"),
        (LLAMA, "ours-eager"),
        (replace(LLAMA, model="gpt2", mode="decode", tokens=2), "ours-eager"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_arms_agree_with_the_hand_written_model(case, arm):
    row = worker.run(case, arm, repeats=1)
    assert row["status"] == "ok", row
    assert row["repeatable"] and row["seconds"] > 0


def test_the_two_phase_arm_feeds_its_kernels_the_right_sources(monkeypatch):
    def scores(values, queries, eps):
        return (torch.nn.functional.rms_norm(values, values.shape[-1:], eps=eps) * queries).sum(-1)

    def first(blocks, queries, eps):
        logits = scores(blocks, queries[:, None, None, None], eps)
        return (logits.softmax(1).unsqueeze(-1) * blocks).sum(1), logits.logsumexp(1)

    def second(running, query, mix, lse, eps):
        return mix.lerp(running, (scores(running, query, eps) - lse).sigmoid().unsqueeze(-1))

    ops = dict(phase_1_batched_attention_triton_op=first, phase_2_online_softmax_merge_triton_op=second)
    monkeypatch.setitem(sys.modules, "flash_attn_res", types.SimpleNamespace(**ops))
    model, x = chain._model(CHAIN, "flash-attn-res"), torch.randn(1, 3, 32)
    expected = chain._model(CHAIN, "definition")(x)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


def test_a_wrong_arm_gets_no_time(monkeypatch):
    textbook = reads.textbook
    monkeypatch.setattr(reads, "textbook", lambda sources, query, *rest: textbook(sources, 0 * query, *rest))
    row = worker.run(replace(CHAIN, mode="prefill", dtype="bfloat16"), "textbook-eager", repeats=1)
    assert row["status"] == "wrong" and "seconds" not in row


def test_an_absent_peer_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert worker.run(CHAIN, "liger", repeats=1)["status"] == "missing"


def timed(**seconds):
    return {arm: {"status": "ok", "seconds": value} for arm, value in seconds.items()}


def test_targets_are_judged_against_the_fastest_peer_that_was_right(tmp_path):
    unusable = {"liger": {"status": "wrong", "detail": "off"}, "fast-attnres": {"status": "timed out"}}
    results = [
        Result(SUITES["block"][0], timed(copies=4, plain=14, ours=24, fla=57, textbook=60) | unusable),
        Result(SUITES["prefill"][0], timed(copies=2, plain=7, ours=10, fla=12)),
        Result(SUITES["full"][0], timed(copies=2, ours=10) | unusable),
        Result(SUITES["llama-decode"][0], timed(plain=100, ours=100.5)),
    ]
    verdicts = {row["target"]: (row["measured"], row["against"], row["verdict"]) for row in judge(results)}
    assert verdicts["Block chain, training: speed-up"] == (53 / 20, "fla", "met")
    assert verdicts["Block chain, prefill: time added to plain"] == (3 / 5, "fla", "MISSED")
    assert verdicts["Llama, prefill and decode: time"] == (1.005, "plain", "aim met")
    assert (
        verdicts["Full chain, training: speed-up"]
        == verdicts["Cold compile time"]
        == (None, "", "unmeasured")
    )
    text = report.write(results, {"hardware": "none"}, tmp_path)
    assert "wrong: off" in text and "timed out" in text


def test_every_target_has_a_suite():
    cases = [case for suite in SUITES.values() for case in suite]
    rows = {"ours": {"status": "ok", "seconds": 1, "nodes": 1}}
    assert all(row["case"] for row in judge([Result(case, rows) for case in cases]))


def test_arms_take_turns_and_get_their_median_round(tmp_path, monkeypatch):
    def ok(seconds):
        return {"status": "ok", "seconds": seconds, "fastest": seconds, "first_call_seconds": 10 * seconds}

    wrong, spent = {"status": "wrong"}, {"status": "not run"}
    turns = [("ours", ok(9)), ("plain", ok(2)), ("fla", ok(1))]
    turns += [("ours", ok(3)), ("plain", ok(4)), ("fla", wrong), ("ours", ok(4)), ("plain", spent)]

    def run(self, case, arm):
        expected, row = turns.pop(0)
        assert arm == expected
        return row

    monkeypatch.setattr(Runner, "run", run)
    runner = Runner(repeats=1, timeout=1, deadline=math.inf, jobs=1, logs=tmp_path, rounds=3)
    rows = {arm: row for (_, arm), row in runner.rows([(CHAIN, arm) for arm in ("ours", "plain", "fla")])}
    assert rows["ours"] == ok(9) | {"seconds": 4, "fastest": 3, "rounds": [9, 3, 4]}
    assert rows["plain"]["seconds"] == 3 and rows["fla"] == wrong


def test_other_arms_are_paused_only_while_one_is_timed():
    other = subprocess.Popen(["sleep", "60"], start_new_session=True)
    turns, (ours, theirs) = Turns(groups={other.pid}), socket.socketpair()
    server, queue = threading.Thread(target=turns.serve, args=(-1, ours), daemon=True), Queue(theirs)
    server.start()
    try:
        with queue.turn():
            assert turns.lock.locked()
            assert os.waitpid(other.pid, os.WUNTRACED | os.WNOHANG) == (0, 0)
        with queue.turn(alone=True):
            assert os.WIFSTOPPED(os.waitpid(other.pid, os.WUNTRACED)[1])
        assert os.WIFCONTINUED(os.waitpid(other.pid, os.WCONTINUED)[1])
    finally:
        theirs.close()
        server.join()
        ours.close()
        other.kill()
        other.wait()
    assert not turns.lock.locked()


@pytest.mark.slow
def test_a_process_that_fails_or_runs_out_of_time_is_shown_as_such(tmp_path):
    runner = Runner(repeats=1, timeout=300, deadline=math.inf, jobs=2, logs=tmp_path)
    failed = runner.run(replace(CHAIN, norm="absent"), "plain")
    assert failed == {"status": "failed", "detail": "KeyError: 'absent'"}
    entries = [(CHAIN, "plain"), (CHAIN, "ours")]
    assert [row["status"] for _, row in replace(runner, timeout=0.01).rows(entries)] == ["timed out"] * 2
    assert [row["status"] for _, row in replace(runner, deadline=0).rows(entries)] == ["not run"] * 2


@pytest.mark.slow
def test_the_command_writes_a_table_json_and_a_plot(tmp_path, capsys):
    skipped = ["copies", "plain-eager", "textbook-eager"]
    assert main(["--suite", "smoke", "--repeats", "2", "--out", str(tmp_path), "--skip", *skipped]) == 0
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert result["rows"]["ours-eager"]["error"] < 1e-5
    assert [result["rows"][arm]["status"] for arm in skipped] == ["not run"] * 3
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
