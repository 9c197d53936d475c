"""The FX pass on graphs from each tracer."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnres_fx
from attnres_fx import errors
from tests.models import Net, Trunk, by_hand, randomise, tokens
from tests.test_spellings import REFUSED, SPELLINGS, block_with
from tests.zoo import ZOO

TRACERS = {
    "export": lambda model, ids: torch.export.export(model, (ids,)).module(),
    "core aten": lambda model, ids: torch.export.export(model, (ids,)).run_decompositions().module(),
    "dynamo": lambda model, ids: torch._dynamo.export(model)(ids).graph_module,
    "symbolic": lambda model, ids: torch.fx.symbolic_trace(model),
}


def _with_reads_of(graph, model):
    """The traced model, given the rewritten graph's reads so that `by_hand` finds them."""
    model = copy.copy(model)
    model._modules = model._modules | {
        name: child for name, child in graph.named_children() if "attnres" in name
    }
    return model


@pytest.mark.parametrize("tracer", TRACERS)
def test_rewrite_matches_the_definition(tracer):
    model, ids = Net().double(), tokens()
    graph = TRACERS[tracer](model, ids)
    assert attnres_fx.rewrite(graph, block_size=4) is graph
    torch.testing.assert_close(graph(ids), model(ids))
    queries = attnres_fx.queries(randomise(graph))
    got, expected = graph(ids), by_hand(_with_reads_of(graph, model), ids)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), queries) for output in (got, expected))
    )
    torch.testing.assert_close(copy.deepcopy(graph)(ids), expected)
    with pytest.raises(errors.AlreadyAppliedError):
        attnres_fx.rewrite(graph)


@pytest.mark.parametrize("tracer", ["export", "dynamo", "symbolic"])
@pytest.mark.parametrize(
    "name", ["alpha", "builtin sum", "in-place statement", "two parts in place", "flattened"]
)
def test_spellings(name, tracer):
    model, ids = Net(block_with(SPELLINGS[name]), depth=2).double(), tokens()
    graph = randomise(attnres_fx.rewrite(TRACERS[tracer](model, ids), block_size=3))
    torch.testing.assert_close(graph(ids), by_hand(_with_reads_of(graph, model), ids))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("reason", ["scaled.*`mul`", "post-norm.*`layer_norm`", "edited.*`setitem`"])
def test_a_refused_graph_is_left_as_it_was(reason, tracer):
    if (tracer, reason) == ("symbolic", "edited.*`setitem`"):
        pytest.skip("symbolic_trace cannot trace item assignment")
    graph = TRACERS[tracer](Net(block_with(REFUSED[reason]), depth=2), tokens())
    code = graph.code
    with pytest.raises(errors.ChainError, match=reason.split(".")[0]):
        attnres_fx.rewrite(graph)
    assert graph.code == code


def test_rewrite_inside_a_backend():
    model, ids, graphs = Net().double(), tokens(), []

    def backend(graph, inputs):
        graphs.append(randomise(attnres_fx.rewrite(graph, block_size=4)))
        return graph

    output = torch.compile(model, backend=backend, fullgraph=True)(ids)
    torch.testing.assert_close(output, by_hand(_with_reads_of(graphs[0], model), ids))


def test_an_exported_llama_matches_the_live_rewrite():
    model, inputs = ZOO["llama"].build(train=False)
    inputs["use_cache"] = False
    graph = attnres_fx.rewrite(torch.export.export(model, (), inputs).module(), blocks=2)
    attnres_fx.apply(model, blocks=2)
    for module in (graph, model):
        torch.manual_seed(1)
        randomise(module)
    torch.testing.assert_close(graph(**inputs).logits, model(**inputs).logits)


class NeedsTwoInputs(Net):
    def forward(self, ids, scale):
        return super().forward(ids) * scale.view(3)[0]


def test_a_symbolic_graph_shows_its_width_by_its_weights():
    graph = attnres_fx.rewrite(torch.fx.symbolic_trace(NeedsTwoInputs()))
    assert [query.shape for query in attnres_fx.queries(graph)] == [(16,)] * 6


class PartlyCheckpointed(Trunk):
    def forward(self, ids):
        return self.layers[2](
            checkpoint(self.layers[1], self.layers[0](self.embed(ids)), use_reentrant=False)
        )


def test_writes_in_a_subgraph_are_refused():
    def backend(graph, inputs):
        with pytest.raises(errors.ChainError, match="subgraph"):
            attnres_fx.rewrite(graph)
        return graph

    assert torch.compile(Net(trunk=PartlyCheckpointed), backend=backend, fullgraph=True)(tokens()).dim() == 3


def test_rewrite_takes_only_graphs():
    with pytest.raises(errors.OptionError, match="apply"):
        attnres_fx.rewrite(Net())
