import math
import types

import pytest
import torch
from torch import nn

import attnres_fx
from attnres_fx import errors
from attnres_fx.applied import named_rules
from attnres_fx.trace import weightless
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
from tests.zoo import ZOO


def test_worked_example():
    sources = torch.diag(torch.tensor([2.0, 4.0, 6.0]))
    result = attnres_fx.read(sources, torch.tensor([0, math.log(2) / math.sqrt(3), 0]))
    torch.testing.assert_close(result, torch.tensor([0.5, 2, 1.5]))


@pytest.mark.parametrize("mix", ["sum", "mean"])
@pytest.mark.parametrize("block_size", [1, 2, 3, 4, 6, 50])
def test_outputs_and_gradients_match_the_definition(block_size, mix):
    model, ids = rewritten(block_size=block_size, mix=mix, eps=1e-3), tokens()
    assert_computes_attnres(model)
    rules = [rule for _, rule in named_rules(model)]
    x = model.trunk.embed(ids)
    depth = reference.Depth(
        x, attnres_fx.queries(model), [rule.gain for rule in rules], block_size, mix, 1e-3
    )
    for layer in model.trunk.layers:
        x = depth(layer.feed(depth(layer.attend(x))))
    torch.testing.assert_close(model.trunk(ids), model.trunk.norm(x))


@pytest.mark.parametrize(("blocks", "block_size"), [(1, 6), (2, 3), (4, 2), (5, 2), (8, 1)])
def test_blocks_count_writes_not_layers(blocks, block_size):
    assert attnres_fx.explain(Net(), blocks=blocks).chains[0].block_size == block_size


def test_starts_as_the_same_function_with_the_same_class_and_keys():
    model, ids = Net().double(), tokens()
    before, keys = model(ids), set(model.state_dict())
    assert attnres_fx.apply(model, ids) is model
    torch.testing.assert_close(model(ids), before)
    assert type(model) is Net and isinstance(model.trunk, Trunk) and type(model.trunk).__name__ == "Trunk"
    assert keys < set(model.state_dict())
    queries = attnres_fx.queries(model)
    assert [(query.shape, query.dtype, query.any()) for query in queries] == [
        ((WIDTH,), torch.float64, False)
    ] * 6
    assert queries[3] is model.trunk.layers[1].attnres_1.query


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: (ids,), lambda ids: {"ids": ids}])
def test_forms_of_example_inputs(form):
    assert len(attnres_fx.queries(attnres_fx.apply(Net(), form(tokens())))) == 6


@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (3, 0), (7,), (2, 3, 4)])
def test_other_shapes_than_the_example(shape):
    model, ids = rewritten(), tokens(*shape)
    torch.testing.assert_close(model(ids), by_hand(model, ids))


def test_autocast_keeps_the_stream_in_fp32():
    model, ids = Net(), tokens()
    with torch.autocast("cpu"):
        before = model(ids)
        torch.testing.assert_close(attnres_fx.apply(model, block_size=4)(ids), before, atol=0.02, rtol=0)
        randomise(model)
        assert model.trunk(ids).dtype == torch.float32
        assert reference.relative_error(model(ids), by_hand(model, ids)) < 0.02


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.seen = []

    def forward(self, x):
        self.calls += 1
        self.seen.append(torch.rand(1))
        self.cached = x
        return super().forward(x)


def test_explain_changes_nothing():
    model = Net(Stateful)
    before, seed = snapshot(model), torch.get_rng_state()
    attnres_fx.explain(model)
    assert snapshot(model) == before and model.trunk.layers[0].seen == []
    assert torch.equal(torch.get_rng_state(), seed)


class PacksForInference(Block):
    """As bitsandbytes' 4-bit layers do on the CPU, after which they pass on no gradient."""

    def __init__(self):
        super().__init__()
        self.value.weight.layout_record = types.SimpleNamespace(packed=False)

    def forward(self, x):
        weight = self.value.weight
        if not self.training and not weight.layout_record.packed:
            weight.data, weight.layout_record.packed, weight.was_run = weight.data.flip(0), True, True
        return super().forward(x)


@pytest.mark.parametrize("call", [attnres_fx.explain, attnres_fx.apply])
def test_weights_that_a_run_replaces_are_put_back(call):
    model = Net(PacksForInference)
    weight = model.trunk.layers[1].value.weight
    before, address = weight.detach().clone(), weight.data_ptr()
    call(model)
    assert torch.equal(weight, before) and weight.data_ptr() == address
    assert not weight.layout_record.packed and not hasattr(weight, "was_run")


def test_explain_shows_the_plan():
    report = attnres_fx.explain(Net(), block_size=4)
    (chain,) = report.chains
    assert (chain.path, chain.width, report.parameters) == ("trunk.layers", WIDTH, 12 * WIDTH)
    assert [(write.block, write.sources) for write in chain.writes] == [(0, 2)] * 4 + [(1, 3)] * 2
    assert [write.norm for write in chain.writes[-2:]] == [
        "LayerNorm trunk.layers.2.norm2",
        "RMSNorm trunk.norm",
    ]
    assert "trunk.layers.1" in str(report) and "starts as the same function" in str(report)
    assert "from scratch" in str(attnres_fx.explain(Net(), mix="mean"))


def test_explain_reports_a_refusal_without_raising():
    model, inputs = ZOO["bert"].build()
    report = attnres_fx.explain(model, inputs)
    assert "post_norm=True" in report.refusal and report.refusal in str(report) and report.parameters == 0


def _assert_refused(model, error, match, *inputs, **options):
    before = snapshot(model)
    with pytest.raises(error, match=match):
        attnres_fx.apply(model, *inputs, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": 0}, {"blocks": 2.0}, {"blocks": True}, {"block_size": -1}, {"blocks": 2, "block_size": 2},
        {"mix": "max"}, {"eps": 0}, {"eps": math.nan}, {"eps": "1e-6"}, {"post_norm": "yes"},
        {"rule": "dense"}, {"rule": nn.Linear}, {"chains": []}, {"chains": [3]}, {"chains": "decoder"},
        {"example_inputs": "text"},
    ],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused(options):
    _assert_refused(Net(), errors.OptionError, next(iter(options)), **options)


def test_unknown_options_and_non_modules_are_refused():
    with pytest.raises(errors.OptionError, match="block_sise"):
        attnres_fx.explain(Net(), block_sise=2)
    with pytest.raises(errors.OptionError, match="Module"):
        attnres_fx.apply(torch.sin)
    with pytest.raises(errors.NotAppliedError, match="apply"):
        attnres_fx.queries(Net())


def test_a_model_without_a_chain_is_refused():
    _assert_refused(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), errors.ChainError, "no residual chain")


def test_inputs_that_do_not_fit_are_refused():
    _assert_refused(Net(), errors.TraceError, "example_inputs", torch.randn(3))


def test_a_second_apply_is_refused_also_on_a_part_or_a_wrapper():
    model = rewritten()
    for target in (model, model.trunk, nn.Sequential(model)):
        _assert_refused(target, errors.AlreadyAppliedError, "already")


def test_too_many_sources_are_refused():
    _assert_refused(Net(depth=257), errors.LimitError, "larger blocks", block_size=1)


def test_a_model_that_strays_from_its_trace_is_rolled_back():
    model = Net()
    layer = model.trunk.layers[1]
    layer.forward = lambda x: Block.forward(layer, x)
    _assert_refused(model, errors.ChainError, "left as it was")


def test_post_norm_puts_the_read_in_place_of_the_add():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 3).double(), torch.randn(2, 5, WIDTH).double()
    _assert_refused(model, errors.ChainError, r"post-norm.*layers\.0\.norm1.*post_norm=True")
    randomise(attnres_fx.apply(model, post_norm=True, block_size=4))

    def expected(twin, x):
        depth = depth_of(twin, x)
        for layer in twin.layers:
            x = layer.norm1(depth(layer.self_attn(x, x, x)[0]))
            x = layer.norm2(depth(layer.linear2(layer.linear1(x).relu())))
        return x * torch.arange(WIDTH)

    assert_computes_attnres(model, lambda x: model(x) * torch.arange(WIDTH), expected, x)


@pytest.mark.parametrize(("chains", "reads"), [("decoder", 9), ([0], 6), (["encoder", 1], 15), (None, 15)])
def test_chains_are_picked_by_number_or_path(chains, reads):
    model, inputs = ZOO["t5"].build(train=False)
    before = model(**inputs).logits
    assert len(attnres_fx.queries(attnres_fx.apply(model, chains=chains))) == reads
    torch.testing.assert_close(model(**inputs).logits, before, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "ctrl", "mixtral", "mixtral_eager_experts"])
def test_a_meta_model_is_rewritten_without_weights(name, monkeypatch):
    monkeypatch.setattr(weightless, "_SMALL", 50)  # so that these tiny weights count as large
    with torch.device("meta"):
        model, _ = ZOO[name].factory(True)
    attnres_fx.apply(model)
    assert all(weight.is_meta for weight in model.parameters()) and len(attnres_fx.queries(model)) == 6
    model.to_empty(device="cpu")
    assert all(not rule.query.any() and (rule.gain == 1).all() for _, rule in named_rules(model))


def test_a_model_without_source_code():
    scope = {"Block": Block}
    exec("class Typed(Block):\n def forward(s, x):\n  x = s.attend(x) + x\n  return x + s.feed(x)", scope)
    assert_computes_attnres(rewritten(scope["Typed"]))


def test_compile_as_a_class_decorator_covers_subclasses():
    @attnres_fx.compile(block_size=4)
    class Decorated(Net):
        pass

    class Deeper(Decorated):
        def __init__(self):
            super().__init__()
            self.trunk.layers.append(Block())

    assert [len(attnres_fx.queries(cls())) for cls in (Decorated, Deeper)] == [6, 8]
    with torch.compiler.set_stance("force_eager"):
        assert_computes_attnres(randomise(Deeper().double()))
