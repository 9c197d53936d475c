"""After apply, every way of calling the model computes AttnRes or raises."""

import copy
import gc
import io
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import attnres_fx
from attnres_fx import errors
from tests.models import (
    WIDTH,
    Block,
    Net,
    Trunk,
    assert_computes_attnres,
    by_hand,
    randomise,
    rewritten,
    tokens,
)
from tests.zoo import ZOO

CALLS = {
    "forward": lambda model: model.forward,
    "inner module": lambda model: lambda ids: model.head(model.trunk(ids)),
    "inner forward": lambda model: lambda ids: model.head(model.trunk.forward(ids)),
    "wrapper": nn.Sequential,
    "one graph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "dynamic shapes": lambda model: torch.compile(model, backend="eager", fullgraph=True, dynamic=True),
    "functional_call": lambda model: (
        lambda ids: torch.func.functional_call(model, dict(model.named_parameters()), ids)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_ways_of_calling(name):
    model = rewritten()
    assert_computes_attnres(model, CALLS[name](model))


def test_force_eager():
    model = rewritten()
    with torch.compiler.set_stance("force_eager"):
        assert_computes_attnres(model, torch.compile(model, backend="attnres"))


def test_a_graph_compiled_before_apply_is_not_reused():
    model = Net().double()
    compiled = torch.compile(model, backend="eager")
    compiled(tokens())
    randomise(attnres_fx.apply(model, block_size=4))
    assert_computes_attnres(model, compiled)


def test_apply_on_a_compiled_wrapper():
    model = Net().double()
    compiled = attnres_fx.apply(torch.compile(model, backend="eager"), tokens(), block_size=4)
    assert_computes_attnres(randomise(model), compiled)


class Breaking(Block):
    def forward(self, x):
        half = self.attend(x) / 2
        x = x + half
        torch._dynamo.graph_break()
        x = x + half
        update = self.feed(x)
        torch._dynamo.graph_break()
        return x + update


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_graph_breaks_inside_a_layer(backend):
    model = rewritten(Breaking)
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        assert_computes_attnres(model, compiled)


@pytest.mark.parametrize("wrap", [False, True])
def test_compiling_each_layer_gives_each_a_graph_with_its_reads(wrap):
    model, reads = rewritten(depth=10), []
    twin = copy.deepcopy(model)

    def backend(graph, inputs):
        reads.append(graph.code.count("attnres.read"))
        return graph

    for index, layer in enumerate(model.trunk.layers):
        if wrap:
            model.trunk.layers[index] = torch.compile(layer, backend=backend, fullgraph=True)
        else:
            layer.compile(backend=backend, fullgraph=True)
    for ids in (tokens(), tokens()):
        torch.testing.assert_close(model(ids), by_hand(twin, ids))
    assert reads == [2] * 10


class SideAdd(Block):
    def forward(self, x):
        x = x + self.attend(x + self.norm1.weight * 0)
        return x + self.feed(x)


def test_the_tracker_does_not_count_the_adds_of_a_running_graph():
    model = rewritten(SideAdd, depth=2)
    for layer in model.trunk.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_computes_attnres(model)


def _saved(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _saved])
def test_copies_compute_attnres_with_their_own_weights(clone):
    model, ids = rewritten(), tokens()
    before = model(ids)
    twin = clone(model)
    torch.testing.assert_close(twin(ids), before)
    assert_computes_attnres(randomise(twin))
    torch.testing.assert_close(model(ids), before)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_to(dtype, tolerance):
    assert_computes_attnres(rewritten().to(dtype), tolerance=tolerance)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, length = rewritten(), torch.export.Dim("length", min=2)
    program = torch.export.export(model, (tokens(),), dynamic_shapes=({1: length},), strict=strict)
    assert str(program.graph).count("attnres.read") == 6
    torch.export.save(program, buffer := io.BytesIO())
    ids = tokens(2, 9)
    for runnable in (torch.export.load(buffer), program.run_decompositions()):
        torch.testing.assert_close(runnable.module()(ids), by_hand(model, ids))


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_export_of_a_hugging_face_model(name):
    model, inputs = ZOO[name].build(train=False)
    inputs["use_cache"] = False
    program = torch.export.export(randomise(attnres_fx.apply(model)), (), inputs)
    torch.testing.assert_close(program.module()(**inputs).logits, model(**inputs).logits)


@pytest.mark.filterwarnings("ignore")
def test_tracers():
    model, ids = rewritten(), tokens()
    torch.testing.assert_close(torch.jit.trace(model, tokens())(ids), by_hand(model, ids))
    torch.testing.assert_close(torch.vmap(model)(ids), by_hand(model, ids))
    for tracer in (torch.jit.script, torch.fx.symbolic_trace):
        with pytest.raises(attnres_fx.AttnResError):
            tracer(model)


def test_threads_do_not_share_sources():
    model, batches = rewritten(), [tokens() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for ids, output in zip(batches, pool.map(model, batches), strict=True):
            torch.testing.assert_close(output, by_hand(model, ids))


def test_a_failed_call_leaves_nothing_behind():
    model = rewritten()
    handle = model.trunk.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens())
    handle.remove()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert_computes_attnres(model)


def test_sources_and_weights_are_freed_without_the_garbage_collector():
    model, held = rewritten(), []
    model.trunk.embed.register_forward_hook(lambda module, args, output: held.append(weakref.ref(output)))
    gc.collect()
    gc.disable()
    try:
        with torch.no_grad():
            output = model(tokens())
        assert held[0]() is None and output.shape[:2] == (2, 5)
        trunk = weakref.ref(model.trunk)
        del model
        assert trunk() is None
    finally:
        gc.enable()


def test_a_layer_alone_raises():
    with pytest.raises(errors.StreamError, match=r"through Trunk\.forward"):
        rewritten().trunk.layers[1](torch.randn(2, 5, WIDTH).double())


def _scale_in_place(module, args, output):
    output[:, 0].mul_(2)


EDITS = {
    "hook": lambda layers: layers[0].register_forward_hook(lambda module, args, output: output * 2),
    "adding hook": lambda layers: layers[0].register_forward_hook(
        lambda module, args, output: output + output
    ),
    "in-place hook": lambda layers: layers[0].register_forward_hook(_scale_in_place),
    "detaching hook": lambda layers: layers[0].register_forward_hook(
        lambda module, args, output: output.detach()
    ),
    "pre-hook": lambda layers: layers[1].register_forward_pre_hook(lambda module, args: args[0].flip(1)),
    "new first layer": lambda layers: layers.__setitem__(0, Block().double()),
    "new middle layer": lambda layers: layers.__setitem__(1, Block().double()),
    "extra last layer": lambda layers: layers.append(Block().double()),
    "swapped layers": lambda layers: layers.insert(0, layers.pop(2)),
    "patched forward": lambda layers: setattr(layers[0], "forward", lambda x: Block.forward(layers[0], x)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_edits_after_apply_raise(name, compiled):
    model = rewritten()
    EDITS[name](model.trunk.layers)
    with pytest.raises(RuntimeError if compiled else errors.StreamError, match="cannot compute AttnRes"):
        (torch.compile(model, backend="eager") if compiled else model)(tokens())


def _bind(module, plain):
    module.forward = types.MethodType(plain.forward, module)


def _swap_class(module, plain):
    module.__class__ = plain


def _override(module, plain):
    module.__class__ = type("Patched", (type(module),), {"forward": plain.forward})


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("owner_too", [False, True])
@pytest.mark.parametrize("patch", [_bind, _swap_class, _override])
def test_a_patch_of_every_layer_raises(patch, owner_too, training):
    model = rewritten().train(training)
    for layer in model.trunk.layers:
        patch(layer, Block)
    if owner_too:
        patch(model.trunk, Trunk)
    with pytest.raises(errors.StreamError, match="AttnRes"):
        model(tokens())
    torch.compiler.reset()
    with pytest.raises(errors.StreamError, match="AttnRes"):
        torch.compile(model, backend="eager")(tokens())


def test_hooks_that_only_look_are_fine():
    model, seen = rewritten(), []
    for layer in model.trunk.layers:
        layer.register_forward_hook(lambda module, args, output: seen.append(output.detach().mean()))
        layer.register_full_backward_hook(lambda *_: None)
    ids = tokens()
    torch.testing.assert_close(model(ids), by_hand(model, ids))
    assert len(seen) == 3


def test_a_path_that_the_example_missed_raises():
    from transformers import GPT2Config, GPT2Model

    model = attnres_fx.apply(
        GPT2Model(GPT2Config(n_embd=WIDTH, n_head=2, n_layer=2, add_cross_attention=True))
    )
    with pytest.raises(errors.StreamError, match="example_inputs that take this path"):
        model(tokens(), encoder_hidden_states=torch.randn(2, 3, WIDTH))


def test_other_methods_that_run_the_layers():
    model, inputs = ZOO["timm_vit"].build(train=False)
    randomise(attnres_fx.apply(model))
    features = model.forward_features(inputs["x"])
    torch.testing.assert_close(model.forward_head(features), model(**inputs))
    torch.testing.assert_close(model.forward_intermediates(inputs["x"])[0], features)


class TwoLoops(Trunk):
    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer.feed(x)
        return x

    def features(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer.feed(x)
        return x


def test_another_method_with_the_same_loop_does_not_run_it_plain():
    model, ids = rewritten(trunk=TwoLoops), tokens()
    torch.testing.assert_close(model.trunk.features(ids), model.trunk(ids))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_fused_path_of_torch_encoder_layers_is_not_taken(compiled):
    model, inputs = ZOO["torch_encoder_prenorm"].build(train=False)
    expected = randomise(attnres_fx.apply(model))(**inputs)
    with torch.no_grad():
        call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        torch.testing.assert_close(call(**inputs), expected, atol=1e-4, rtol=1e-4)


def test_the_backend_refuses_a_model_that_was_not_rewritten():
    with pytest.raises(errors.NotAppliedError, match=r"attnres_fx\.apply\(model\)"):
        torch.compile(Net(), backend="attnres")(tokens())
