"""The rows of one case, and the figures that follow from them."""

from dataclasses import dataclass
from typing import Any

from bench.cases import PEERS, Case

# Stream-wide vectors that a plain residual, with its add and norm fused, moves for each token and write.
_PLAIN_TRAFFIC = {"train": 8, "prefill": 4, "decode": 4}


@dataclass(frozen=True)
class Result:
    case: Case
    rows: dict[str, dict[str, Any]]  # by arm

    def get(self, arm: str, key: str = "seconds") -> Any:
        """None unless the arm ran and was right."""
        row = self.rows.get(arm, {})
        return row.get(key) if row.get("status") == "ok" else None

    def net(self, arm: str) -> float | None:
        """The chain's own seconds: the arm's, less the sublayers'."""
        total, copies = self.get(arm), self.get("copies")
        return total - copies if total and copies and total > copies else None

    def best_peer(self, key: str = "seconds") -> str | None:
        ran = [arm for arm in PEERS if self.get(arm, key)]
        return min(ran, key=lambda arm: self.get(arm, key), default=None)

    @property
    def floor(self) -> float | None:
        """The seconds that a plain chain's traffic takes at copy bandwidth."""
        case, bandwidth = self.case, self.get("copies", "bandwidth")
        vector = case.tokens * case.width * (4 if case.dtype == "float32" else 2)
        return bandwidth and _PLAIN_TRAFFIC[case.mode] * case.writes * vector / bandwidth
