"""Check each arm's results, time the arms side by side, and write a table, JSON and a plot."""

import argparse
import math
import signal
import time
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

import torch
from tqdm import tqdm

from attnres_fx.cli import count
from attnres_fx.errors import AttnResError
from attnres_fx.profiling.measure import hardware
from attnres_fx.profiling.run import writable
from bench import report
from bench.cases import SUITES
from bench.results import Result
from bench.runner import Runner

MOST_REPEATS = 200  # a decode step's cache has room for these

_VERSIONS = "attnres-fx torch triton transformers fla-core flash-attn-res liger-kernel fast-attnres"


def _parser() -> argparse.ArgumentParser:
    suites = [f"  {name:14} {case.name}" for name, cases in SUITES.items() for case in cases]
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="\n".join(["suites:", *suites]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    arms = sorted({arm for cases in SUITES.values() for case in cases for arm in case.arms})
    default = "block" if torch.cuda.is_available() else "cpu"
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        choices=list(SUITES),
        default=[default],
        metavar="NAME",
        help=f"default: {default}",
    )
    add(
        "--skip",
        nargs="+",
        choices=arms,
        default=[],
        metavar="ARM",
        help=f"leave out some of {', '.join(arms)}",
    )
    add("--out", type=Path, default=Path("runs/bench"), help="folder for the results (default: runs/bench)")
    add("--repeats", type=count, default=30, help=f"timed steps an arm, up to {MOST_REPEATS} (default: 30)")
    add("--rounds", type=count, default=1, help="turns that each arm takes, in a new process (default: 1)")
    add("--timeout", type=count, default=240, help="seconds for one arm's process (default: 240)")
    add("--budget", type=count, help="seconds for the whole command; the arms left over are marked")
    add("--jobs", type=count, default=1, help="arms that compile at once; each is timed alone (default: 1)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if an arm of ours was wrong, failed or timed out."""
    parser = _parser()
    args = parser.parse_args(argv)
    cases = list(dict.fromkeys(case for suite in args.suite for case in SUITES[suite]))
    device = torch.device("cuda" if any(case.device == "cuda" for case in cases) else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; the suites cpu, passes and smoke need none")
    if args.repeats > MOST_REPEATS:
        parser.error(f"--repeats is at most {MOST_REPEATS}")
    try:
        logs = writable(args.out / "logs")
    except AttnResError as error:
        parser.error(str(error))
    deadline = time.monotonic() + (args.budget or math.inf)
    runner = Runner(args.repeats, args.timeout, deadline, args.jobs, logs, args.rounds)
    versions = {found.name: found.version for name in _VERSIONS.split() for found in distributions(name=name)}
    setting = {"hardware": hardware(device), **versions}
    results = {case: Result(case, {arm: {"status": "not run"} for arm in case.arms}) for case in cases}
    entries = [(case, arm) for case in cases for arm in case.arms]
    for case, arm in (entry for entry in entries if entry[1] in args.skip):
        results[case].rows[arm]["detail"] = "skipped"
    entries = [entry for entry in entries if entry[1] not in args.skip]
    try:
        for (case, arm), row in tqdm(runner.rows(entries), total=len(entries) * args.rounds):
            results[case].rows[arm] = row
    finally:  # a command that is stopped leaves what it had
        print(report.write(list(results.values()), setting, args.out))
    ours = [row for result in results.values() for arm, row in result.rows.items() if arm.startswith("ours")]
    return int(any(row["status"] in ("wrong", "failed", "timed out") for row in ours))


if __name__ == "__main__":
    # As an exception, so that the arms that are running are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise SystemExit(main())
