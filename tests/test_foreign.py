import runpy
from importlib.metadata import distribution

import pytest
import torch

import attnres_fx
from attnres_fx.errors import CheckpointError
from tests import reference
from tests.stacks import IDS, assert_same_state, llama, logits, toy, trained
from tests.test_saving import Tiny


@pytest.fixture(scope="module")
def naive_attnres():
    """Run by its file, since importing the package looks for a GPU."""
    return runpy.run_path(distribution("fla-core").locate_file("fla/ops/attnres/naive.py"))["naive_attnres"]


@torch.no_grad()
def as_they_run_it(model, tensors, names, block_size, naive_attnres):
    """Each sublayer reads first, then opens a block if its number says so."""
    inner = model.model

    def read(name, sources):
        return naive_attnres(tensors[f"{name}_proj.weight"], sources, tensors[f"{name}_norm.weight"])

    sources = [inner.embed_tokens(IDS)]
    angles = inner.rotary_emb(sources[0], torch.arange(IDS.shape[1])[None])
    for number in range(2 * len(inner.layers)):
        layer = inner.layers[number // 2]
        x = read(f"model.layers.{number // 2}.{names[number % 2]}", sources)
        if number % 2:
            update = layer.mlp(layer.post_attention_layernorm(x))
        else:
            update = layer.self_attn(layer.input_layernorm(x), angles, None)[0]
        sources.append(sources.pop() + update if number % block_size else update)
    return model.lm_head(inner.norm(read(f"model.{names[2]}", sources)))


@pytest.mark.parametrize(
    ("layout", "names", "block_size", "config"),
    [
        ("fla", ("attn_res", "mlp_res", "res"), 3, {"attnres_block_size": 3, "norm_eps": 1e-6}),
        (
            "kimi",
            ("self_attention_res", "mlp_res", "output_attn_res"),
            4,
            {"attn_res_block_size": 2, "rms_norm_eps": 1e-6},
        ),
    ],
)
def test_export_and_import_agree_with_flas_op(naive_attnres, layout, names, block_size, config):
    model = trained(llama(), block_size=block_size, mix="mean")
    tensors, entries = attnres_fx.export_reads(model, layout)
    assert entries == config
    assert len(tensors) == 14
    assert all(tensor.shape == ((1, 32) if "_proj" in name else (32,)) for name, tensor in tensors.items())
    expected = as_they_run_it(llama(), tensors, names, block_size, naive_attnres)
    assert reference.relative_error(logits(model), expected) < 1e-5

    fresh = attnres_fx.apply(llama(), block_size=block_size, mix="mean")
    whole = {f"language_model.{name}": tensor for name, tensor in (llama().state_dict() | tensors).items()}
    attnres_fx.import_reads(fresh, whole, {"text_config": config})
    assert_same_state(fresh, model.state_dict())


def test_misfits_are_refused_before_anything_is_copied():
    tensors, config = attnres_fx.export_reads(trained(toy(), mix="mean"))
    model = attnres_fx.apply(toy(), block_size=2, mix="mean")
    for given, settings, message in (
        (tensors, {"attnres_block_size": 4}, "block_size=4"),
        (tensors, {**config, "norm_eps": 1e-5}, "eps=1e-05"),
        (tensors, {}, "attnres_block_size"),
        ({k: v for k, v in tensors.items() if k != "res_norm.weight"}, config, "lack: res_norm"),
        ({**tensors, "blocks.3.mlp_res_proj.weight": torch.ones(1, 32)}, config, "no place"),
        ({**tensors, "res_norm.weight": torch.ones(16)}, config, "shapes"),
        ({**tensors, "other.res_norm.weight": torch.ones(32)}, config, "more than one"),
    ):
        with pytest.raises(CheckpointError, match=message):
            attnres_fx.import_reads(model, given, settings)
        assert not any(query.any() for query in attnres_fx.queries(model))


def test_models_that_those_layouts_cannot_express():
    with pytest.raises(CheckpointError, match='mix="sum"'):
        attnres_fx.export_reads(trained(toy()))
    with pytest.raises(CheckpointError, match="odd"):
        attnres_fx.export_reads(trained(toy(), block_size=3), "kimi", any_mix=True)
    with pytest.raises(CheckpointError, match="write twice"):
        attnres_fx.export_reads(trained(Tiny(), mix="mean"))
