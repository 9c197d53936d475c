"""Ways to write a residual chain, and things that only look like one."""

import pytest
import torch
from torch import nn

import attnres_fx
from attnres_fx import errors
from tests import reference
from tests.models import (
    WIDTH,
    Block,
    Net,
    Trunk,
    assert_computes_attnres,
    by_hand,
    depth_of,
    randomise,
    rewritten,
    snapshot,
    tokens,
)


def block_with(step):
    """A block whose two writes are each `step(x, sublayer)`."""

    class Spelled(Block):
        def forward(self, x):
            return step(step(x, self.attend), self.feed)

    return Spelled


def in_place(x, f):
    x += f(x.clone())
    return x


def in_place_statement(x, f):
    x.add_(f(x.clone()))
    return x


def into_the_branch(x, f):
    out = f(x)
    out += x
    return out


def in_two_parts(x, f):
    half = f(x) / 2
    return (x + half) + half


def in_two_parts_in_place(x, f):
    half = f(x.clone()) / 2
    x += half
    x += half
    return x


def flattened(x, f):
    return (x.flatten(0, 1) + f(x).flatten(0, 1)).view(x.shape)


def with_a_side_add(x, f):
    return x + f((x + f(x) * 0) * 1.0)


def editing_a_gathered_copy(x, f):
    copy = x[torch.arange(len(x))]
    copy.mul_(2)
    return x + f(copy / 2)


SPELLINGS = {
    "branch first": lambda x, f: f(x) + x,
    "function": lambda x, f: torch.add(x, f(x)),
    "keywords": lambda x, f: torch.add(input=x, other=f(x)),
    "alpha": lambda x, f: x.add(f(x) / 2, alpha=2),
    "minus": lambda x, f: x - (-f(x)),
    "addcmul": lambda x, f: torch.addcmul(x, f(x), torch.ones(WIDTH, dtype=x.dtype)),
    "builtin sum": lambda x, f: sum([x, f(x)]),
    "bias first": lambda x, f: (x + torch.ones(WIDTH)) + (f(x) - 1),
    "unit weight": lambda x, f: 1.0 * x + f(x),
    "copies": lambda x, f: (x.clone() + f(x)).contiguous().to(x.dtype),
    "overflow clamp": lambda x, f: (x + f(x)).clamp(-64504, 64504),
    "no dropout": lambda x, f: nn.functional.dropout(x + f(x), 0.0),
    "in place": in_place,
    "in-place statement": in_place_statement,
    "into the branch": into_the_branch,
    "two parts": in_two_parts,
    "two parts in place": in_two_parts_in_place,
    "flattened": flattened,
    "side add": with_a_side_add,
    "edited copy": editing_a_gathered_copy,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_write(name, compiled):
    model = rewritten(block_with(SPELLINGS[name]), depth=2, block_size=3)
    assert_computes_attnres(
        model, torch.compile(model, backend="eager", fullgraph=True) if compiled else None
    )


class RootLoop(Trunk):
    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer.attend(x)
            x = x + layer.feed(x)
        return self.norm(x)


class HalfInTheLoop(Trunk):
    def forward(self, ids):
        x = layer_input = self.embed(ids)
        for index, layer in enumerate(self.layers):
            if index == 1:
                x = x + layer.attend(x)
                x = x + layer.feed(x)
            else:
                x = layer(x)
        return self.norm(x) + 0 * layer_input


class CastsBetweenLayers(Trunk):
    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x=x.unsqueeze(0).clone()).squeeze(0)
        return self.norm(x)


class HelperMethod(Trunk):
    def features(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, ids):
        return self.norm(self.features(self.embed(ids)))


class EditsAtBothEnds(Trunk):
    def forward(self, ids):
        x = self.embed(ids).neg()
        x.neg_()
        for layer in self.layers:
            x = layer(x)
        x.mul_(2)
        x += torch.zeros(WIDTH)
        return self.norm(x / 2)


class Add(nn.Module):
    def forward(self, left, right):
        return left + right


class SharedAdder(Trunk):
    def __init__(self, *args):
        super().__init__(*args)
        self.add = Add()

    def forward(self, ids):
        x = self.add(self.embed(ids), torch.zeros(WIDTH))
        for layer in self.layers:
            x = self.add(x, layer.attend(x))
            x = self.add(x, layer.feed(x))
        return self.norm(x)


class DelayedAdd(Block):
    """The add is the next layer's first op, as in serving engines."""

    def forward(self, update, residual):
        residual = update if residual is None else residual + update
        residual = residual + self.attend(residual)
        return self.feed(residual), residual


class PairLoop(Trunk):
    def forward(self, ids):
        update, residual = self.embed(ids), None
        for layer in self.layers:
            update, residual = layer(update, residual)
        return self.norm(update + residual)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("block", "trunk"),
    [
        *(
            (Block, trunk)
            for trunk in (
                RootLoop,
                HalfInTheLoop,
                CastsBetweenLayers,
                HelperMethod,
                SharedAdder,
                EditsAtBothEnds,
            )
        ),
        (DelayedAdd, PairLoop),
    ],
)
def test_structures_of_a_loop(block, trunk, compiled):
    model = rewritten(block, trunk)
    assert_computes_attnres(
        model, torch.compile(model, backend="eager", fullgraph=True) if compiled else None
    )


class Looped(Trunk):
    passes = 2

    def forward(self, ids):
        x = self.embed(ids)
        for layer in list(self.layers) * self.passes:
            x = layer(x)
        return self.norm(x)


def test_layers_applied_twice_have_reads_for_each_time():
    model = rewritten(trunk=Looped)
    assert len(attnres_fx.queries(model)) == 12
    assert_computes_attnres(model, expected=lambda twin, ids: by_hand(twin, ids, passes=2))
    model.trunk.passes = 3
    with pytest.raises(errors.StreamError, match="more often than planned"):
        model(tokens())


class TwoInputs(Trunk):
    def forward(self, ids):
        results = []
        for part in ids.chunk(2):
            x = self.embed(part)
            for layer in self.layers:
                x = layer(x)
            results.append(self.norm(x))
        return torch.cat(results)


class Siamese(Net):
    def forward(self, ids):
        return torch.cat([self.head(self.trunk(part)) for part in ids.chunk(2)])


@pytest.mark.parametrize("build", [lambda: Net(trunk=TwoInputs), Siamese])
def test_one_stack_run_on_two_inputs_is_one_chain(build):
    model = randomise(attnres_fx.apply(build().double(), tokens(), block_size=4))
    assert len(attnres_fx.queries(model)) == 6
    assert_computes_attnres(model)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_sequentials_as_layers_and_as_the_model():
    layers = [Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(3)]
    model = randomise(attnres_fx.apply(nn.Sequential(*layers, nn.Linear(WIDTH, 3)).double(), block_size=2))

    def expected(twin, x):
        depth = depth_of(twin, x)
        for layer in list(twin)[:3]:
            x = depth(layer[-1](layer[0](x)))
        return twin[3](x)

    assert_computes_attnres(model, expected=expected, ids=torch.randn(5, WIDTH).double())


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 4)

    def forward(self, x):
        x = x * 2
        for weight in self.weights:
            x = x + torch.tanh(x @ weight)
        return x


def test_a_model_with_no_submodules():
    x = torch.randn(5, WIDTH).double()
    model = randomise(attnres_fx.apply(Functional().double(), x, block_size=3))

    def expected(twin, x):
        depth = depth_of(twin, x := x * 2)
        for weight in twin.weights:
            x = depth(torch.tanh(x @ weight))
        return x

    assert_computes_attnres(model, expected=expected, ids=x)


class LongSkips(Trunk):
    scale = staticmethod(torch.clone)

    def forward(self, ids):
        first = self.layers[0](self.embed(ids))
        return self.norm(self.layers[2](self.layers[1](first) + self.scale(first)))


@pytest.mark.parametrize("scale", [torch.clone, torch.neg])
def test_a_long_skip_is_part_of_a_write(scale, monkeypatch):
    monkeypatch.setattr(LongSkips, "scale", staticmethod(scale))

    def expected(twin, ids):
        depth = depth_of(twin, x := twin.trunk.embed(ids))
        one, two, three = twin.trunk.layers
        first = depth(one.feed(depth(one.attend(x))))
        x = depth(two.feed(depth(two.attend(first))) + scale(first))
        return twin.head(twin.trunk.norm(depth(three.feed(depth(three.attend(x))))))

    assert_computes_attnres(rewritten(trunk=LongSkips), expected=expected)


class PositionsAtEachLayer(Trunk):
    def forward(self, ids):
        x = self.embed(ids)
        positions = torch.linspace(0, 1, x.numel(), dtype=x.dtype).view(x.shape)
        for layer in self.layers:
            x = layer(x + positions)
        return self.norm(x)


def test_a_term_added_between_layers_joins_the_write_before_it():
    def expected(twin, ids):
        x = twin.trunk.embed(ids)
        positions = torch.linspace(0, 1, x.numel(), dtype=x.dtype).view(x.shape)
        depth = depth_of(twin, x := x + positions)
        for layer, added in zip(twin.trunk.layers, (positions, positions, 0), strict=True):
            x = depth(layer.feed(depth(layer.attend(x))) + added)
        return twin.head(twin.trunk.norm(x))

    assert_computes_attnres(rewritten(trunk=PositionsAtEachLayer), expected=expected)


class Dropping(Trunk):
    dropped = None

    def forward(self, ids):
        x = self.embed(ids)
        for index, layer in enumerate(self.layers):
            x = x if self.training and index == self.dropped else layer(x)
        return self.norm(x)


@pytest.mark.parametrize("dropped", range(3))
def test_a_dropped_layer_leaves_its_writes_out(dropped):
    model, ids = rewritten(trunk=Dropping, block_size=1), tokens()
    model.trunk.dropped = dropped
    sources = [x := model.trunk.embed(ids)]
    for layer in (layer for index, layer in enumerate(model.trunk.layers) if index != dropped):
        for sublayer, rule in ((layer.attend, layer.attnres_0), (layer.feed, layer.attnres_1)):
            sources.append(sublayer(x))
            x = len(sources) * reference.read(sources, rule.query, rule.gain)
    torch.testing.assert_close(model.trunk(ids), model.trunk.norm(x))


def test_residuals_inside_a_branch_are_not_a_chain():
    def nested(x, f):
        inner = f(x)
        inner = inner + f(inner)
        return x + (inner + f(inner))

    assert [len(chain.writes) for chain in attnres_fx.explain(Net(block_with(nested))).chains] == [6]


def edited_by_index(x, f):
    x = x + f(x)
    x[:, 0] = 0
    return x


def edited_through_a_view(x, f):
    x = x + f(x)
    x[:, 0].mul_(2)
    return x


REFUSED = {
    "scaled.*`mul`": lambda x, f: 0.9 * x + f(x),
    "scaled.*`div`": lambda x, f: (x + f(x)) / 2**0.5,
    "edited.*`setitem`": edited_by_index,
    "edited.*`mul_`": edited_through_a_view,
    "edited.*`clamp`": lambda x, f: (x + f(x)).clamp(-1, 1),
    "edited.*`dropout`": lambda x, f: nn.functional.dropout(x + f(x), 0.1, False),
    "edited.*`detach`": lambda x, f: x.detach() + f(x),
    "edited.*`transpose`": lambda x, f: (x.transpose(0, 1) + f(x).transpose(0, 1)).transpose(0, 1),
    "edited.*`flip`": lambda x, f: (x + f(x)).flip(1),
    "last dimension.*`avg_pool1d`": lambda x, f: x + f(nn.functional.avg_pool1d(x.relu().chunk(1)[0], 1)),
    "post-norm.*`layer_norm`": lambda x, f: nn.functional.layer_norm(x + f(x), (WIDTH,)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_streams_are_refused_with_module_and_line(reason):
    model = Net(block_with(REFUSED[reason]))
    before = snapshot(model)
    with pytest.raises(
        errors.ChainError, match=rf"{reason} in module trunk\.layers\.0 \(.*test_spellings\.py:\d+"
    ):
        attnres_fx.apply(model)
    assert snapshot(model) == before


class ScaledOnce(Trunk):
    def forward(self, ids):
        return self.layers[2](self.layers[1](self.layers[0](self.embed(ids))) * 0.5)


def test_one_edit_refuses_the_whole_chain():
    with pytest.raises(errors.ChainError, match="scaled"):
        attnres_fx.apply(Net(trunk=ScaledOnce))


class ByHand(Trunk):
    def forward(self, ids):
        embedding = self.embed(ids)
        total = self.layers[0].attend(embedding)
        for layer in self.layers:
            total = total + layer.feed(reference.read([embedding, total], self.norm.weight))
        return total


def test_a_model_with_attnres_of_its_own_is_not_rewritten():
    with pytest.raises(errors.ChainError, match="needs no apply"):
        attnres_fx.apply(Net(trunk=ByHand))
