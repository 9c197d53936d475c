"""The baseline rules, and the manual's own rule, on a model."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import attnres_fx
from attnres_fx.rules import Rule
from tests.test_rules import BASELINES
from tests.zoo import ZOO


def rules_of(model):
    return [module for module in model.modules() if isinstance(module, Rule)]


def perturb(model):
    with torch.no_grad():
        for parameter in nn.ModuleList(rules_of(model)).parameters():
            parameter += 0.1 * torch.randn_like(parameter)


def by_hand(plain, rules, ids):
    """The logits of a Llama whose adds are `rules`, from its unchanged sublayers."""
    rules, body = iter(rules), plain.model
    read, state = body.embed_tokens(ids), ()
    positions = body.rotary_emb(read, torch.arange(ids.shape[1])[None])
    for layer in body.layers:
        update, _ = layer.self_attn(layer.input_layernorm(read), positions, attention_mask=None)
        read, state = next(rules)(update, read, state)
        read, state = next(rules)(layer.mlp(layer.post_attention_layernorm(read)), read, state)
    return plain.lm_head(body.norm(read))


def gradients(model, run, **kwargs):
    return torch.autograd.grad(run(**kwargs).loss, list(model.parameters()))


@pytest.mark.parametrize("rule", BASELINES)
def test_a_llama_runs_the_rule_and_checkpoints_and_reloads(rule):
    plain, kwargs = ZOO["llama"].build()
    model, ids = attnres_fx.apply(copy.deepcopy(plain), rule=rule), kwargs["input_ids"]
    perturb(model)
    logits = model(ids).logits
    torch.testing.assert_close(logits, by_hand(plain, rules_of(model), ids))

    reloaded = attnres_fx.apply(plain, rule=rule)
    reloaded.load_state_dict(model.state_dict())
    reloaded.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(reloaded, reloaded, **kwargs), gradients(model, model, **kwargs))


@pytest.mark.parametrize("rule", BASELINES)
def test_rules_compile_whole(rule):
    model, kwargs = ZOO["toy_gpt"].build()
    del model.blocks[1:]
    perturb(attnres_fx.apply(model, kwargs, rule=rule))
    torch.testing.assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(**kwargs), model(**kwargs)
    )


def manual_example(word):
    manual = (Path(__file__).parents[1] / "docs" / "rules.md").read_text(encoding="utf-8")
    return next(code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if word in code)


def test_the_manuals_own_rule():
    model, kwargs = ZOO["toy_gpt"].build()
    before = model(**kwargs)
    exec(manual_example("class Momentum"), {"model": model, "example_inputs": kwargs})
    torch.testing.assert_close(model(**kwargs), before)
    perturb(model)
    assert len(rules_of(model)) == 6
    assert not torch.allclose(model(**kwargs), before, atol=1e-3)


def test_the_manuals_subclass():
    names = {}
    exec(manual_example("class TwoStreams"), names)
    model, kwargs = ZOO["toy_gpt"].build()
    attnres_fx.apply(model, kwargs, rule=names["TwoStreams"])
    assert rules_of(model)[0].start(torch.ones(5, 3))[0].shape == (5, 2, 3)
    assert model(**kwargs).isfinite().all()


@pytest.mark.parametrize("rule", BASELINES)
def test_save_and_load_keep_the_rule(rule, tmp_path):
    model, kwargs = ZOO["toy_gpt"].build()
    fresh = copy.deepcopy(model)
    perturb(attnres_fx.apply(model, kwargs, rule=rule))
    attnres_fx.save(model, tmp_path / "saved")
    attnres_fx.load(fresh, tmp_path / "saved", kwargs)
    torch.testing.assert_close(fresh(**kwargs), model(**kwargs))
