"""The project's targets, judged from the results of one run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.cases import Case
from bench.results import Result

Ratio = tuple[float | None, str]  # and what it is a ratio to


@dataclass(frozen=True)
class Target:
    name: str
    applies: Callable[[Case], bool]
    ratio: Callable[[Result], Ratio]
    must: float | None
    aim: float | None = None
    at_least: bool = False

    def verdict(self, value: float) -> str:
        def meets(bound: float | None) -> bool:
            return bound is not None and (value >= bound if self.at_least else value <= bound)

        if meets(self.aim):
            return "aim met"
        return "aim missed" if self.must is None else "met" if meets(self.must) else "MISSED"


def _divide(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None or bottom <= 0 else top / bottom


def _over(base: str, key: str = "seconds", arm: str = "ours") -> Callable[[Result], Ratio]:
    return lambda result: (_divide(result.get(arm, key), result.get(base, key)), base)


def _speedup(result: Result) -> Ratio:
    peer = result.best_peer() or ""
    return _divide(result.net(peer), result.net("ours")), peer


def _added_time(result: Result) -> Ratio:
    peer = result.best_peer() or ""
    ours, theirs, plain = result.get("ours"), result.get(peer), result.get("plain")
    return _divide(ours - plain, theirs - plain) if ours and theirs and plain else None, peer


def _lean_memory(result: Result) -> Ratio:
    return _over(result.best_peer("peak_bytes") or "", "peak_bytes", "ours-lean")(result)


def _net_over_plain(result: Result) -> Ratio:
    return _divide(result.net("ours"), result.net("plain")), "plain"


def _repeats(result: Result) -> Ratio:
    same = result.get("ours", "repeatable")
    return None if same is None else float(same), "a second run"


def _chain(mode: str, full: bool | None = None, device: str = "cuda") -> Callable[[Case], bool]:
    return lambda case: (
        (case.model, case.mode, case.device) == ("chain", mode, device)
        and full in (None, case.block_size == 1)
    )


def _llama(*modes: str) -> Callable[[Case], bool]:
    return lambda case: (
        (case.model, case.width, case.device) == ("llama", 4096, "cuda") and case.mode in modes
    )


def _whole_training(case: Case) -> bool:
    return case.model in ("llama", "gpt2") and case.mode == "train" and "ours" in case.arms


TARGETS = [
    Target("Block chain, training: speed-up", _chain("train", full=False), _speedup, 2.5, 3, at_least=True),
    Target("Full chain, training: speed-up", _chain("train", full=True), _speedup, 2.5, 4, at_least=True),
    Target(
        "Block chain, prefill: time added to plain", _chain("prefill", full=False), _added_time, 1 / 2, 1 / 3
    ),
    Target("Decode chain: speed-up", _chain("decode"), _speedup, 2, at_least=True),
    Target("Decode chain: launches", _chain("decode"), _over("plain", "launches"), 1),
    Target("Decode chain: time", _chain("decode"), _net_over_plain, None, 1.15),
    Target("Llama, training: time", _llama("train"), _over("plain"), 1.03, 1.02),
    Target("Llama, prefill and decode: time", _llama("prefill", "decode"), _over("plain"), 1.02, 1.01),
    Target("Whole model, training: peak memory", _whole_training, _over("plain", "peak_bytes"), 1.10, 1.03),
    Target("Cold compile time", lambda case: case.cold, _over("plain", "first_call_seconds"), 1.5, 1.2),
    Target("Chain, recomputing: peak memory", lambda case: "ours-lean" in case.arms, _lean_memory, 1),
    Target("Chain: same gradient bits (1 is yes)", _chain("train"), _repeats, 1, at_least=True),
    Target("CPU chain, training: speed-up", _chain("train", device="cpu"), _speedup, 4, at_least=True),
    Target(
        "Uncompiled: time",
        lambda case: "ours-eager" in case.arms,
        _over("textbook-eager", arm="ours-eager"),
        1,
    ),
]

# "About linear": from the smallest graph to the largest, the time for each node grows by at most half.
_LINEAR = Target("Passes: growth of time a node", lambda case: case.model == "passes", _over("ours"), 1.5)


def judge(results: list[Result]) -> list[dict[str, object]]:
    """A row for each target and each case that it applies to."""
    rows = []
    for target in [*TARGETS, _LINEAR]:
        relevant = [result for result in results if target.applies(result.case)]
        measured = list(_growth(relevant) if target is _LINEAR else _ratios(target, relevant))
        for case, value, against in measured or [("", None, "")]:
            sign = ">=" if target.at_least else "<="
            rows.append(
                {
                    "target": target.name,
                    "must": f"{sign} {target.must:.3g}" if target.must else "",
                    "aim": f"{sign} {target.aim:.3g}" if target.aim else "",
                    "measured": value,
                    "against": "" if value is None else against,
                    "verdict": "unmeasured" if value is None else target.verdict(value),
                    "case": case,
                }
            )
    return rows


def _ratios(target: Target, results: list[Result]) -> Iterator[tuple[str, float | None, str]]:
    return ((result.case.name, *target.ratio(result)) for result in results)


def _growth(results: list[Result]) -> Iterator[tuple[str, float | None, str]]:
    ran = sorted(results, key=lambda result: result.case.writes)
    if len(ran) > 1 and ran[0].get("ours") and ran[-1].get("ours"):
        first, last = (result.get("ours") / result.get("ours", "nodes") for result in (ran[0], ran[-1]))
        yield ran[-1].case.name, last / first, f"{ran[0].case.writes} writes"
