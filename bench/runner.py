"""Give each arm a process and a time limit, so that no crash, hang or leak reaches the others."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.cases import Case

Row = dict[str, Any]

# A choice that was tuned while other arms ran must not be kept.
_RETUNE = {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0"}


@dataclass(frozen=True)
class Runner:
    repeats: int
    timeout: float  # seconds for one process
    deadline: float  # on the monotonic clock, for the whole command
    jobs: int
    logs: Path
    rounds: int = 1

    def rows(self, case: Case) -> Iterator[tuple[str, Row]]:
        """Arms compile side by side, to fill the caches, and are then timed one at a time, in turns."""
        warmed = {}
        if self.jobs > 1 and len(case.arms) > 1 and not case.cold:
            with ThreadPoolExecutor(self.jobs) as pool:
                warmed = dict(
                    zip(case.arms, pool.map(lambda arm: self.run(case, arm, 0), case.arms), strict=True)
                )
        settled = {arm: row for arm, row in warmed.items() if row["status"] in ("missing", "timed out")}
        timed: dict[str, list[Row]] = {arm: [] for arm in case.arms}
        for arm in case.arms * self.rounds:
            row = settled.get(arm) or self.run(case, arm, self.repeats)
            if row["status"] == "ok":
                timed[arm].append(row)
            elif row["status"] != "not run" or not timed[arm]:
                settled[arm] = row
            yield arm, settled.get(arm) or _pooled(timed[arm])

    def run(self, case: Case, arm: str, repeats: int) -> Row:
        limit = min(self.timeout, self.deadline - time.monotonic())
        if limit <= 0:
            return {"status": "not run", "detail": "the budget was spent"}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            job, result = Path(folder, "job.json"), Path(folder, "result.json")
            job.write_text(json.dumps({"case": dataclasses.asdict(case), "arm": arm, "repeats": repeats}))
            caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") if case.cold else ()
            environment = os.environ | _RETUNE | {name: str(Path(folder, name)) for name in caches}
            log = self.logs / (re.sub(r"\W+", "-", f"{case.name} {arm}") + ".log")
            code = _call([sys.executable, "-m", "bench.worker", str(job)], environment, log, limit)
            if result.exists():
                return json.loads(result.read_text())
        if code is None:
            return {"status": "timed out", "detail": f"after {limit:.0f} s"}
        errors = re.findall(
            r"^[\w.]*(?:Error|Exception|Unsupported)\b.*", log.read_text(errors="replace"), re.M
        )
        return {"status": "failed", "detail": errors[-1][:120] if errors else f"exit status {code}"}


def _pooled(rows: list[Row]) -> Row:
    """The first round's row, with the median round's time. Later rounds find the caches full."""
    times = [row["seconds"] for row in rows]
    extremes = {
        key: pick(row[key] for row in rows)
        for key, pick in (("fastest", min), ("slowest", max), ("repeatable", min))
        if key in rows[0]
    }
    return rows[0] | extremes | {"seconds": statistics.median(times), "rounds": times}


def _call(command: list[str], environment: dict[str, str], log: Path, limit: float) -> int | None:
    """The exit status, or None past the limit. The compilers that the process started end with it."""
    root = Path(__file__).parent.parent
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=root, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
