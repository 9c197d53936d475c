"""Time, memory and bandwidth, measured the same way on the CPU and on CUDA."""

import gc
import itertools
import json
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], object]

_COPY_BYTES = 2**28  # well past any cache
_COPIES = 5


def seconds(work: Work, device: torch.device) -> float:
    """One call, from an idle device to an idle device."""
    if device.type != "cuda":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        before.record()
        work()
        after.record()
        torch.cuda.synchronize()
    return before.elapsed_time(after) / 1e3


def record(work: Work, device: torch.device, path: Path, calls: int = 1) -> list[dict[str, Any]]:
    """Write a trace of `calls` calls, after one that warms the profiler up, and return its events."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=calls, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
        profile_memory=True,
    ) as profiler:
        for _ in range(1 + calls):
            seconds(work, device)
            profiler.step()
    return json.loads(path.read_bytes(), strict=False)["traceEvents"]


def events_of(work: Work, device: torch.device) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return record(work, device, Path(folder, "trace.json"))


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that one call holds in tensors, over what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    changes = [event for event in events_of(work, device) if event.get("name") == "[memory]"]
    changes.sort(key=lambda event: event["ts"])
    return max(itertools.accumulate((event["args"]["Bytes"] for event in changes), initial=0))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes loaded plus bytes stored in a second, by the fastest of a few large copies."""
    source = torch.ones(_COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)

    def copies() -> None:
        for _ in range(_COPIES):
            target.copy_(source)

    return 2 * _COPY_BYTES * _COPIES / min(seconds(copies, device) for _ in range(3))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
