"""Small rewritten models for the tests of saving and training, and a Llama computed by hand."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnres_fx
from attnres_fx.applied import named_rules
from attnres_fx.saving.record import without_wrappers
from tests import reference
from tests.zoo import VOCAB, ToyGPT

IDS = torch.randint(3, VOCAB, (4, 8), generator=torch.Generator().manual_seed(1))


def llama(layers=3, **overrides):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=64,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
        **overrides,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def toy():
    torch.manual_seed(0)
    return ToyGPT()


def trained(model, *args, **options):
    """Rewrites the model, and moves its reads away from where they start."""
    return disturbed(attnres_fx.apply(model, *args, **{"block_size": 2, **options}))


@torch.no_grad()
def disturbed(model):
    for _, rule in named_rules(model):
        for weight in rule.parameters():
            weight.add_(0.3 * torch.randn(weight.shape))
    return model


@torch.no_grad()
def logits(model):
    output = model(IDS)
    return getattr(output, "logits", output)


class ByHand(nn.Module):
    """A float64 copy of a rewritten Llama, with the same parameter names. It calls only the sublayers."""

    def __init__(self, model):
        super().__init__()
        copied = copy.deepcopy(model).double()
        self.model, self.lm_head = copied.model, copied.lm_head

    def forward(self, ids):
        rules = [rule for layer in self.model.layers for rule in (layer.attnres_0, layer.attnres_1)]
        x, site = self.model.embed_tokens(ids), rules[0].site
        queries, gains = [rule.query for rule in rules], [rule.gain for rule in rules]
        depth = reference.Depth(x, queries, gains, site.block_size, site.mix)
        angles = self.model.rotary_emb(x, torch.arange(ids.shape[1])[None])
        for layer in self.model.layers:
            x = depth(layer.self_attn(layer.input_layernorm(x), angles, None)[0])
            x = depth(layer.mlp(layer.post_attention_layernorm(x)))
        return self.lm_head(self.model.norm(x))


def assert_same_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


class Blend(attnres_fx.Rule):
    """A user's own rule, with a submodule that a model's init would recognise."""

    def __init__(self, site):
        super().__init__(site)
        self.map = nn.Linear(site.width, site.width)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.map.weight)
        nn.init.zeros_(self.map.bias)

    def write(self, state, update):
        return (state[0] + update + self.map(update),)

    def read(self, state):
        return state[0]


class Block(nn.Module):
    """The first sublayer mixes tokens, as attention does."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(16, 1e-6), nn.RMSNorm(16, 1e-6)
        self.up1, self.up2 = nn.Linear(16, 32), nn.Linear(16, 32)
        self.down1, self.down2 = nn.Linear(32, 16), nn.Linear(32, 16)

    def first(self, x):
        return self.down1(self.up1(self.norm1(x)).cumsum(1).tanh())

    def second(self, x):
        return self.down2(self.up2(self.norm2(x)).tanh())

    def forward(self, x):
        x = x + self.first(x)
        return x + self.second(x)


class Net(nn.Module):
    def __init__(self, layers=2, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.checkpointed = nn.Embedding(VOCAB, 16), checkpointed
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(16, 1e-6), nn.Linear(16, VOCAB)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return self.head(self.norm(x))

    def by_hand(self, ids):
        rules = [rule for _, rule in named_rules(self)]
        x = self.embed(ids)
        depth = reference.Depth(
            x, [rule.query for rule in rules], [rule.gain for rule in rules], rules[0].site.block_size
        )
        for layer in self.layers:
            x = depth(layer.second(depth(layer.first(x))))
        return self.head(self.norm(x))


def loss_of(output, ids):
    logits = getattr(output, "logits", output).float()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def gradients(model):
    grads = {without_wrappers(name): weight.grad for name, weight in model.named_parameters()}
    return {
        name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in grads.items()
    }


def expected_gradients(model, ids=IDS):
    twin = copy.deepcopy(model).double() if isinstance(model, Net) else ByHand(model)
    loss_of(getattr(twin, "by_hand", twin)(ids), ids).backward()
    return gradients(twin)


def assert_gradients(run, model, expected, ids, tolerance=1e-4):
    """Twice, since DDP and FSDP2 change course after their first step."""
    for _ in range(2):
        model.zero_grad()
        loss_of(run(ids), ids).backward()
        found = gradients(model)
        errors = {name: reference.relative_error(found[name], expected[name]) for name in expected}
        assert max(errors.values()) < tolerance, errors
