"""The CPU's ops as Inductor's C++ loops. The backend's own tests cover a symbolic length."""

import pytest
import torch

from attnres_fx.profiling import kernels, measure
from tests.chains import Chain, errors, results
from tests.reference import relative_error

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def compiled(model, schedule):
    return torch.compile(model, backend="attnres", fullgraph=True, options={"attnres.schedule": schedule})


def profiled(work):
    with kernels.metered() as traffic:
        events = measure.events_of(work, CPU)
    ops = {event["name"] for event in events if event.get("cat") == "cpu_op"}
    return {op for op in ops if op.startswith("attnres")}, kernels.account(traffic, events, False, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_matches_the_definition_and_is_profiled(dtype):
    model, x = Chain(writes=4, width=96, fanout=1).to(dtype), torch.randn(96, 512).to(dtype).T
    run, plain = compiled(model, "two_phase"), model.textbook(dtype)
    ours, theirs = errors(run, model, x), errors(plain, plain, x)
    assert all(ours[name] <= max(1.2 * theirs[name], 2e-5) for name in ours), (ours, theirs)

    ops, found = profiled(lambda: results(run, model, x))
    assert ops == {f"attnres::{op}_{way}" for op in ("score", "softmax") for way in ("forward", "backward")}
    for op in ("read_forward", "read_backward"):
        loops = [kernel for kernel in found if op in kernel.name]
        assert sum(kernel.calls for kernel in loops) >= 4
        assert sum(kernel.bytes_moved for kernel in loops) > 4 * 3 * x.nbytes


@torch.no_grad()
def test_decoding_calls_no_op():
    model, x = Chain(writes=4, norm="layer"), torch.randn(1, 1, 24)
    run = compiled(model, "auto")
    assert relative_error(run(x), model.textbook()(x.double())) < 1e-5
    assert profiled(lambda: run(x))[0] == set()
