"""A rewritten model through the real backend."""

import copy

import pytest
import torch
import torch.nn.functional as F

import attnres_fx
from tests.models import Net, assert_computes_attnres, depth_of, randomise, tokens
from tests.zoo import VOCAB, ZOO

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def llama_loss_by_hand(model, ids):
    trunk = model.model
    x = trunk.embed_tokens(ids)
    depth = depth_of(model, x)
    rotation = trunk.rotary_emb(x, torch.arange(ids.shape[1], device=ids.device)[None])
    for layer in trunk.layers:
        x = depth(
            layer.self_attn(layer.input_layernorm(x), position_embeddings=rotation, attention_mask=None)[0]
        )
        x = depth(layer.mlp(layer.post_attention_layernorm(x)))
    return F.cross_entropy(model.lm_head(trunk.norm(x))[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def loss_curve(model, loss_of, batches):
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for ids in batches:
        optimizer.zero_grad()
        (loss := loss_of(ids)).backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize("device", DEVICES)
def test_a_llama_follows_the_hand_written_loss_curve(device):
    model = randomise(attnres_fx.apply(ZOO["llama"].build()[0], block_size=4)).to(device)
    twin = copy.deepcopy(model).double()
    batches = [
        (torch.randint(VOCAB, (4, 1)) + torch.arange(12)).remainder(VOCAB).to(device) for _ in range(30)
    ]
    compiled = torch.compile(
        model, backend="attnres", fullgraph=True, options={"attnres.schedule": "two_phase"}
    )
    curve = loss_curve(model, lambda ids: compiled(ids, labels=ids, use_cache=False).loss, batches)
    assert curve == pytest.approx(
        loss_curve(twin, lambda ids: llama_loss_by_hand(twin, ids), batches), rel=1e-3
    )
    assert curve[-1] < curve[0] - 0.5


def test_compile_does_both_steps_and_takes_new_lengths_without_recompiling():
    model = attnres_fx.compile(Net(depth=2), block_size=3, dynamic=True, fullgraph=True)
    assert_computes_attnres(randomise(model), tolerance=1e-3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_computes_attnres(model, ids=tokens(3, 9), tolerance=1e-3)


def test_a_chain_that_was_not_picked_just_compiles():
    model = torch.nn.ModuleDict({"first": Net(depth=1), "second": Net(depth=1)})
    model.forward = lambda ids: model["first"](ids) + model["second"](ids)
    plain, ids = attnres_fx.apply(model, tokens(), chains="first")["second"], tokens()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(plain, backend="attnres")(ids), plain(ids))
