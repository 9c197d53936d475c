"""What is measured: cases, and the suites that group them."""

from dataclasses import dataclass, replace

PUBLISHED = ("fla", "fla-gluon", "flash-attn-res", "liger", "fast-attnres")
PEERS = ("definition", "textbook", *PUBLISHED)
# Ours and its baselines go first, so that a run that is cut short still has them.
CHAIN_ARMS = ("copies", "plain", "ours", *PEERS)
EAGER_ARMS = ("plain-eager", "textbook-eager", "ours-eager")


@dataclass(frozen=True)
class Case:
    model: str  # "chain" alone, a whole "llama" or "gpt2", or "passes" for the compiler's own time
    mode: str  # train, prefill or decode
    writes: int
    block_size: int
    width: int
    tokens: int  # in a step
    arms: tuple[str, ...] = CHAIN_ARMS
    dtype: str = "bfloat16"  # or float32, or autocast: fp32 weights and embedding with bf16 writes
    norm: str = "rms"
    device: str = "cuda"
    cold: bool = False  # compile with empty caches

    @property
    def name(self) -> str:
        blocks = "Full" if self.block_size == 1 else f"in blocks of {self.block_size}"
        norm = ", LayerNorm" if self.norm == "layer" else ""
        shape = f"{self.writes} writes {blocks}, d={self.width}, {self.tokens} tokens"
        return f"{self.model} {self.mode}: {shape}, {self.dtype}{norm}{', cold' if self.cold else ''}"


_BLOCK = Case("chain", "train", 48, 6, 2048, 16_384)
_FULL = replace(_BLOCK, writes=24, block_size=1)
_K3 = Case("chain", "train", 186, 24, 7168, 2048)
_DECODE = Case("chain", "decode", 48, 6, 4096, 16)
_LLAMA = Case("llama", "train", 48, 6, 4096, 4096, ("plain", "ours"))
_SMALL_LLAMA = replace(_LLAMA, writes=24, block_size=3, width=2048)
_GPT2 = Case("gpt2", "train", 24, 3, 768, 16_384, ("plain", "ours", "textbook"), "autocast", "layer")

_CPU_CHAIN = Case("chain", "train", 16, 4, 768, 4096, dtype="float32", device="cpu")
_CPU_LLAMA = Case("llama", "train", 16, 4, 256, 512, EAGER_ARMS, "float32", device="cpu")


def _train_and_prefill(case: Case) -> list[Case]:
    return [case, replace(case, mode="prefill")]


def _every_mode(case: Case, decode_tokens: int) -> list[Case]:
    return [*_train_and_prefill(case), replace(case, mode="decode", tokens=decode_tokens)]


def _passes(*sizes: int) -> list[Case]:
    return [
        Case("passes", "train", size, -(-size // 8), 2048, 16_384, ("ours",), device="cpu") for size in sizes
    ]


SUITES: dict[str, list[Case]] = {
    "cpu": [
        replace(_CPU_CHAIN, arms=("copies", "plain", "ours", "textbook", "textbook-eager", "ours-eager")),
        *_every_mode(_CPU_LLAMA, 1),
        replace(_CPU_LLAMA, mode="decode", width=1024, tokens=1),
    ],
    "cpu-full": [replace(_CPU_CHAIN, block_size=1, arms=("copies", "plain", "ours", "textbook"))],
    "cpu-llama": _every_mode(replace(_CPU_LLAMA, arms=("plain", "ours", "textbook"), cold=True), 1),
    "smoke": [replace(_CPU_CHAIN, writes=3, block_size=2, width=32, tokens=96, arms=("copies", *EAGER_ARMS))],
    "passes": _passes(50, 100, 200, 400),
    "block": [replace(_BLOCK, arms=(*CHAIN_ARMS[:3], "ours-lean", *PEERS))],
    "full": [_FULL],
    "prefill": [replace(_BLOCK, mode="prefill")],
    "prefill-short": [replace(_BLOCK, mode="prefill", tokens=512)],
    "d768": [replace(_BLOCK, width=768, tokens=32_768)],
    "d4096": [replace(_BLOCK, width=4096, tokens=8192)],
    "d7168": [replace(_BLOCK, width=7168, tokens=4096)],
    "layernorm": [replace(_BLOCK, norm="layer")],
    "autocast": [replace(_BLOCK, dtype="autocast")],
    "k3": [_K3],
    "k3-decode": [replace(_K3, mode="decode", tokens=16)],
    **{f"decode{tokens}": [replace(_DECODE, tokens=tokens)] for tokens in (1, 16, 64)},
    **{f"llama-{case.mode}": [case] for case in _every_mode(_LLAMA, 8)},
    "gpt2": [_GPT2],
    "eager": _every_mode(replace(_SMALL_LLAMA, arms=EAGER_ARMS), 8),
    "compile": [replace(_SMALL_LLAMA, cold=True)],
}
