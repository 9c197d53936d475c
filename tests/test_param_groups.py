import pytest
import torch

import attnres_fx
from attnres_fx.errors import NotAppliedError, OptionError
from attnres_fx.rules import RULES
from tests.stacks import Blend, llama, toy, trained


def names_in(group, model):
    return [name for name, weight in model.named_parameters() if any(weight is p for p in group["params"])]


@pytest.mark.parametrize("rule", [*RULES, Blend])
def test_each_parameter_is_in_one_group(rule):
    model = attnres_fx.apply(llama(), rule=rule)
    model.model.norm.requires_grad_(False)
    groups = attnres_fx.param_groups(model, 1e-3, weight_decay=0.1, read_lr=1e-2)
    hidden, other, reads = (names_in(group, model) for group in groups)
    assert [(g["lr"], g["weight_decay"], g["use_muon"]) for g in groups] == [
        (1e-3, 0.1, True),
        (1e-3, 0.1, False),
        (1e-2, 0, False),
    ]
    assert sorted(hidden + other + reads) == sorted(n for n, p in model.named_parameters() if p.requires_grad)
    assert reads == [name for name, _ in model.named_parameters() if "attnres" in name]
    assert hidden == [name for name, _ in model.named_parameters() if "_proj" in name]


def test_reads_neither_decay_nor_reach_muon():
    model = trained(toy())
    groups = attnres_fx.param_groups(model)
    optimizers = (
        torch.optim.Muon([group for group in groups if group["use_muon"]], lr=0.1),
        torch.optim.AdamW([group for group in groups if not group["use_muon"]], lr=0.1),
    )
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for optimizer in optimizers:
        optimizer.step()
    assert all(
        torch.equal(weight, before[name]) == ("attnres" in name) for name, weight in model.named_parameters()
    )


def test_refusals():
    with pytest.raises(NotAppliedError):
        attnres_fx.param_groups(toy())
    with pytest.raises(OptionError, match="read_lr"):
        attnres_fx.param_groups(trained(toy()), read_lr=-1.0)
