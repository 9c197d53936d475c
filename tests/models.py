"""A small Transformer, and the same model with AttnRes written by hand."""

import copy

import torch
from torch import nn

import attnres_fx
from attnres_fx.applied import named_rules
from tests import reference

WIDTH, VOCAB = 16, 23


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def attend(self, x):
        x = self.norm1(x)
        return (x @ x.transpose(-1, -2) / WIDTH).softmax(-1) @ self.value(x)

    def feed(self, x):
        return self.mlp(self.norm2(x))

    def forward(self, x):
        x = x + self.attend(x)
        return x + self.feed(x)


class Trunk(nn.Module):
    def __init__(self, block, depth):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(depth))
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class Net(nn.Module):
    def __init__(self, block=Block, trunk=Trunk, depth=3):
        super().__init__()
        self.trunk = trunk(block, depth)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.trunk(ids))


def tokens(*shape):
    return torch.randint(VOCAB, shape or (2, 5))


def randomise(model, std=0.3):
    """Zero queries hide most faults."""
    with torch.no_grad():
        for _, rule in named_rules(model):
            rule.query.normal_(std=std)
            rule.gain.normal_(1, 0.3)
    return model


def rewritten(block=Block, trunk=Trunk, depth=3, **options):
    model = Net(block, trunk, depth).double()
    return randomise(attnres_fx.apply(model, **{"block_size": 4, **options}))


def depth_of(model, embedding, chain=0):
    """The reference's state for one chain of the model, on the model's own queries and gains."""
    rules = [rule for _, rule in named_rules(model) if rule.site.chain == chain]
    queries, gains, site = [rule.query for rule in rules], [rule.gain for rule in rules], rules[0].site
    return reference.Depth(embedding, queries, gains, site.block_size, site.mix, site.eps)


def by_hand(model, ids, passes=1):
    """What a rewritten Net must compute. It calls sublayers only, never the rewritten modules."""
    x = model.trunk.embed(ids)
    depth = depth_of(model, x)
    for layer in list(model.trunk.layers) * passes:
        x = depth(layer.attend(x))
        x = depth(layer.feed(x))
    return model.head(model.trunk.norm(x))


def outputs_and_gradients(model, call):
    model.zero_grad()
    output = call()
    output.square().sum().backward()
    return {"output": output.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def assert_computes_attnres(model, call=None, expected=by_hand, ids=None, tolerance=1e-9):
    """Outputs and every gradient of `call(ids)` against `expected` on a float64 copy."""
    ids = tokens() if ids is None else ids
    twin = copy.deepcopy(model).double()
    wanted = outputs_and_gradients(twin, lambda: expected(twin, ids))
    got = outputs_and_gradients(model, lambda: (model if call is None else call)(ids))
    for name, value in wanted.items():
        assert (got[name] is None) == (value is None), name
        assert value is None or reference.relative_error(got[name], value) < tolerance, name


def snapshot(model):
    """Enough to tell that a model was left as it was."""
    modules = [
        (path, type(module), sorted(vars(module)), module.training, len(module._forward_pre_hooks))
        for path, module in model.named_modules()
    ]
    return modules, {name: value.tolist() for name, value in model.state_dict().items()}
