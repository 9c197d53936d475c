"""The read in eager mode."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnres_fx
from attnres_fx.codegen.definition import depth_weights
from attnres_fx.errors import LimitError, OptionError
from attnres_fx.ops import READ, scaled_read
from tests import reference


@pytest.fixture(autouse=True, params=["stacked", "unstacked"])
def batching(request, monkeypatch):
    """Large sources are taken one by one."""
    if request.param == "unstacked":
        monkeypatch.setattr("attnres_fx.codegen.definition.LEAST_UNSTACKED", 0)


def operands(count=3, shape=(2, 3, 8), dtype=torch.float64):
    """A query, a gain, then the sources."""
    values = [0.3 * torch.randn(shape[-1]), 1 + 0.3 * torch.randn(shape[-1]), *torch.randn(count, *shape)]
    return [value.to(dtype).requires_grad_() for value in values]


def read(query, gain, *sources):
    return attnres_fx.read(sources, query, gain)


def textbook(query, gain, *sources):
    return reference.read(sources, query, gain)


def with_gradients(function, inputs):
    output = function(*inputs)
    d_output = torch.arange(output.numel(), device=output.device).cos().view_as(output)
    return output, *torch.autograd.grad(output, inputs, d_output)


def test_worked_example():
    sources, query = torch.diag(torch.tensor([2.0, 4, 6])), torch.tensor([0, math.log(2) / math.sqrt(3), 0])
    torch.testing.assert_close(attnres_fx.read(sources.unbind(), query), torch.tensor([0.5, 2, 1.5]))
    torch.testing.assert_close(depth_weights(sources, query, None, 1e-6), torch.tensor([0.25, 0.5, 0.25]))


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 96), (2, 0, 8)])
@pytest.mark.parametrize("function", [read, lambda *inputs: checkpoint(read, *inputs, use_reentrant=False)])
def test_matches_the_definition(function, shape):
    inputs = operands(shape=shape)
    torch.testing.assert_close(with_gradients(function, inputs), with_gradients(textbook, inputs))


def test_first_second_and_forward_derivatives():
    def scaled(query, gain, *sources):
        return scaled_read(sources, query, gain, 1e-2, 3.0)

    inputs = operands(shape=(2, 4))
    assert torch.autograd.gradcheck(scaled, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(scaled, inputs)


def test_per_sample_gradients():
    def per_sample(function):
        gradient = torch.func.grad(lambda *inputs: function(*inputs).square().sum())
        return torch.vmap(gradient, in_dims=(None, None, 0, 0, 0))(*inputs)

    inputs = operands()
    torch.testing.assert_close(per_sample(read), per_sample(textbook))


def test_bf16_is_no_worse_than_the_definition_in_bf16():
    inputs = operands(5, (16, 64), torch.bfloat16)
    exact = with_gradients(textbook, [value.double() for value in inputs])
    for ours, plain, true in zip(
        with_gradients(read, inputs), with_gradients(textbook, inputs), exact, strict=True
    ):
        assert ours.dtype == torch.bfloat16
        assert reference.relative_error(ours, true) <= reference.relative_error(plain, true)


def test_autocast_changes_nothing():
    inputs = operands(dtype=torch.float32)
    inputs[-1] = inputs[-1].bfloat16()
    expected = with_gradients(read, inputs)
    with torch.autocast("cpu"):
        torch.testing.assert_close(with_gradients(read, inputs), expected, rtol=0, atol=0)
    assert expected[0].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_saves_no_copy_of_a_source(dtype):
    inputs, saved = operands(4, (16, 64), dtype), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        read(*inputs)
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() >= 16 * 64}
    assert large == {source.data_ptr() for source in inputs[2:]}


def test_strided_sources_and_a_result_changed_in_place():
    query, gain, *sources = operands(shape=(8, 8, 8))
    inputs = [query, gain, *(source.transpose(0, 1).mT for source in sources)]
    found = with_gradients(lambda *inputs: read(*inputs).mul_(2), inputs)
    torch.testing.assert_close(found, with_gradients(lambda *inputs: 2 * textbook(*inputs), inputs))
    assert found[0].is_contiguous()


def test_meta_device():
    inputs = [value.to("meta") for value in operands(dtype=torch.bfloat16)]
    output = read(*inputs)
    assert (output.shape, output.dtype) == (inputs[2].shape, torch.bfloat16)
    assert torch.autograd.grad(output.sum(), inputs)[0].shape == (8,)


def test_export_keeps_one_node():
    class Model(torch.nn.Module):
        forward = staticmethod(lambda query, gain, first, second: read(query, gain, first, second))

    inputs = tuple(operands(2))
    program = torch.export.export(Model(), inputs)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [READ]
    torch.testing.assert_close(program.run_decompositions().module()(*inputs), textbook(*inputs))


@pytest.mark.parametrize(
    ("sources", "query", "eps", "error"),
    [
        ([], torch.ones(4), 1e-6, OptionError),
        ([torch.ones(2, 4), torch.ones(3, 4)], torch.ones(4), 1e-6, OptionError),
        ([torch.ones(2, 4).long()], torch.ones(4), 1e-6, OptionError),
        ([torch.ones(2, 4)], torch.ones(1, 4), 1e-6, OptionError),
        ([torch.ones(2, 4)], torch.ones(4), -1, OptionError),
        ([torch.ones(4)] * 513, torch.ones(4), 1e-6, LimitError),
        ([torch.ones(32_769)], torch.ones(32_769), 1e-6, LimitError),
    ],
)
def test_refusals(sources, query, eps, error):
    with pytest.raises(error):
        attnres_fx.read(sources, query, eps=eps)
