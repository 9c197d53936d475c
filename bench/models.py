"""Whole Hugging Face models, built from a config with random weights."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.profiling.workloads import step_for
from attnres_fx.trace.inputs import Inputs
from bench import arms, reads
from bench.cases import Case

PROMPT_TOKENS = 256  # before the decoded token
MOST_DECODE_STEPS = 256

# The list of layers, then each layer's first norm, attention, second norm and MLP.
_PARTS = {
    "llama": ("model.layers", "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"),
    "gpt2": ("transformer.h", "ln_1", "attn", "ln_2", "mlp"),
}


def _config(case: Case) -> Any:
    from transformers import GPT2Config, LlamaConfig

    layers, heads = case.writes // 2, max(1, case.width // (128 if case.model == "llama" else 64))
    # The real vocabulary from width 4096. Below it the head would outweigh the layers and hide the chain.
    common = dict(vocab_size=min(32_000, 8 * case.width), bos_token_id=1, eos_token_id=2)
    # At the stock 0.02 a wide model amplifies bf16's rounding past the check's tolerance, however it is run.
    common["initializer_range"] = 0.5 * case.width**-0.5
    if case.model == "gpt2":
        no_dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        return GPT2Config(n_embd=case.width, n_layer=layers, n_head=heads, **no_dropout, **common)
    return LlamaConfig(
        hidden_size=case.width,
        intermediate_size=case.width * 43 // 16,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=4096,
        **common,
    )


class _HandLayer(nn.Module):
    """A layer as one edits it to get AttnRes. The layers share the list of `sources`."""

    def __init__(
        self, layer: nn.Module, names: list[str], first: int, depth: reads.Depth, sources: list[Tensor]
    ) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = (getattr(layer, name) for name in names)
        self.arguments = list(inspect.signature(layer.forward).parameters)[1:]
        self.first, self.depth, self.sources = first, depth, sources

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        sources = self.sources if self.first else [hidden]
        update, _ = self.attention(
            self.norm1(hidden), **dict(zip(self.arguments, args, strict=False)), **kwargs
        )
        sources = self.depth.written(sources, self.first, update)
        update = self.mlp(self.depth(sources, self.first, self.norm2))
        sources = self.depth.written(sources, self.first + 1, update)
        self.sources[:] = sources if self.first + 2 < len(self.depth.queries) else []
        return self.depth(sources, self.first + 1, lambda read: read)


def _model(case: Case, hand_written: bool) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(_config(case), dtype=arms.dtype_of(case))
    model.loss_type = "ForCausalLM"  # GPT-2 leaves it unset, and the warning for that breaks the graph
    if hand_written:
        path, *names = _PARTS[case.model]
        layers, sources = model.get_submodule(path), list[Tensor]()
        depth = reads.Depth(*arms.read_parameters(case), case.block_size, reads.textbook)
        for index, layer in enumerate(layers):
            layers[index] = _HandLayer(layer, names, 2 * index, depth, sources)
    return model.train(case.mode == "train")


def _step(case: Case, ids: Tensor, labels: Tensor) -> Any:
    training = case.mode == "train"
    kwargs = dict(input_ids=ids, use_cache=not training) | ({"labels": labels} if training else {})
    return step_for(case.mode, Inputs(kwargs=kwargs), MOST_DECODE_STEPS)


def build(case: Case, arm: str) -> arms.Arm:
    model = _model(case, hand_written=arm.startswith("textbook"))
    length = min(case.tokens, model.config.max_position_embeddings)
    shape = (case.tokens, PROMPT_TOKENS) if case.mode == "decode" else (case.tokens // length, length)
    ids = torch.randint(model.config.vocab_size, shape, device=case.device)
    # The hand-written read is the paper's, the mean.
    facts = arms.rewrite(model, None, case, mix="mean") if arm.startswith("ours") else {}
    run = _Autocast(arms.compiled(model, arm), case)
    timed = _step(case, ids, ids.clone())
    # The model is causal, so with a loss on the first tokens the reference needs only those.
    checked = ids.shape[1] if case.mode == "decode" else arms.CHECKED_TOKENS
    labels = ids.clone()
    labels[:, checked:] = -100

    def summary(model: Any, output: Any) -> dict[str, Tensor]:
        found = {"output": output.logits[:, :checked].detach().clone()}
        if case.mode == "train":
            found |= arms.read_gradients(model) | {"input": model.get_input_embeddings().weight.grad}
        return found

    def expected() -> dict[str, Tensor]:
        reference = _model(case, hand_written=not arm.startswith("plain")).float()
        for name, weight in reference.named_parameters():
            weight.requires_grad_("depth" in name or weight is reference.get_input_embeddings().weight)
        return summary(reference, _step(case, ids[:, :checked], labels[:, :checked].contiguous())(reference))

    def results() -> dict[str, Tensor]:
        return summary(model, _step(case, ids, labels)(run))

    replay = case.mode == "decode" and not arm.endswith("-eager")
    return arms.Arm(model, lambda: timed(run), results, expected, replay, facts)


class _Autocast:
    """The model, with autocast around its forward pass only."""

    def __init__(self, model: Any, case: Case) -> None:
        self.model, self.case = model, case

    def __call__(self, **kwargs: Any) -> Any:
        with arms.precision(self.case):
            return self.model(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)
