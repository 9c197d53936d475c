"""Account for the time and the bytes of the fused kernels.

On CUDA they are Triton kernels named `attnres_read_forward` and so on. On the CPU they are ops, or Inductor's
C++ kernels, which are labelled with the ops inside them: `attnres::read_forward`.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.profiler import record_function

from attnres_fx.codegen.kernels import PLANS
from attnres_fx.internals.observe import generated_namespaces

Traffic = dict[str, list[int]]  # the bytes of each launch, by kernel


@dataclass(frozen=True)
class Kernel:
    """Totals for one step of the workload."""

    name: str
    calls: float
    seconds: float
    bytes_moved: float


def _unnumbered(name: str) -> str:
    """Inductor numbers the variants of a Triton kernel."""
    return re.sub(r"_\d+$", "", name)


def _table(tensor: Tensor) -> bool:
    """A C++ kernel may also look up the embedding, and reads only a few of its rows."""
    return isinstance(tensor, nn.Parameter) and tensor.dim() > 1


def _counting(launch: Callable[..., Any], sizes: list[int]) -> Callable[..., Any]:
    def counted(*args: Any, **kwargs: Any) -> Any:
        result = launch(*args, **kwargs)
        values: list[Any] = []
        map_aggregate((args, kwargs, result), values.append)
        sizes.append(sum(value.nbytes for value in values if isinstance(value, Tensor) and not _table(value)))
        return result

    return counted


def _label(name: str) -> str | None:
    inside = [plan.__name__ for plan in PLANS.values() if plan.__name__ in name]
    return "attnres::" + "+".join(inside) if inside and name.startswith("cpp_") else None


@contextlib.contextmanager
def metered() -> Iterator[Traffic]:
    """Note the size of each launch's buffers, where Inductor's generated code looks the kernel up."""
    entries = [(op.name(), op.overloadpacket, "default") for op in PLANS]
    namespaces = list(generated_namespaces())
    for namespace in namespaces:
        ours = [name for name in namespace if name.startswith("attnres_") and hasattr(namespace[name], "run")]
        entries += [(_unnumbered(name), namespace[name], "run") for name in ours]
    traffic: Traffic = defaultdict(list)
    with contextlib.ExitStack() as stack:
        # Graphs may share a kernel, which must count once.
        for name, owner, attribute in {id(entry[1]): entry for entry in entries}.values():
            counted = _counting(getattr(owner, attribute), traffic[name])
            stack.enter_context(mock.patch.object(owner, attribute, counted))
        for namespace in namespaces:
            loops = {
                name: _counting(record_function(label)(kernel), traffic[label])
                for name, kernel in namespace.items()
                if (label := _label(name))
            }
            stack.enter_context(mock.patch.dict(namespace, loops))
        yield traffic


def account(traffic: Traffic, events: list[dict[str, Any]], on_gpu: bool, steps: int) -> list[Kernel]:
    """Slowest first. `events` holds `steps` steps; `traffic` may hold more of them."""
    kinds = ("kernel",) if on_gpu else ("cpu_op", "user_annotation")
    durations = defaultdict(list)
    for event in events:
        name = _unnumbered(event.get("name", ""))
        if event.get("cat") in kinds and traffic.get(name):
            durations[name].append(event["dur"] / 1e6)
    found = [
        Kernel(name, len(times) / steps, sum(times) / steps, fmean(traffic[name]) * len(times) / steps)
        for name, times in durations.items()
    ]
    return sorted(found, key=lambda kernel: -kernel.seconds)
