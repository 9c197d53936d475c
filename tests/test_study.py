import json
import math

import pytest
import torch

from bench.study import text, train
from bench.study.__main__ import main
from bench.study.model import Decoder

SIZE = ["--layers", "1", "--width", "16", "--context", "8", "--steps", "12", "--evaluations", "3"]
SIZE += ["--held-out-windows", "32", "--max-bytes", "50000", "--device", "cpu", "--rates", "0.02", "1e-6"]


def study(folder, *arguments):
    main([*SIZE, "--out", str(folder), *arguments])
    return json.loads((folder / "results.json").read_text())


def test_every_design_learns_at_the_tuned_rate(tmp_path, capsys):
    results = study(tmp_path, "--seeds", "2")
    assert results["rate"] == 0.02
    assert list(results["runs"]) == ["plain", "block", "full", "highway", "hc", "mhc", "gated_residual"]
    for first, second in results["runs"].values():
        assert first["step"] == [4, 8, 12]
        assert first["loss"] != second["loss"]
        assert first["loss"][-1] < first["loss"][0] < math.log(256)
        assert len(first["stream"]) == 2
    assert [len(row) for row in results["runs"]["full"][0]["weights"]] == [2, 3]
    assert (tmp_path / "study.png").stat().st_size
    assert "±" in capsys.readouterr().out


def test_a_stopped_run_ends_where_an_unstopped_one_does(tmp_path, monkeypatch):
    settings = train.Settings(1, 16, 8, 4, 12, 3, 16, "cpu", False)
    corpus = text.Corpus([bytes(range(256)) * 9], 10_000, 8)
    (tmp_path / "stopped").mkdir()
    whole, stopped = (train.Run("full", 1, 0.02, settings, path) for path in (tmp_path, tmp_path / "stopped"))
    rate_factor, steps = train.rate_factor, []

    def stop_once(step, total):
        steps.append(step)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return rate_factor(step, total)

    expected = [point["loss"] for point in whole.train(corpus)]
    monkeypatch.setattr(train, "rate_factor", stop_once)
    with pytest.raises(KeyboardInterrupt):
        stopped.train(corpus)
    assert [point["loss"] for point in stopped.train(corpus)] == expected
    stopped.train(corpus)
    assert steps == [*range(7), *range(4, 12)]


def test_held_out_text_is_never_trained_on():
    corpus = text.Corpus([b"a" * 900 + b"b" * 100], 1000, 8)
    assert set(torch.cat(list(corpus.training_batches(50, 100, 0))).flatten().tolist()) == {ord("a")}
    assert set(corpus.held_out(100).flatten().tolist()) == {ord("b")}


def test_the_model_does_not_see_the_bytes_it_predicts():
    model, seen = Decoder(1, 16, 8), []
    model.head.register_forward_hook(lambda module, args, logits: seen.append(logits))
    windows = torch.randint(255, (1, 9))
    model(windows)
    windows[:, 5:] += 1
    model(windows)
    torch.testing.assert_close(seen[0][:, :5], seen[1][:, :5])
    assert not torch.allclose(seen[0][:, 5], seen[1][:, 5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--max-bytes", "50"], "Pass at least 90"),
        (["--width", "20"], "multiple of 16"),
        (["--steps", "0"], "argument --steps"),
        (["--rates", "nan"], "invalid rate"),
        ([], "holds a study with"),
    ],
)
def test_refusals_change_nothing(tmp_path, capsys, arguments, message):
    (tmp_path / "settings.json").write_text('{"layers": 5}')
    with pytest.raises(SystemExit, match="2"):
        study(tmp_path, *arguments)
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"layers": 5}']
