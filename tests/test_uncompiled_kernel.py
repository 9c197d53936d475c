"""Uncompiled reads as a GPU runs them, on the Triton read kernel. Without a GPU it is interpreted."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

pytest.importorskip("triton")

import attnres_fx
from attnres_fx.codegen import uncompiled
from attnres_fx.codegen.launch import Launch
from attnres_fx.ops import READ
from tests import models, reference
from tests.chains import Chain, errors
from tests.test_read import operands, read, textbook, with_gradients
from tests.without_gpu import interpreted, jit_compiled


@pytest.fixture
def launches(monkeypatch):
    """The kernels launched so far. The CPU passes for a GPU."""
    names, launch, runs_triton = [], Launch.run, uncompiled.runs_triton
    monkeypatch.setattr(uncompiled, "runs_triton", lambda device: device.type == "cpu" or runs_triton(device))
    monkeypatch.setattr(Launch, "run", lambda *args: (names.append(args[0].template), launch(*args)))
    uncompiled._launches_on.cache_clear()
    return names


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, launches):
    with interpreted() if request.param == "cpu" else torch.cuda.device(0):
        assert uncompiled._launches_on(torch.empty(0, device=request.param).device)
        launches.clear()
        yield request.param


def on(device, *args, dtype=torch.float32, **kwargs):
    return [value.detach().to(device).requires_grad_() for value in operands(*args, dtype=dtype, **kwargs)]


def assert_matches(measure, inputs, function=read, definition=textbook, tolerance=5e-5):
    exact = measure(definition, [value.double() for value in inputs])
    for found, expected in zip(measure(function, inputs), exact, strict=True):
        assert reference.relative_error(found, expected) < tolerance


@pytest.mark.parametrize(("count", "shape"), [(3, (8,)), (2, (2, 3, 96)), (9, (5, 1536)), (32, (2, 40))])
def test_one_launch_forward_and_two_backward(device, launches, count, shape):
    assert_matches(with_gradients, on(device, count, shape))
    assert launches == ["read_forward", "read_backward", "sum_shares"]


@pytest.mark.parametrize(("count", "kernels"), [(33, 1), (65, 1), (128, 1), (129, 0)])
@torch.no_grad()
def test_inference_takes_more_sources_than_training(device, launches, count, kernels):
    assert_matches(lambda function, inputs: [function(*inputs)], on(device, count, (2, 40)))
    assert launches == ["read_forward"] * kernels


def test_a_kept_plan_serves_other_tokens_and_dtypes_as_the_op_does(device, launches):
    for shape, dtype in (((1, 24), torch.float32), ((2, 5, 24), torch.float32), ((3, 24), torch.float16)):
        inputs = on(device, 3, shape, dtype=dtype)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            expected = with_gradients(read, inputs)
        assert {"attnres::read", "attnres::read_forward"} <= {event.name for event in profile.events()}
        torch.testing.assert_close(with_gradients(read, inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_worse_than_the_definition(device, dtype):
    model, x = Chain(width=96).to(device, dtype), torch.randn(8, 96).to(device, dtype)
    plain = model.textbook(dtype)
    ours, theirs = errors(model, model, x), errors(plain, plain, x)
    assert all(ours[name] <= 1.1 * theirs[name] for name in ours), (ours, theirs)


def test_odd_operands(device, launches):
    """No gain, a narrow source, a strided one, one given twice, and a result changed in place."""

    def odd(read, narrow):
        return lambda query, a, b: read(query, None, a.mT, narrow(b), a.mT).mul_(2)

    query, _, first, second = on(device, 2, (8, 8))
    inputs = [query, first, second.detach().bfloat16().float().requires_grad_()]
    assert_matches(with_gradients, inputs, odd(read, torch.Tensor.bfloat16), odd(textbook, lambda b: b), 5e-3)
    assert "read_backward" in launches


@pytest.mark.slow
@pytest.mark.parametrize("narrow", [0, 8])
def test_many_wide_sources_of_two_dtypes_build_and_match(launches, narrow):
    inputs = on("cpu", 9, (2, 7168))
    inputs[2 + narrow] = inputs[2 + narrow].bfloat16()
    with torch.no_grad():
        with jit_compiled():
            read(*inputs)
        with interpreted():
            assert_matches(lambda function, inputs: [function(*inputs)], inputs)
    assert launches.count("read_forward") == 3  # the first is a trial


def second_derivatives(function, inputs):
    query, gain, first, second = inputs
    output = function(query, gain.detach(), first, second * first.sin())
    gradients = torch.autograd.grad(output.sin().sum(), (query, first), create_graph=True)
    return *gradients, *torch.autograd.grad(sum(g.square().sum() for g in gradients), (query, first, second))


def vectorised_jacobian(function, inputs):
    return torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True)


def vmapped_backward(function, inputs):
    output = function(*inputs)
    rows = torch.stack([output.detach(), output.detach().cos()])
    return torch.vmap(lambda row: torch.autograd.grad(output, inputs, row))(rows)


def per_sample_gradients(function, inputs):
    gradient = torch.func.grad(lambda *inputs: function(*inputs).square().sum())
    return torch.vmap(gradient, in_dims=(None, None, 0, 0))(*inputs)


def forward_mode(function, inputs):
    return torch.func.jvp(function, tuple(inputs), tuple(value.cos() for value in inputs))


@pytest.mark.parametrize(
    "measure", [second_derivatives, vectorised_jacobian, vmapped_backward, per_sample_gradients, forward_mode]
)
def test_other_derivatives(device, measure):
    assert_matches(measure, on(device, 2, (2, 8)))


@pytest.mark.parametrize(
    "operand", [dict(count=33), dict(dtype=torch.float64), dict(shape=(2, 0, 8))], ids=str
)
def test_what_the_kernel_does_not_take_runs_as_the_definition(device, launches, operand):
    inputs = on(device, **operand)
    torch.testing.assert_close(with_gradients(read, inputs), with_gradients(textbook, inputs))
    assert not launches


def test_mismatched_shapes_never_reach_the_kernel(device, launches):
    query, gain, first, second = on(device, 2)
    for arguments in (([first, second[:1]], query, gain), ([first, second], query[:5], None)):
        with pytest.raises(RuntimeError):
            READ(*arguments, 1e-6, 1.0)
    assert not launches


def test_tracers_get_the_definition(device, launches):
    inputs = on(device)
    graph = make_fx(read, tracing_mode="fake")(*inputs)
    assert "attnres" not in graph.code
    assert_matches(with_gradients, inputs, torch.compile(read, backend="aot_eager", fullgraph=True))
    assert not launches


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_the_first_read_may_be_in_a_selective_checkpoint(device, policy):
    def checkpointed(*inputs):
        contexts = create_selective_checkpoint_contexts(lambda *_, **__: policy)
        return checkpoint(read, *inputs, use_reentrant=False, context_fn=lambda: contexts)

    uncompiled._launches_on.cache_clear()
    assert_matches(with_gradients, on(device), checkpointed)


def test_apply_compiles_nothing_and_the_model_then_uses_the_kernel(launches):
    with interpreted():
        model = models.Net()
        models.randomise(attnres_fx.apply(model, block_size=4))
        assert not launches
        ids = models.tokens()
        with torch.inference_mode():
            found = model(ids)
    assert launches.count("read_forward") == 1 + 6  # the first is a trial
    assert reference.relative_error(found, model.double()(ids)) < 1e-5


def test_a_triton_that_cannot_launch_costs_only_speed(launches, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(Launch, "run", no_compiler)
    with interpreted(), pytest.warns(UserWarning, match="C compiler"):
        assert_matches(with_gradients, on("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 768), (3, 101), (32, 4096)])
def test_tritons_launcher_builds_it_for_sm90(launches, shape):
    inputs = on("cpu", 3, shape, dtype=torch.bfloat16)
    with jit_compiled() as built:
        with_gradients(read, inputs)
    assert len(built) == 4 and all(".target sm_90" in kernel.asm["ptx"] for kernel in built)
