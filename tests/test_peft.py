import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import attnres_fx
from attnres_fx.codegen.steps import fused_read
from attnres_fx.errors import CheckpointError, OptionError
from tests import reference
from tests.chains import Passes
from tests.stacks import IDS, Blend, ByHand, disturbed, llama, logits, loss_of, toy, trained
from tests.test_saving import Tiny


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], **options})


def before(base, **options):
    return peft.get_peft_model(attnres_fx.apply(base, **options), attnres_fx.peft_config(lora()))


def after(base, **options):
    return attnres_fx.apply(peft.get_peft_model(base, attnres_fx.peft_config(lora())), **options)


def after_plain_config(base, **options):
    return attnres_fx.apply(peft.get_peft_model(base, lora()), **options)


def unfrozen_by_hand(base, **options):
    model = peft.get_peft_model(attnres_fx.apply(base, **options), lora())
    for query in attnres_fx.queries(model):
        query.requires_grad_()
    return model


def train(model):
    optimizer = torch.optim.Adam(attnres_fx.param_groups(model, 0.03))
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return model


@pytest.fixture
def base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


@pytest.mark.parametrize("build", [before, after, after_plain_config, unfrozen_by_hand])
def test_trained_queries_travel_with_the_adapter(tmp_path, base, build):
    model = train(build(base(), block_size=2))
    assert [bool(query.any()) for query in attnres_fx.queries(model)] == [True] * 6
    expected = logits(model)
    model.save_pretrained(tmp_path / "lora")

    restored = peft.PeftModel.from_pretrained(attnres_fx.apply(base(), block_size=2), tmp_path / "lora")
    assert torch.equal(logits(restored), expected)
    assert torch.equal(logits(attnres_fx.from_pretrained(tmp_path / "lora")), expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(base(), tmp_path / "lora")
    with pytest.raises(CheckpointError, match="block_size=2"):
        peft.PeftModel.from_pretrained(attnres_fx.apply(base(), block_size=3), tmp_path / "lora")

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = attnres_fx.from_pretrained(tmp_path / "merged")
    assert reference.relative_error(expected, ByHand(merged)(IDS)) < 1e-5


@pytest.mark.slow
def test_a_state_dict_function_imported_before_apply_saves_the_reads():
    script = """
from peft.utils import get_peft_model_state_dict
from tests.test_peft import llama, unfrozen_by_hand
model = unfrozen_by_hand(llama())
print(sum(key.endswith(".query") for key in get_peft_model_state_dict(model)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "6"


@pytest.mark.parametrize("build", [before, after_plain_config])
def test_the_reads_switch_with_their_adapter(build):
    model = train(build(llama(), block_size=2))
    expected = logits(model)
    with model.disable_adapter():
        assert reference.relative_error(logits(model), logits(llama())) < 1e-5
    model.add_adapter("other", attnres_fx.peft_config(lora()))
    model.set_adapter("other")
    assert reference.relative_error(logits(model), logits(llama())) < 1e-5
    assert [bool(query.any()) for query in attnres_fx.queries(model)] == [False] * 6
    model.set_adapter("default")
    assert torch.equal(logits(model), expected)


def test_queries_trained_before_a_plain_adapter_are_kept(tmp_path):
    model = peft.get_peft_model(trained(llama()), lora())
    assert not any(query.requires_grad for query in attnres_fx.queries(model))
    model.save_pretrained(tmp_path)
    restored = peft.PeftModel.from_pretrained(attnres_fx.apply(llama(), block_size=2), tmp_path)
    assert torch.equal(logits(restored), logits(model))


def test_an_adapter_on_a_saved_attnres_base(tmp_path):
    trained(llama()).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(attnres_fx.from_pretrained(tmp_path / "base"), attnres_fx.peft_config(lora()))
    train(model).save_pretrained(tmp_path / "lora")
    assert torch.equal(logits(attnres_fx.from_pretrained(tmp_path / "lora")), logits(model))


def test_adapters_added_through_transformers(tmp_path, base):
    model = attnres_fx.apply(base(), block_size=2)
    model.add_adapter(attnres_fx.peft_config(lora()))
    train(model).save_pretrained(tmp_path / "lora")
    assert torch.equal(logits(attnres_fx.from_pretrained(tmp_path / "lora")), logits(model))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lora")


@pytest.mark.parametrize("rule", ["mhc", Blend])
def test_other_rules_on_a_plain_module(tmp_path, rule):
    config = attnres_fx.peft_config(lora(target_modules=["qkv"]))
    model = disturbed(peft.get_peft_model(attnres_fx.apply(toy(), rule=rule), config))
    model.save_pretrained(tmp_path)
    restored = peft.PeftModel.from_pretrained(attnres_fx.apply(toy(), rule=rule), tmp_path)
    assert torch.equal(logits(restored), logits(model))


def test_every_read_of_a_long_loop_trains():
    model = Tiny()
    model.maps.extend(torch.nn.Linear(4, 4) for _ in range(6))
    model = peft.get_peft_model(attnres_fx.apply(model), attnres_fx.peft_config(lora(target_modules=["0"])))
    assert [query.requires_grad for query in attnres_fx.queries(model)] == [True] * 9


def test_an_adapter_trains_through_the_backend():
    model, backend = disturbed(before(llama(layers=1), block_size=1)), Passes()
    by_hand = ByHand(copy.deepcopy(model).merge_and_unload()).requires_grad_()
    loss_of(by_hand(IDS), IDS).backward()
    loss_of(torch.compile(model, backend=backend, fullgraph=True)(IDS), IDS).backward()
    assert len(backend.calls(fused_read)) == 2
    for query, expected in zip(attnres_fx.queries(model), attnres_fx.queries(by_hand), strict=True):
        assert reference.relative_error(query.grad, expected.grad) < 1e-4


def test_peft_config_copies():
    config = lora(modules_to_save=["lm_head"])
    assert attnres_fx.peft_config(config).modules_to_save[:2] == ["lm_head", "attnres_0"]
    assert config.modules_to_save == ["lm_head"]
    with pytest.raises(OptionError, match="LoraConfig"):
        attnres_fx.peft_config({"r": 2})
