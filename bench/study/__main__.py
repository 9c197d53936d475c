"""Tune the learning rate on plain residuals, train every design with it, and report held-out loss.

Run the same command again to continue a study that was stopped.
"""

import argparse
import dataclasses
import json
import math
from pathlib import Path

import torch

from attnres_fx.cli import count
from attnres_fx.errors import AttnResError, CheckpointError, OptionError
from bench.study import text
from bench.study.model import DESIGNS, HEAD_WIDTH
from bench.study.report import report
from bench.study.train import Run, Settings

TUNING_SEED = 0  # the compared runs use others, so choosing the best rate does not flatter plain


def rate(value: str) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def parser() -> argparse.ArgumentParser:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser("python -m bench.study", description=__doc__, formatter_class=formatter)
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--text", type=Path, nargs="+", help="files; by default Python's standard library")
    source.add_argument("--dataset", metavar="PATH[:CONFIG]", help="a Hugging Face data set")
    add("--column", default="text", help="the data set's text column")
    add("--max-bytes", type=count, default=2**28, help="how much of the text to use")
    add("--out", type=Path, default=Path("runs/study"), help="folder for checkpoints and results")
    add("--designs", nargs="+", choices=list(DESIGNS), default=list(DESIGNS), help="plain always runs")
    add("--seeds", type=count, default=3, help="runs of each design")
    add("--rates", type=rate, nargs="+", default=[0.0025, 0.005, 0.01, 0.02, 0.04], help="rates to try")
    add("--layers", type=count, default=24, help="each has two writes")
    add("--width", type=count, default=32, help=f"a multiple of {HEAD_WIDTH}")
    add("--context", type=count, default=32, help="bytes a window")
    add("--batch", type=count, default=8, help="windows a step")
    add("--steps", type=count, default=300, help="steps a run")
    add("--evaluations", type=count, default=5, help="held-out losses, and checkpoints, a run")
    add("--held-out-windows", type=count, default=256, help="windows an evaluation")
    add(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where",
    )
    add("--compile", action="store_true", help="train under torch.compile")
    add("--clock", choices=["wall", "cpu"], default="wall", help="the time to plot; cpu suits a busy machine")
    return parser


def load_corpus(args: argparse.Namespace) -> text.Corpus:
    if args.dataset:
        documents = text.from_dataset(args.dataset, args.column)
    else:
        documents = text.from_files(args.text or text.standard_library(), args.max_bytes)
    return text.Corpus(documents, args.max_bytes, args.context)


def claim(folder: Path, identity: dict[str, object]) -> None:
    """Refuse to mix the checkpoints of two studies."""
    path = folder / "settings.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(identity, indent=1))
    saved = json.loads(path.read_text())
    if changed := {key: saved.get(key) for key, value in identity.items() if saved.get(key) != value}:
        raise CheckpointError(f"{folder} holds a study with {changed}. Pass the same, or another --out.")


def study(args: argparse.Namespace) -> None:
    if args.width % HEAD_WIDTH:
        raise OptionError(f"--width is {args.width}. Pass a multiple of {HEAD_WIDTH}, the width of a head.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise OptionError("There is no CUDA device. Pass --device cpu.")
    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
    corpus = load_corpus(args)
    identity = dataclasses.asdict(settings) | {"text_bytes": corpus.size, "text_sha256": corpus.digest}
    claim(args.out, identity)

    tuning = {
        rate: Run("plain", TUNING_SEED, rate, settings, args.out).train(corpus)[-1]["loss"]
        for rate in sorted(args.rates)
    }
    finite = [rate for rate, loss in tuning.items() if math.isfinite(loss)]
    if not finite:
        raise OptionError("The plain model diverged at every rate. Pass smaller --rates.")
    best = min(finite, key=tuning.__getitem__)
    if len(tuning) > 1 and best in (min(tuning), max(tuning)):
        print(f"The best rate, {best}, is at an end of --rates. A wider range may hold a better one.")

    designs = dict.fromkeys(["plain", *args.designs])
    seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + args.seeds)
    runs = [Run(design, seed, best, settings, args.out) for seed in seeds for design in designs]
    for run in runs:
        run.train(corpus)
    print(report(runs, corpus, {"settings": identity, "tuning": tuning, "rate": best}, args.clock, args.out))


def main(argv: list[str] | None = None) -> None:
    arguments = parser()
    try:
        study(arguments.parse_args(argv))
    except (AttnResError, OSError) as error:
        arguments.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        arguments.exit(130, "Stopped. The same command continues from the last checkpoint.\n")


if __name__ == "__main__":
    main()
