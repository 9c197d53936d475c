import copy

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

import attnres_fx
from attnres_fx.errors import CheckpointError
from tests.reference import relative_error
from tests.stacks import assert_same_state, trained
from tests.test_from_pretrained import REFUSED
from tests.test_zoo import HandRewrite

DiT, Wan = diffusers.DiTTransformer2DModel, diffusers.WanTransformer3DModel
STEPS = torch.tensor([1, 2])


def dit():
    sizes = dict(num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8, in_channels=4)
    inputs = dict(hidden_states=torch.randn(2, 4, 8, 8), timestep=STEPS, class_labels=STEPS)
    return DiT(**sizes, out_channels=4).eval(), inputs


def wan():
    sizes = dict(num_attention_heads=2, attention_head_dim=12, num_layers=3, text_dim=12, ffn_dim=16)
    video, text = torch.randn(2, 16, 2, 4, 4), torch.randn(2, 5, 12)
    return Wan(**sizes).eval(), dict(hidden_states=video, timestep=STEPS, encoder_hidden_states=text)


@pytest.mark.parametrize("build", [dit, wan])
@torch.no_grad()
def test_a_restored_model_computes_attnres(tmp_path, build):
    plain, inputs = build()
    model = trained(copy.deepcopy(plain), inputs, mix="mean")
    model.save_pretrained(tmp_path)
    restored = attnres_fx.from_pretrained(tmp_path, example_inputs=inputs)
    found, before = restored(**inputs).sample, plain(**inputs).sample
    with HandRewrite(plain, model, "w"):
        expected = plain(**inputs).sample
    assert relative_error(found, expected) < 1e-5 < relative_error(found, before)


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "20KB"}, {"max_shard_size": "20KB", "variant": "v"}]
)
def test_a_folder_restores_and_stock_loading_refuses_it(tmp_path, options):
    (model, inputs), variant = dit(), options.get("variant")
    model.save_pretrained(tmp_path, variant=variant)  # shards leave this file in place
    trained(model, inputs).save_pretrained(tmp_path, **options)
    restored = attnres_fx.from_pretrained(tmp_path, example_inputs=inputs, variant=variant)
    assert isinstance(restored, DiT) and "attnres" not in restored.config
    assert_same_state(restored, model.state_dict())
    for stock in (DiT, diffusers.AutoModel):
        with pytest.raises(ValueError, match=REFUSED):
            stock.from_pretrained(tmp_path, variant=variant)


def test_a_pipeline_takes_the_restored_component(tmp_path):
    model, inputs = dit()
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=4)
    diffusers.DiTPipeline(trained(model, inputs), vae, diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        diffusers.DiTPipeline.from_pretrained(tmp_path)
    restored = attnres_fx.from_pretrained(
        tmp_path,
        diffusers.AutoModel,
        subfolder="transformer",
        example_inputs=inputs,
        torch_dtype=torch.float32,
    )
    pipeline = diffusers.DiTPipeline.from_pretrained(tmp_path, transformer=restored)
    assert_same_state(pipeline.transformer, model.state_dict())
    assert pipeline([1], num_inference_steps=2, output_type="pt").images.isfinite().all()


def test_a_plain_model_built_from_a_marked_config_saves_as_a_plain_one(tmp_path):
    model, inputs = dit()
    trained(model, inputs).save_config(tmp_path)
    plain = DiT.from_config(DiT.load_config(tmp_path))
    plain.save_pretrained(tmp_path / "plain")
    assert_same_state(DiT.from_pretrained(tmp_path / "plain"), plain.state_dict())
    with pytest.raises(CheckpointError, match="Load it with diffusers"):
        attnres_fx.from_pretrained(tmp_path / "plain")


def test_a_real_quantisation_config_reaches_diffusers(tmp_path):
    model, inputs = dit()
    model.register_to_config(quantization_config={"quant_method": "three-bit"})
    trained(model, inputs).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="got three-bit"):
        attnres_fx.from_pretrained(tmp_path, example_inputs=inputs)


def test_a_folder_without_a_record_opens_by_its_state_dict(tmp_path):
    """As versions up to 0.1.2 wrote it."""
    model, inputs = dit()
    trained(model, inputs).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(model.to_json_string())
    restored = attnres_fx.apply(DiT.from_pretrained(tmp_path), inputs, block_size=2)
    restored.load_state_dict(load_file(tmp_path / "diffusion_pytorch_model.safetensors"))
    assert_same_state(restored, model.state_dict())


def test_a_lora_carries_the_reads(tmp_path):
    plain, inputs = wan()
    model = trained(copy.deepcopy(plain), inputs)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    model.save_lora_adapter(tmp_path)
    file = dict(prefix=None, weight_name="pytorch_lora_weights.safetensors")
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.deepcopy(plain).load_lora_adapter(tmp_path, **file)
    attnres_fx.apply(plain, inputs, block_size=2).load_lora_adapter(tmp_path, **file)
    assert torch.equal(plain(**inputs).sample, model(**inputs).sample)
