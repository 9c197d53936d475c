import copy
import functools

import pytest
import torch
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import attnres_fx
from attnres_fx import errors
from tests.models import (
    Block,
    Trunk,
    assert_computes_attnres,
    by_hand,
    outputs_and_gradients,
    randomise,
    rewritten,
    tokens,
)
from tests.zoo import ZOO


def trunk_with(run):
    class Checkpointed(Trunk):
        def forward(self, ids):
            return self.norm(run(self.layers, self.embed(ids)))

    return Checkpointed


def each_layer(layers, x, region):
    for layer in layers:
        x = region(layer, x)
    return x


def every_other_layer(layers, x, region):
    for index, layer in enumerate(layers):
        x = region(layer, x) if index % 2 else layer(x)
    return x


def closures_with_adds(layers, x, region):
    for layer in layers:
        x = region(lambda x, layer=layer: x + layer.attend(x), x)
        x = x + region(layer.feed, x)
    return x


def nested(layers, x, region):
    return layers[2](region(lambda x: (each_layer(layers[:2], x, region), None), x)[0])


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("run", [each_layer, every_other_layer, closures_with_adds, nested])
def test_bare_calls(run, reentrant, compiled):
    region = functools.partial(checkpoint, use_reentrant=reentrant)
    model = rewritten(trunk=trunk_with(functools.partial(run, region=region)), block_size=3)
    assert_computes_attnres(model, torch.compile(model, backend="aot_eager") if compiled else None)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_sequential(reentrant):
    trunk = trunk_with(lambda layers, x: checkpoint_sequential(list(layers), 2, x, use_reentrant=reentrant))
    assert_computes_attnres(rewritten(trunk=trunk, depth=4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", list(wrapper.CheckpointImpl))
def test_torchs_wrapper(kind):
    model, ids = rewritten(), tokens()
    twin = copy.deepcopy(model)
    wrap = functools.partial(wrapper.checkpoint_wrapper, checkpoint_impl=kind)
    wrapper.apply_activation_checkpointing(model, wrap, lambda module: isinstance(module, Block))
    got = outputs_and_gradients(model, lambda: model(ids))
    expected = outputs_and_gradients(twin, lambda: by_hand(twin, ids))
    torch.testing.assert_close(list(got.values()), list(expected.values()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_forward_passes_before_backward(reentrant):
    region = functools.partial(checkpoint, use_reentrant=reentrant)
    model = rewritten(trunk=trunk_with(functools.partial(each_layer, region=region)))
    assert_computes_attnres(model, lambda ids: torch.cat([model(part) for part in ids.chunk(2)]))


def _enable(model, reentrant):
    if hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing(True)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def _step(model, inputs, call=None):
    torch.manual_seed(0)
    return outputs_and_gradients(model, lambda: (model if call is None else call)(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [("llama", False), ("llama", True), ("t5", False), ("t5", True), ("timm_deit3", False)],
)
def test_libraries_switch_it_on_after_apply(name, reentrant):
    model, inputs = ZOO[name].build()
    expected = _step(randomise(attnres_fx.apply(model.double(), blocks=2)), inputs := _double(inputs))
    _enable(model, reentrant)
    torch.testing.assert_close(_step(model, inputs), expected)


def _double(inputs):
    return {key: value.double() if key == "x" else value for key, value in inputs.items()}


def test_a_checkpointed_llama_compiles_to_one_graph_with_every_read():
    model, inputs = ZOO["llama"].build()
    expected = _step(randomise(attnres_fx.apply(model, blocks=2)), inputs)
    _enable(model, reentrant=True)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(_step(model, inputs, compiled), expected, atol=1e-4, rtol=1e-3)
    assert graphs[0].count("attnres.read.default(") == 6 and "assert_async" not in graphs[0]


def _bytes_kept_for_backward(model, inputs):
    made = {}

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                made[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            return result

    with Watch():
        loss = model(**inputs).loss
    kept = sum(size for storage, size in made.items() if not storage.expired())
    loss.backward()
    return kept


@pytest.mark.parametrize("reentrant", [False, True])
def test_memory_is_saved(reentrant):
    model, inputs = ZOO["llama"].build()
    whole = _bytes_kept_for_backward(attnres_fx.apply(model, blocks=2), inputs)
    _enable(model, reentrant)
    assert _bytes_kept_for_backward(model, inputs) < whole / 3


class Homemade(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        return layer(x)


def test_a_checkpoint_of_another_library_raises():
    model = rewritten(trunk=trunk_with(functools.partial(each_layer, region=Homemade.apply)))
    with pytest.raises(errors.StreamError, match=r"torch\.utils\.checkpoint"):
        model(tokens())
