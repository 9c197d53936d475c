"""The read: one op that is right in eager and stays one node in Dynamo and export graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_fx.codegen.definition import definition
from attnres_fx.codegen.uncompiled import has_kernel, kernel_read
from attnres_fx.errors import LimitError, OptionError
from attnres_fx.internals.eager import is_watched, never_compile_alone

MAX_WIDTH = 32_768
MAX_SOURCES = 512

_LIBRARY = torch.library.Library("attnres", "FRAGMENT")
_LIBRARY.define("read(Tensor[] sources, Tensor query, Tensor? gain, float eps, float scale) -> Tensor")


def _read(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float) -> Tensor:
    if has_kernel(sources, query, gain):
        return kernel_read(sources, query, gain, eps, scale)
    return definition(sources, query, gain, eps, scale)


never_compile_alone(_read)
_LIBRARY.impl("read", _read, "CompositeImplicitAutograd")
_LIBRARY.impl("read", definition, "FuncTorchBatchedDecomposition")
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
    if is_watched((query, gain, *sources)):
        return READ(list(sources), query, gain, eps, scale)
    return _read(sources, query, gain, eps, scale)  # the dispatcher would add a third to a read of one token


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
