"""A plain pre-norm decoder over bytes, and the designs that `apply` turns it into."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnres_fx
from attnres_fx.rules import RULES

VOCABULARY = 256
HEAD_WIDTH = 16

# The options for `apply`.
DESIGNS: dict[str, dict[str, Any] | None] = {
    "plain": None,
    "block": {"blocks": 8},
    "full": {"block_size": 1},
    **{rule: {"rule": rule} for rule in RULES if rule != "attnres"},
}


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        qk, v = qkv[:2], qkv[2]
        q, k = (qk * turns[0] + qk.roll(HEAD_WIDTH // 2, -1) * turns[1]).to(v.dtype)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.up, self.out = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.gelu(self.up(self.norm(x))))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width), Mlp(width)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(x, turns)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, VOCABULARY, bias=False)
        # Rotary positions: the cosines, and the sines with the sign that each half of a head takes.
        angles = torch.arange(context)[:, None] * 10_000 ** -torch.arange(0, 1, 2 / HEAD_WIDTH)
        turns = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)])
        self.register_buffer("turns", turns, persistent=False)
        # Scaled by fan-in, so that it suits any width. All writes together start as large as the embedding.
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                writes = 2 * layers if name.endswith(".out") else 1
                nn.init.normal_(module.weight, std=1 / math.sqrt(module.in_features * writes))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats a byte, of predicting each byte of `windows` from those before it."""
        windows = windows.long()
        x = self.embedding(windows[:, :-1])
        for layer in self.layers:
            x = layer(x, self.turns)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), windows[:, 1:].flatten())


def build(design: str, layers: int, width: int, context: int, seed: int) -> Decoder:
    """For one seed, the weights that the designs have in common start equal."""
    torch.manual_seed(seed)
    model = Decoder(layers, width, context)
    if (options := DESIGNS[design]) is not None:
        attnres_fx.apply(model, torch.zeros(2, context + 1, dtype=torch.uint8), **options)
    return model
