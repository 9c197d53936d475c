"""The read kernel: add the write, score the near sources, merge the far mix, apply the norm.

For each token the forward kernel keeps these statistics for the backward kernel: the log-sum-exp, the
norm's rstd and mean, then each near source's rstd and score.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attnres_fx.codegen.launch import (
    Buffer,
    Launch,
    Runner,
    numbered,
    power_of_two,
    present,
    rows_and_width,
    sum_shares,
)
from attnres_fx.codegen.precision import wide_dtype

MOST_NEAR = 32  # sources that a schedule gives one read kernel
RESIDENT_WARPS = 16  # that a processor runs at once, at 128 registers a thread
PREFETCH_BYTES = 96 * 1024  # shared memory that those warps may fill with rows of later tokens


class ReadSpec(NamedTuple):
    """What a fused read computes. An output whose dtype is None is not made."""

    eps: float
    scale: float
    summed: torch.dtype | None = None
    raw: torch.dtype | None = None
    normed: torch.dtype | None = None
    centered: bool = False
    norm_eps: float = 0.0
    weight_offset: float = 0.0


def _batches(count: int, most: int) -> list[range]:
    """Sources in even batches that fit in registers."""
    size = -(-count // -(-count // max(most, 1)))
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def read_forward(
    run: Runner,
    sources: Sequence[Buffer],
    addends: Sequence[Buffer],
    far: Buffer | None,
    far_lse: Buffer | None,
    query: Buffer,
    gain: Buffer | None,
    weight: Buffer | None,
    bias: Buffer | None,
    keep_stats: bool,
    *fields: Any,
) -> tuple[Buffer | None, ...]:
    """The sum of `addends` is one more source. Gives that sum, the read, its norm and the statistics."""
    spec, stream = ReadSpec(*fields), [*sources, *addends][0]
    tokens, width = rows_and_width(stream)
    wide = wide_dtype([*sources, *addends, far])
    count, block = len(sources) + bool(addends), power_of_two(width)
    summed, raw, normed = (
        dtype and run.like(stream, dtype) for dtype in (spec.summed, spec.raw, spec.normed)
    )
    stats = run.empty([tokens, 2 * count + 3], wide) if keep_stats else None

    warps = min(max(block // 512, 1), 16)
    columns = max(block // (32 * warps), 1)
    registers = 128 if warps == 16 else 255
    batches = _batches(count, min((registers - 16) // columns - 3, 12))
    arguments = numbered("source", sources) | numbered("addend", addends)
    arguments |= present(far=far, far_lse=far_lse, query=query, gain=gain, weight=weight, bias=bias)
    arguments |= present(summed=summed, raw=raw, normed=normed, stats=stats, scale=spec.scale)
    # A loop takes all batches but the last. It selects among their pointers, which must have one type.
    looped = len(batches) > 2 and len({source.dtype for source in sources[: batches[-1][0]]}) == 1
    settings = spec._asdict() | dict(width=width, block=block, batches=batches, looped=looped)
    # With so few programs, nothing hides the wait for a late load. In batches, early loads would spill.
    few = run.expected(tokens) * warps <= run.processors * RESIDENT_WARPS
    settings["loads_first"] = few and len(batches) == 1
    run.launch(Launch("read_forward", tokens, arguments, settings, warps))
    return summed, raw, normed, stats


def resident_sources(width: int) -> int:
    """How many sources the backward kernel holds in registers. It loads any more a second time."""
    return 6 if width <= 2048 else 2 if width <= 4096 else 1


def read_backward(
    run: Runner,
    sources: Sequence[Buffer],
    far: Buffer | None,
    far_lse: Buffer | None,
    query: Buffer,
    gain: Buffer | None,
    weight: Buffer | None,
    bias: Buffer | None,
    stats: Buffer,
    d_raw: Buffer | None,
    d_normed: Sequence[Buffer],
    d_later: Sequence[Buffer | None],
    narrow: torch.dtype | None,
    *fields: Any,
) -> tuple[Any, ...]:
    """Gives the gradients of the sources, each added to `d_later`, what later ops gave that source.

    Then the last of those again in the dtype `narrow`, then the gradients of the other inputs in order.
    """
    spec = ReadSpec(*fields)
    tokens, width = rows_and_width(sources[0])
    block = power_of_two(width)
    d_sources = [run.like(source) for source in sources]
    d_narrow = narrow and run.like(sources[-1], narrow)
    d_far, d_far_lse = run.like(far), run.like(far_lse)
    d_parameters = dict(
        query=run.like(query), gain=run.like(gain), weight=run.like(weight), bias=run.like(bias)
    )

    warps = min(max(block // 256, 1), RESIDENT_WARPS)
    columns = max(block // (32 * warps), 1)
    batches = _batches(len(sources), resident_sources(width))
    # Rounded up, because each count of programs is another `sum_shares` kernel to compile.
    programs = min(power_of_two(run.expected(tokens)), run.processors * RESIDENT_WARPS // warps)
    totals = present(**d_parameters)
    shares = {f"{name}_share": run.empty([programs, width], stats.dtype) for name in totals}

    rows = numbered("source", sources) | numbered("d_later", d_later) | numbered("d_normed", d_normed)
    rows |= present(far=far, d_raw=d_raw)
    row_bytes = sum(row.dtype.itemsize for row in rows.values()) * block
    prefetched = min(
        PREFETCH_BYTES // row_bytes, 2 * PREFETCH_BYTES * warps // RESIDENT_WARPS // row_bytes, 2
    )
    stages = 1 + prefetched if columns <= 8 and len(batches) == 1 else 1
    # Wide rows spill less if the query and the norm's weight are loaded for each token. Not so in batches.
    holds_vectors = columns <= 8 or len(batches) > 1

    arguments = rows | present(far_lse=far_lse, query=query, gain=gain, weight=weight, stats=stats)
    arguments |= numbered("d_source", d_sources) | present(
        d_narrow=d_narrow, d_far=d_far, d_far_lse=d_far_lse
    )
    arguments |= shares | dict(tokens=tokens, scale=spec.scale)
    settings = spec._asdict() | dict(width=width, block=block, batches=batches, normed_grads=len(d_normed))
    settings |= dict(stages=stages, holds_vectors=holds_vectors)
    run.launch(Launch("read_backward", programs, arguments, settings, warps))
    sum_shares(run, list(shares.values()), list(totals.values()))
    return d_sources, d_narrow, d_far, d_far_lse, *d_parameters.values()
