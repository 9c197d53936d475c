"""Give each arm a process and a time limit, so that no crash, hang or leak reaches the others."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.cases import Case
from bench.turns import Turns, signal_groups

Row = dict[str, Any]
Entry = tuple[Case, str]  # and one of its arms

# A peer's kept choice may have been tuned for another count of tokens.
_RETUNE = {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0"}


@dataclass(frozen=True)
class Runner:
    repeats: int
    timeout: float  # seconds for one process, its waits for a turn included
    deadline: float  # on the monotonic clock, for the whole command
    jobs: int
    logs: Path
    rounds: int = 1
    turns: Turns = field(default_factory=Turns)

    def rows(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Row]]:
        """An entry's row so far, each time that one of its rounds ends."""
        settled: dict[Entry, Row] = {}
        timed: dict[Entry, list[Row]] = defaultdict(list)
        for cold, jobs in ((False, self.jobs), (True, 1)):  # a cold compile is timed, so it runs alone
            for _ in range(self.rounds):
                waiting = [entry for entry in entries if entry[0].cold == cold and entry not in settled]
                for entry, row in self._round(waiting, jobs):
                    if row["status"] == "ok":
                        timed[entry].append(row)
                    elif row["status"] != "not run" or not timed[entry]:
                        settled[entry] = row
                    yield entry, settled.get(entry) or _pooled(timed[entry])

    def _round(self, entries: Sequence[Entry], jobs: int) -> Iterator[tuple[Entry, Row]]:
        pool, crowded_out = ThreadPoolExecutor(jobs), []
        try:
            futures = {pool.submit(self.run, *entry): entry for entry in entries}
            for future in as_completed(futures):
                if jobs > 1 and "out of memory" in future.result().get("detail", ""):
                    crowded_out.append(futures[future])
                else:
                    yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            signal_groups(list(self.turns.groups), signal.SIGKILL)
        if crowded_out:
            yield from self._round(crowded_out, 1)

    def run(self, case: Case, arm: str) -> Row:
        limit = min(self.timeout, self.deadline - time.monotonic())
        if limit <= 0:
            return {"status": "not run", "detail": "the budget was spent"}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            job, result = Path(folder, "job.json"), Path(folder, "result.json")
            job.write_text(
                json.dumps({"case": dataclasses.asdict(case), "arm": arm, "repeats": self.repeats})
            )
            caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") if case.cold else ()
            environment = os.environ | _RETUNE | {name: str(Path(folder, name)) for name in caches}
            if self.jobs > 1 and not case.cold:  # or each arm would start a compiler for each core
                environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | environment
            log = self.logs / (re.sub(r"\W+", "-", f"{case.name} {arm}") + ".log")
            code = self._call([sys.executable, "-m", "bench.worker", str(job)], environment, log, limit)
            if result.exists():
                return json.loads(result.read_text())
        if code is None:
            return {"status": "timed out", "detail": f"after {limit:.0f} s"}
        errors = re.findall(
            r"^[\w.]*(?:Error|Exception|Unsupported)\b.*", log.read_text(errors="replace"), re.M
        )
        return {"status": "failed", "detail": errors[-1][:120] if errors else f"exit status {code}"}

    def _call(self, command: list[str], environment: dict[str, str], log: Path, limit: float) -> int | None:
        """The exit status, or None past the limit. The compilers that the process started end with it."""
        root, end = Path(__file__).parent.parent, time.monotonic() + limit
        ours, theirs = socket.socketpair()
        with self.turns.lock, theirs, log.open("w") as output:  # not while another arm is timed
            streams: dict[str, Any] = dict(stdin=theirs, stdout=output, stderr=output)
            process = subprocess.Popen(command, env=environment, cwd=root, start_new_session=True, **streams)
            self.turns.groups.add(process.pid)
        server = threading.Thread(target=self.turns.serve, args=(process.pid, ours))
        server.start()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(end - time.monotonic())
            return None
        finally:
            signal_groups([process.pid], signal.SIGKILL)
            self.turns.groups.remove(process.pid)
            process.wait()
            server.join()
            ours.close()


def _pooled(rows: list[Row]) -> Row:
    """The first round's row, with the median round's time. Later rounds find the caches full."""
    times = [row["seconds"] for row in rows]
    extremes = {
        key: pick(row[key] for row in rows)
        for key, pick in (("fastest", min), ("slowest", max), ("repeatable", min))
        if key in rows[0]
    }
    return rows[0] | extremes | {"seconds": statistics.median(times), "rounds": times}
