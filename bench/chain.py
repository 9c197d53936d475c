"""The chain alone: its adds, reads and norms. Each sublayer is a shifted copy, opaque to compilers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from bench import arms, reads
from bench.cases import Case


@torch.library.custom_op("attnres_bench::sublayer", mutates_args=())
def sublayer(x: Tensor, shift: int) -> Tensor:
    """The shift makes the sources differ, so that a wrong mix of them shows."""
    return x.roll(shift, -1).contiguous()


def _keep_shift(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.shift = inputs[1]


sublayer.register_fake(lambda x, shift: x.new_empty(x.shape))
sublayer.register_autograd(lambda ctx, d_x: (sublayer(d_x, -ctx.shift), None), setup_context=_keep_shift)


class Plain(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.write_dtype = torch.bfloat16 if case.dtype == "autocast" else None
        norm = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}[case.norm]
        self.norms = nn.ModuleList(norm(case.width, reads.EPS) for _ in range(case.writes + 1))
        generator = torch.Generator().manual_seed(2)
        for each in self.norms:
            each.weight = nn.Parameter(1 + 0.3 * torch.randn(case.width, generator=generator))
        self.to(case.device, arms.dtype_of(case))

    def update(self, normed: Tensor) -> Tensor:
        return sublayer(normed.to(self.write_dtype) if self.write_dtype else normed, 1)

    def forward(self, x: Tensor) -> Tensor:
        for index in range(len(self.norms) - 1):
            x = x + self.update(self.norms[index](x))
        return self.norms[-1](x)


class Copies(Plain):
    """The sublayers with no chain. Their time is taken off the other arms'."""

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(len(self.norms) - 1):
            x = sublayer(x, 1)
        return x


class HandWritten(Plain):
    def __init__(self, case: Case, depth: reads.Depth) -> None:
        super().__init__(case)
        self.depth = depth

    def forward(self, x: Tensor) -> Tensor:
        sources, normed = [x], self.norms[0](x)
        for index in range(len(self.norms) - 1):
            sources = self.depth.written(sources, index, self.update(normed))
            normed = self.depth(sources, index, self.norms[index + 1])
        return normed


_READS = {
    "textbook": lambda: reads.textbook,
    "textbook-eager": lambda: reads.textbook,
    "definition": lambda: reads.definition,
    "fla": functools.partial(reads.fla, gluon=False),
    "fla-gluon": functools.partial(reads.fla, gluon=True),
    "liger": reads.liger,
    "fast-attnres": reads.fast_attnres,
}


def _model(case: Case, arm: str) -> Plain:
    """Ours starts as the plain model."""
    if arm == "flash-attn-res":
        return HandWritten(case, reads.TwoPhaseDepth(*arms.read_parameters(case), case.block_size))
    if arm in _READS:
        return HandWritten(case, reads.Depth(*arms.read_parameters(case), case.block_size, _READS[arm]()))
    return Copies(case) if arm == "copies" else Plain(case)


def _step(run: Any, case: Case, x: Tensor, d_output: Tensor) -> dict[str, Tensor]:
    training = case.mode == "train"
    x = x.detach().requires_grad_(training)
    with torch.set_grad_enabled(training), arms.precision(case):
        output = run(x)
    if not training:
        return {"output": output}
    output.backward(d_output.to(output.dtype))
    return {"output": output.detach(), "input": x.grad}


def _results(run: Any, case: Case, x: Tensor, d_output: Tensor, tokens: Any) -> dict[str, Tensor]:
    found = {name: value[:, tokens] for name, value in _step(run, case, x, d_output).items()}
    if case.mode == "train":
        found |= arms.read_gradients(run)
        if run.norms[0].weight.grad is not None:
            found["norms"] = torch.stack([norm.weight.grad for norm in run.norms])
    return found


def build(case: Case, arm: str) -> arms.Arm:
    model = _model(case, arm)
    dtype = torch.bfloat16 if (arm, case.dtype) == ("copies", "autocast") else arms.dtype_of(case)
    x, d_output = (torch.randn(1, case.tokens, case.width, device=case.device, dtype=dtype) for _ in range(2))
    facts = arms.rewrite(model, x[:, :8], case, mix="mean") if arm.startswith("ours") else {}
    run = arms.compiled(model, arm)
    # With a gradient on a few tokens only, the reference needs only those, even for the parameters.
    tokens = torch.linspace(0, case.tokens - 1, min(arms.CHECKED_TOKENS, case.tokens)).round().long()

    def results() -> dict[str, Tensor]:
        sparse = torch.zeros_like(d_output)
        sparse[:, tokens] = d_output[:, tokens]
        return _results(run, case, x, sparse, tokens)

    def expected() -> dict[str, Tensor]:
        reference = _model(case, arm if arm in ("copies", "plain", "plain-eager") else "definition").double()
        reference.write_dtype = None
        return _results(reference, case, x[:, tokens].double(), d_output[:, tokens], slice(None))

    step = functools.partial(_step, run, case, x, d_output)
    return arms.Arm(model, step, results, expected, not arm.endswith("-eager"), facts)
