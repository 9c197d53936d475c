"""The read: one op that is right in eager and stays one node in Dynamo and export graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen.precision import cast, direction_of, wide_dtype, without_autocast
from attnres_fx.codegen.uncompiled import has_kernel, kernel_read
from attnres_fx.errors import LimitError, OptionError
from attnres_fx.internals.autograd import is_transformed, needs_plain_backward
from attnres_fx.internals.eager import never_compile_alone

MAX_WIDTH = 32_768
MAX_SOURCES = 512
LEAST_UNSTACKED = 1 << 16  # elements in a source

_LIBRARY = torch.library.Library("attnres", "FRAGMENT")
_LIBRARY.define("read(Tensor[] sources, Tensor query, Tensor? gain, float eps, float scale) -> Tensor")


def _batches(sources: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The sources as [tokens, sources in a batch, d]. One stack takes the fewest ops, but is a copy."""
    size, width = sources[0].numel(), sources[0].shape[-1]
    if (
        isinstance(size, int)
        and size >= LEAST_UNSTACKED
        and _is_eager_cpu(sources[0])
        and not is_transformed()
    ):
        return [cast(source, dtype).reshape(-1, 1, width) for source in sources]
    return [cast(torch.stack(list(sources), -2), dtype).reshape(-1, len(sources), width)]


def _is_eager_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _joined(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, -1)


def _factors(columns: Tensor, batches: list[Tensor]) -> Sequence[Tensor]:
    """[tokens, sources], as a factor for each batch."""
    return columns.unsqueeze(-1).chunk(len(batches), 1)


def _weigh(batches: list[Tensor], direction: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax over the sources, with the scores and the rstd behind it."""
    length = _joined([torch.linalg.vector_norm(values, dim=-1) for values in batches])
    rstd = torch.addcmul(torch.full_like(length, eps), length, length, value=1 / direction.shape[0]).rsqrt()
    scores = _joined([values @ direction for values in batches]) * rstd
    return scores.softmax(-1), scores, rstd


def depth_weights(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """The softmax over sources, shaped [..., len(sources)], in at least fp32."""
    with without_autocast(query):
        wide = wide_dtype(sources)
        weights = _weigh(_batches(sources, wide), direction_of(query, gain, wide), eps)[0]
    return weights.view(*sources[0].shape[:-1], len(sources))


def _weighted_sum(shares: Tensor, batches: list[Tensor]) -> Tensor:
    """[tokens, 1, d]"""
    if len(batches) == 1:
        if _is_eager_cpu(shares):  # a GPU's matmul might round to TF32
            return torch.bmm(shares.unsqueeze(1), batches[0])
        return (shares.unsqueeze(-1) * batches[0]).sum(1, keepdim=True)
    factors = _factors(shares, batches)
    total = factors[0] * batches[0]
    for factor, values in zip(factors[1:], batches[1:], strict=True):
        total.addcmul_(factor, values)
    return total


def _mix(sources: Sequence[Tensor], direction: Tensor, eps: float, scale: float) -> tuple[Tensor, ...]:
    """The read, [tokens, 1, d], then what `_weigh` gives."""
    batches = _batches(sources, direction.dtype)
    weighing = _weigh(batches, direction, eps)
    return _weighted_sum(weighing[0] if scale == 1 else weighing[0] * scale, batches), *weighing


class _LeanRead(torch.autograd.Function):
    """Saves the sources themselves for the backward pass, and neither their stack nor an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, eps: float, scale: float, direction: Tensor, *sources: Tensor) -> Tensor:
        mixed, *weighing = _mix(sources, direction, eps, scale)
        ctx.save_for_backward(*weighing, direction, *sources)
        ctx.eps, ctx.scale = eps, scale
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        weights, scores, rstd, direction, *sources = ctx.saved_tensors
        with without_autocast(direction):
            batches, shape = _batches(sources, direction.dtype), sources[0].shape
            if torch.is_grad_enabled():  # a second derivative must see through them
                weights, scores, rstd = _weigh(batches, direction, ctx.eps)
            shares = weights if ctx.scale == 1 else weights * ctx.scale
            pulls = shares * _joined([(values * d_mixed).sum(-1) for values in batches])
            d_dots = torch.addcmul(pulls, weights, pulls.sum(-1, keepdim=True), value=-1) * rstd
            factors = (_factors(columns, batches) for columns in (shares, d_dots, d_dots * scores * rstd))
            d_sources, d_directions = [], []
            for values, share, d_dot, shrink in zip(batches, *factors, strict=True):
                d_values = (share * d_mixed).addcmul_(d_dot, direction)
                d_values.addcmul_(shrink, values, value=-1 / shape[-1])
                d_sources += [d_value.view(shape) for d_value in d_values.unbind(1)]
                d_directions.append(values.flatten(0, 1).T @ d_dot.reshape(-1))
        return None, None, sum(d_directions[1:], d_directions[0]), *d_sources


def _definition(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    dtype = wide_dtype(sources, sources[0].dtype)
    with without_autocast(query):
        direction = direction_of(query, gain, torch.promote_types(dtype, torch.float32))
        if needs_plain_backward([direction, *sources]):
            mixed = _LeanRead.apply(eps, scale, direction, *sources)
        else:
            mixed = _mix(sources, direction, eps, scale)[0]
    return cast(mixed.view(sources[0].shape), dtype)


def _read(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float) -> Tensor:
    if has_kernel(sources, query, gain):
        return kernel_read(_definition, sources, query, gain, eps, scale)
    return _definition(sources, query, gain, eps, scale)


never_compile_alone(_read)
_LIBRARY.impl("read", _read, "CompositeImplicitAutograd")
_LIBRARY.impl("read", _definition, "FuncTorchBatchedDecomposition")
READ = torch.ops.attnres.read.default


def check_limits(width: int, sources: int) -> None:
    if width > MAX_WIDTH:
        raise LimitError(f"The stream is {width} wide and the limit is {MAX_WIDTH}. Use a narrower model.")
    if sources > MAX_SOURCES:
        raise LimitError(f"A read has {sources} sources and the limit is {MAX_SOURCES}. Use larger blocks.")


def scaled_read(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    """`scale` times the read. Rewritten models call this."""
    return READ(list(sources), query, gain, eps, scale)


def read(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None = None, *, eps: float = 1e-6
) -> Tensor:
    """Mix `sources`, each [..., d], by a softmax of `query` against their RMS-normalised values."""
    sources = list(sources)
    if not sources:
        raise OptionError("read got no sources. Pass at least the embedding.")
    shape = sources[0].shape
    if any(source.shape != shape or not source.is_floating_point() for source in sources) or not shape:
        found = [(tuple(source.shape), source.dtype) for source in sources]
        raise OptionError(f"read got sources {found}. Pass floating-point tensors of one shape [..., d].")
    for name, vector in (("query", query), ("gain", gain)):
        if vector is not None and vector.shape != shape[-1:]:
            raise OptionError(f"read got a {name} of shape {tuple(vector.shape)}. Pass shape ({shape[-1]},).")
    if not eps >= 0:
        raise OptionError(f"read got eps={eps}. Pass a small positive number, such as 1e-6.")
    check_limits(shape[-1], len(sources))
    return scaled_read(sources, query, gain, eps, 1.0)
