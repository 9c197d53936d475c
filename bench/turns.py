"""Arms compile side by side, and take turns at the device. Each asks the runner over a socket."""

import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_DEVICE, _MACHINE, _OVER = b"d", b"m", b"."
TUNING_MS = 25  # for each of a peer's settings


def signal_groups(groups: Iterable[int], number: signal.Signals) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


@dataclass
class Turns:
    """The runner's side. `groups` holds the process group of each arm that is running."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    groups: set[int] = field(default_factory=set)

    def serve(self, group: int, channel: socket.socket) -> None:
        """Returns when the arm's process has ended."""
        with contextlib.suppress(ConnectionError):
            while request := channel.recv(1):
                with self.lock:
                    paused = self.groups - {group} if request == _MACHINE else set()
                    signal_groups(paused, signal.SIGSTOP)
                    try:
                        channel.send(request)
                        channel.recv(1)
                    finally:
                        signal_groups(paused, signal.SIGCONT)


@dataclass
class Queue:
    """An arm's side. With no channel it is the only arm."""

    channel: socket.socket | None = None
    waiting: bool = True

    @contextlib.contextmanager
    def turn(self, alone: bool = False) -> Iterator[None]:
        """No other arm tunes, checks or is timed. With `alone` their processes are paused as well."""
        if self.channel is None or not self.waiting:
            yield
            return
        self.channel.send(_MACHINE if alone else _DEVICE)
        self.channel.recv(1)
        self.waiting = False
        try:
            yield
        finally:
            self.waiting = True
            self.channel.send(_OVER)

    def tune_in_turns(self) -> None:
        """Triton and Inductor pick launch settings by timing them, which other arms would upset."""
        import triton.testing
        from torch._inductor.runtime.benchmarking import benchmarker

        launches = functools.partial(triton.testing.do_bench, warmup=TUNING_MS / 5, rep=TUNING_MS)
        replays = functools.partial(triton.testing.do_bench_cudagraph, rep=TUNING_MS / 10)  # it makes ten
        triton.testing.do_bench, triton.testing.do_bench_cudagraph = map(self._in_turn, (launches, replays))
        benchmarker.benchmark_gpu = self._in_turn(benchmarker.benchmark_gpu)

    def _in_turn(self, timer: Callable[..., Any]) -> Callable[..., Any]:
        def timed(launch: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
            launch()  # compiles, which needs no turn
            with self.turn():
                return timer(launch, *args, **kwargs)

        return timed
