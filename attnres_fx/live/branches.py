"""Find the modules that never touch a stream, so that they can run, and be traced, with no tracker on."""

from collections import Counter

from torch import nn

from attnres_fx.live.casting import Casting
from attnres_fx.trace.record import Call, Trace

# Below this, turning the tracker off and on costs more than it saves.
_FEWEST_OPS = 4


def find_branches(trace: Trace, castings: list[Casting]) -> set[nn.Module]:
    """The outermost such modules under each owner: typically attention, the MLP and the norms."""
    involved = {call.module for casting in castings for call in casting.involved}
    owners = {casting.owner.module for casting in castings if not casting.script.follows}
    ops: Counter[Call] = Counter()
    for node in trace.graph.graph.nodes:
        calls = node.meta.get("calls", ())
        if any(call.module in owners for call in calls):
            ops.update([call for call in calls if call.module not in involved and _has_own_code(call)][:1])
    return {call.module for call, count in ops.items() if count >= _FEWEST_OPS}


def _has_own_code(call: Call) -> bool:
    """Tools such as quantisers know torch's own modules by their exact class, so those keep it."""
    return call.method == "forward" and not type(call.module).__module__.startswith("torch.")
