"""A residual chain written by hand, for the tests of the backend and its kernels."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from attnres_fx.backend import Options, run_passes
from attnres_fx.ops import scaled_read
from tests import reference


def offset_rms(x, weight, bias):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5) * (1.0 + weight)).to(x.dtype)


NORMS = {
    "rms": lambda x, weight, bias: F.rms_norm(x, weight.shape, weight, 1e-5),
    "layer": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 1e-5),
    "offset": offset_rms,
    "bare": lambda x, weight, bias: F.layer_norm(x, weight.shape),
    "unknown": lambda x, weight, bias: torch.tanh(x) * weight,
}


def textbook_read(sources, query, gain, eps, scale):
    return scale * reference.read(sources, query, gain, eps)


class Chain(nn.Module):
    """Each sublayer is an activation of its input, or of the sum of `fanout` linear maps of it."""

    activation = staticmethod(torch.sin)

    def __init__(self, writes=6, block=2, width=24, norm="rms", fanout=0, checkpointed=False):
        super().__init__()
        self.block, self.norm, self.checkpointed, self.read = block, NORMS[norm], checkpointed, scaled_read

        def vectors(count, mean, spread):
            return nn.ParameterList(mean + spread * torch.randn(width) for _ in range(count))

        self.queries, self.gains = vectors(writes, 0, width**-0.5), vectors(writes, 1, 0.3)
        self.weights, self.biases = vectors(writes + 1, 1, 0.3), vectors(writes + 1, 0, 0.3)
        self.maps = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(fanout)) for _ in range(writes)
        )

    def layer(self, first, hidden, *sources):
        for index in range(first, min(first + 2, len(self.queries))):
            normed = self.norm(hidden, self.weights[index], self.biases[index])
            terms = [linear(normed) for linear in self.maps[index]] or [normed]
            update = self.activation(sum(terms[1:], terms[0])).to(hidden.dtype)
            sources = (*sources[:-1], sources[-1] + update) if index % self.block else (*sources, update)
            hidden = self.read(sources, self.queries[index], self.gains[index], 1e-6, float(len(sources)))
        return hidden, *sources

    def forward(self, x):
        state = x, x
        for first in range(0, len(self.queries), 2):
            if self.checkpointed:
                state = checkpoint(self.layer, first, *state, use_reentrant=False)
            else:
                state = self.layer(first, *state)
        return self.norm(state[0], self.weights[-1], self.biases[-1])

    def textbook(self, dtype=torch.float64):
        twin = copy.deepcopy(self).to(dtype)
        twin.read, twin.checkpointed = textbook_read, False
        return twin


def results(run, model, x):
    """The output, and the gradients of the input and of each list of parameters."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    output = run(x)
    output.backward(torch.arange(output.numel(), device=x.device).cos().view(output.shape).to(output.dtype))
    found = {"output": output.detach(), "input": x.grad}
    for name, child in model.named_children():
        if gradients := [p.grad.flatten() for p in child.parameters() if p.grad is not None]:
            found[name] = torch.cat(gradients)
    return found


def errors(run, model, x):
    """Relative errors of `results` against the textbook chain in float64."""
    twin = model.textbook()
    expected, found = results(twin, twin, x.double()), results(run, model, x)
    assert found.keys() == expected.keys()
    return {name: reference.relative_error(found[name], expected[name]) for name in expected}


class Passes:
    """A backend that runs the passes, keeps each graph, and hands it to `then` and not to Inductor."""

    def __init__(self, then="eager", **options):
        self.then, self.options, self.graphs = then, Options(**options), []

    def __call__(self, module, inputs):
        run_passes(module, inputs, self.options)
        self.graphs.append(module)
        return (torch._dynamo.lookup_backend(self.then) if isinstance(self.then, str) else self.then)(
            module, inputs
        )

    def calls(self, function):
        return [node for module in self.graphs for node in module.graph.nodes if node.target is function]
