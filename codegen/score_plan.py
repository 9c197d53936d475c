"""The score kernel: one matmul scores finished sources against the queries of later reads."""

from collections.abc import Sequence

import torch

from attnres_fx.codegen.launch import Buffer, Launch, Runner, numbered, rows_and_width, sum_shares
from attnres_fx.codegen.precision import wide_dtype

LEAST_READS, MOST_READS = 16, 64  # a launch scores a power of two of reads between these


def score_forward(
    run: Runner, sources: Sequence[Buffer], terms: Sequence[Buffer], eps: float
) -> tuple[Buffer, Buffer]:
    """The directions, [reads, width], are the sum of `terms`, which have the sources' dtype.

    Gives the scores, [sources, tokens, reads], and the rstd of each source, [sources, tokens].
    """
    tokens, width = rows_and_width(sources[0])
    reads, itemsize = int(terms[0].shape[0]), sources[0].dtype.itemsize
    rows = [len(sources), tokens]
    scores, rstds = run.empty([*rows, reads], wide_dtype(sources)), run.empty(rows, wide_dtype(sources))

    tile_tokens = 64 if len(sources) * run.expected(tokens) >= 48 * run.processors else 32
    arguments = numbered("source", sources) | numbered("term", terms)
    arguments |= dict(scores=scores, rstds=rstds, tokens=tokens)
    settings = dict(
        width=width,
        sources=len(sources),
        reads=reads,
        terms=len(terms),
        eps=eps,
        half=itemsize == 2,
        tile_tokens=tile_tokens,
        tile_columns=(256 if reads * len(terms) * itemsize <= 128 else 128) // itemsize,
    )
    programs = len(sources) * run.ceil_div(tokens, tile_tokens)
    run.launch(Launch("score_forward", programs, arguments, settings, warps=4, stages=3))
    return scores, rstds


def score_backward(
    run: Runner,
    sources: Sequence[Buffer],
    directions: Buffer,
    d_dots: Buffer,
    shrinks: Buffer,
    d_later: Sequence[Buffer],
) -> tuple[list[Buffer], Buffer]:
    """Gives each `d_later + d_dots @ directions - shrinks * source`, and the directions' gradient."""
    tokens, width = rows_and_width(sources[0])
    reads = int(directions.shape[0])
    d_sources, d_directions = [run.like(source) for source in sources], run.like(directions)

    tile_tokens, tile_columns = (64 if d_dots.dtype.itemsize == 2 else 32), 64
    chunks = -(-width // tile_columns)
    room = max(3 * run.processors // (chunks * len(sources)), 1)
    walkers = min(room, -(-run.expected(tokens) // tile_tokens))
    share = run.empty([walkers * len(sources), reads, width], torch.float32)
    arguments = numbered("source", sources) | numbered("d_later", d_later) | numbered("d_source", d_sources)
    arguments |= dict(directions=directions, d_dots=d_dots, shrinks=shrinks, share=share, tokens=tokens)
    settings = dict(
        width=width,
        sources=len(sources),
        reads=reads,
        precision="tf32x3" if sources[0].dtype == torch.float32 else "tf32",
        tile_tokens=tile_tokens,
        tile_columns=tile_columns,
        chunks=chunks,
        walkers=walkers,
    )
    programs = chunks * walkers * len(sources)
    run.launch(Launch("score_backward", programs, arguments, settings, warps=4, stages=3))
    sum_shares(run, [share], [d_directions])
    return d_sources, d_directions
