import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "prefixes"), [(2, [""]), (4, ["sharded_prefill", "sequence_parallel_with"])]
)
def test_scenarios(tmp_path, ranks, prefixes):
    """One test for each group of processes, so that no two workers of pytest start the same group."""
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.stacks_ranks", tmp_path, str(rank), str(ranks), *prefixes],
            cwd=Path(__file__).parent.parent,
            env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ},
        )
        for rank in range(ranks)
    ]
    try:
        codes = [worker.wait(900) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    failures = {name: failure for report in reports for name, failure in report.items() if failure}
    assert not failures, "\n".join(f"{name}\n{failure}" for name, failure in failures.items())
    assert codes == [0] * ranks
    assert len(reports[0]) >= len(prefixes)
