import copy
import json
import pickle
import subprocess
import sys
import warnings

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import attnres_fx
from attnres_fx.errors import CheckpointError
from tests import reference, zoo
from tests.stacks import IDS, Blend, ByHand, assert_same_state, llama, logits, trained

REFUSED = r"attnres_fx\.from_pretrained"


@pytest.fixture
def saved(tmp_path):
    model = trained(llama(tie_word_embeddings=True), mix="mean")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "10KB"}, {"max_shard_size": "10KB", "variant": "v"}]
)
def test_a_folder_restores_and_can_be_saved_again(tmp_path, options):
    model, variant = trained(llama(), mix="mean"), options.get("variant")
    model.save_pretrained(tmp_path / "first", **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        attnres_fx.from_pretrained(tmp_path / "first", variant=variant).save_pretrained(tmp_path / "second")
    restored = attnres_fx.from_pretrained(tmp_path / "second")
    assert type(restored) is transformers.LlamaForCausalLM
    assert not restored.training
    assert_same_state(restored, model.state_dict())
    assert reference.relative_error(logits(restored), ByHand(model)(IDS)) < 1e-5
    with pytest.raises(ValueError, match=REFUSED):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")


@pytest.mark.parametrize("name", ["vit", "t5", "clip", "gpt2", "mixtral"])
def test_renamed_weights_and_several_chains(tmp_path, name):
    model, _ = zoo.ZOO[name].build(train=False)
    trained(model).save_pretrained(tmp_path)
    assert_same_state(attnres_fx.from_pretrained(tmp_path), model.state_dict())


def test_one_tower_of_two(tmp_path):
    model, _ = zoo.ZOO["clip"].build(train=False)
    trained(model, chains="text_model").save_pretrained(tmp_path / "both")
    assert_same_state(attnres_fx.from_pretrained(tmp_path / "both"), model.state_dict())
    with pytest.raises(ValueError, match=REFUSED):
        transformers.CLIPTextModel.from_pretrained(tmp_path / "both")


@pytest.mark.parametrize("rule", ["hc", Blend])
def test_other_rules(tmp_path, rule):
    model = trained(llama(), rule=rule)
    model.save_pretrained(tmp_path)
    restored = attnres_fx.from_pretrained(tmp_path, rule=Blend if rule is Blend else None)
    assert torch.equal(logits(restored), logits(model))


def test_the_inner_or_the_outer_model_may_be_the_one_saved(tmp_path):
    whole, part = trained(llama(), chains="model.layers"), llama()
    trained(part.model)
    for model in (whole.model, part):
        model.save_pretrained(tmp_path)
        assert_same_state(attnres_fx.from_pretrained(tmp_path), model.state_dict())
        with pytest.raises(ValueError, match=REFUSED):
            transformers.AutoModel.from_pretrained(tmp_path)


def test_a_plain_model_with_the_same_config_saves_as_before(tmp_path, saved):
    plain = transformers.LlamaForCausalLM(saved.config)
    plain.save_pretrained(tmp_path / "plain")
    assert "attnres" not in (tmp_path / "plain" / "config.json").read_text()
    assert_same_state(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), plain.state_dict()
    )
    with pytest.raises(CheckpointError, match="holds no AttnRes model"):
        attnres_fx.from_pretrained(tmp_path / "plain")


def test_another_head_dtype_or_config(tmp_path, saved):
    auto = transformers.AutoModelForSequenceClassification
    with pytest.warns(UserWarning, match=r"missing_keys.*score\.weight"):
        model = attnres_fx.from_pretrained(tmp_path, auto, num_labels=5, dtype=torch.bfloat16)
    assert model(IDS).logits.shape == (4, 5)
    assert torch.equal(attnres_fx.queries(model)[3], attnres_fx.queries(saved)[3].bfloat16())
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    base = attnres_fx.from_pretrained(tmp_path, transformers.AutoModel, config=config)
    assert_same_state(base, saved.model.state_dict())


@pytest.mark.parametrize("name", ["llama", "mixtral", "clip"])
def test_a_saved_config_builds_no_plain_model_unless_asked(tmp_path, name):
    model, _ = zoo.ZOO[name].build(train=False)
    trained(model).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        transformers.AutoModel.from_config(config, attn_implementation="eager")
    assert_same_state(attnres_fx.from_pretrained(tmp_path, config=config), model.state_dict())
    built = transformers.AutoModel.from_config(config, experts_implementation=None)
    assert len(attnres_fx.queries(attnres_fx.apply(built))) == len(attnres_fx.queries(model))


@pytest.mark.parametrize(
    "clone", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_config_saved_beside_the_weights_records_the_rewrite(tmp_path, name, clone):
    from accelerate import Accelerator

    model = clone(trained(zoo.ZOO[name].build(train=False)[0]))
    model.config.save_pretrained(tmp_path)
    Accelerator(cpu=True).save_model(model, tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_state(attnres_fx.from_pretrained(tmp_path, type(model)), model.state_dict())


def test_the_config_of_another_model_saves_as_before(tmp_path, saved):
    llama().config.save_pretrained(tmp_path)
    assert "attnres" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_folder_whose_config_was_edited_is_still_guarded(tmp_path, monkeypatch, wrapped):
    model, fusions = trained(llama(fusion_config={"patch_embeddings": False})), {"patch_embeddings": False}
    model.save_pretrained(tmp_path)
    if not wrapped:  # as in a process that has rewritten nothing
        writer = transformers.PreTrainedConfig.to_json_file.__wrapped__
        monkeypatch.setattr(transformers.PreTrainedConfig, "to_json_file", writer)
    transformers.AutoConfig.from_pretrained(tmp_path, max_position_embeddings=999).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    restored = attnres_fx.from_pretrained(tmp_path, transformers.AutoModelForCausalLM)
    assert (restored.config.max_position_embeddings, restored.config.fusion_config) == (999, fusions)
    assert_same_state(restored, model.state_dict())


@pytest.mark.parametrize("name", ["llama", "clip"])
def test_a_plain_model_built_from_a_marked_config_saves_as_a_plain_one(tmp_path, name):
    trained(zoo.ZOO[name].build(train=False)[0]).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    transformers.AutoModel.from_config(config, experts_implementation=None).save_pretrained(tmp_path)
    assert "attnres" not in (tmp_path / "config.json").read_text()


def test_a_folder_with_only_the_weights_refusal_opens(tmp_path, saved):
    """As releases up to 0.1.3 wrote it."""
    config = json.loads((tmp_path / "config.json").read_text())
    del config["fusion_config"], config["experts_implementation"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_state(attnres_fx.from_pretrained(tmp_path), saved.state_dict())


def test_a_restored_models_config_builds_plain_models(tmp_path, saved):
    plain = transformers.LlamaForCausalLM(attnres_fx.from_pretrained(tmp_path).config)
    assert plain.state_dict().keys() == {key for key in saved.state_dict() if "attnres" not in key}


def test_a_folder_that_was_loaded_through_a_quantiser(tmp_path, saved):
    from transformers.core_model_loading import WeightConverter
    from transformers.integrations.bitsandbytes import Bnb8bitDeserialize

    class Quantised(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model, info = transformers.LlamaForCausalLM.from_pretrained(*args, **kwargs)
            model._weight_conversions.append(WeightConverter(["SCB"], "weight", [Bnb8bitDeserialize(None)]))
            return model, info

    assert_same_state(attnres_fx.from_pretrained(tmp_path, Quantised), saved.state_dict())


def test_a_folder_of_parameters_alone_as_zero_3_saves_it(tmp_path):
    model = trained(llama(), mix="mean")
    model.save_pretrained(tmp_path, state_dict=dict(model.named_parameters()))
    assert_same_state(attnres_fx.from_pretrained(tmp_path), model.state_dict())


def test_a_timm_folder_loads_only_into_a_rewritten_model(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model, name = timm.create_model("test_vit"), f"local-dir:{tmp_path}"
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert timm.create_model(name, pretrained=True, num_classes=3).num_classes == 3
    save_for_hf(trained(model), tmp_path, safe_serialization=True)
    for options in ({}, {"num_classes": 0}, {"num_classes": 3}, {"features_only": True}):
        with pytest.raises(RuntimeError, match=r"Unexpected key.*attnres_0"):
            timm.create_model(name, pretrained=True, **options)
    with pytest.raises(ValueError, match=r"attnres_fx\.apply"):
        transformers.TimmWrapperModel.from_pretrained(tmp_path)
    restored = attnres_fx.apply(timm.create_model(name), block_size=2)
    restored.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_state(restored, model.state_dict())


def test_a_class_that_rewrites_itself(tmp_path, saved):
    @attnres_fx.compile(block_size=2, mix="mean")
    class Rewritten(transformers.LlamaForCausalLM):
        pass

    assert_same_state(attnres_fx.from_pretrained(tmp_path, Rewritten), saved.state_dict())


def test_a_module_with_the_hub_mixin(tmp_path):
    class Shared(zoo.ToyGPT, huggingface_hub.PyTorchModelHubMixin):
        pass

    Shared().save_pretrained(tmp_path)
    model = trained(Shared.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError):
        Shared.from_pretrained(tmp_path)
    assert_same_state(attnres_fx.load(Shared(), tmp_path), model.state_dict())


def test_a_newer_format_missing_queries_and_truncation(tmp_path, saved):
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    whole = weights.read_bytes()
    save_file(
        {key: value.clone() for key, value in load_file(weights).items() if "query" not in key}, weights
    )
    with pytest.raises(CheckpointError, match=r"lacks: model\.layers\.0\.attnres_0\.query"):
        attnres_fx.from_pretrained(tmp_path)
    weights.write_bytes(whole[:-1])
    with pytest.raises(CheckpointError, match="truncated"):
        attnres_fx.from_pretrained(tmp_path)
    weights.write_bytes(whole)
    entries = json.loads(config.read_text())
    entries["attnres"]["rewrites"][0]["options"]["block_size"] = 3
    config.write_text(json.dumps(entries))
    with pytest.raises(CheckpointError, match="block_size=2"):
        attnres_fx.from_pretrained(tmp_path)
    entries["attnres"]["version"] = 2
    config.write_text(json.dumps(entries))
    with pytest.raises(CheckpointError, match="version 2"):
        attnres_fx.from_pretrained(tmp_path)


@pytest.mark.parametrize("rule", ["attnres", Blend])
def test_the_models_own_init_leaves_the_reads_alone(rule):
    expected = {k: v for k, v in attnres_fx.apply(llama(), rule=rule).state_dict().items() if "attnres" in k}
    with torch.device("meta"):
        model = attnres_fx.apply(llama(), rule=rule)
    model.to_empty(device="cpu")
    model.init_weights()
    model.post_init()
    assert all(torch.equal(model.state_dict()[key], value) for key, value in expected.items())


ELSEWHERE = """
import sys, pytest, torch, transformers, peft
folder = sys.argv[1]
config = transformers.AutoConfig.from_pretrained(folder)
for loader in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM, transformers.LlamaModel):
    for options in ({}, {"ignore_mismatched_sizes": True}, {"config": config}):
        with pytest.raises(ValueError, match="attnres_fx.from_pretrained"):
            loader.from_pretrained(folder, **options)
with pytest.raises(ValueError, match="attnres_fx.from_pretrained"):
    transformers.AutoModelForCausalLM.from_config(config)
base = transformers.AutoModelForCausalLM.from_pretrained(folder + "/base")
with pytest.raises(RuntimeError, match="size mismatch"):
    peft.PeftModel.from_pretrained(base, folder + "/lora")
assert "attnres_fx" not in sys.modules
torch.load(folder + "/model.pickle", weights_only=False).save_pretrained(folder + "/unpickled")
"""


@pytest.mark.slow
def test_in_a_process_that_never_called_apply(tmp_path, saved):
    import peft

    torch.save(saved, tmp_path / "model.pickle")
    llama().save_pretrained(tmp_path / "base")
    config = attnres_fx.peft_config(peft.LoraConfig(target_modules=["q_proj"]))
    peft.get_peft_model(trained(llama()), config).save_pretrained(tmp_path / "lora")
    subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path], check=True, timeout=600)
    assert_same_state(attnres_fx.from_pretrained(tmp_path / "unpickled"), saved.state_dict())
