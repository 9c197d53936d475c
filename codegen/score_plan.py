"""The score kernel: one matmul scores finished sources against the queries of later reads."""

from collections.abc import Sequence

import torch

from attnres_fx.codegen.launch import Buffer, Launch, Runner, dot_rows, numbered, rows_and_width, sum_shares
from attnres_fx.codegen.precision import wide_dtype

MOST_READS = 64  # that one launch scores
GATHER_TILE = 1024  # scores for each program


def score_forward(
    run: Runner, sources: Sequence[Buffer], terms: Sequence[Buffer], sizes: Sequence[int], eps: float
) -> tuple[list[Buffer], Buffer]:
    """The directions, [reads, width], are the sum of `terms`, which have the sources' dtype.

    The reads come in groups of `sizes`. Gives each group's scores, [sources, tokens, its reads], and the rstd
    of each source, [sources, tokens].
    """
    tokens, width = rows_and_width(sources[0])
    reads, itemsize, wide = dot_rows(sum(sizes)), sources[0].dtype.itemsize, wide_dtype(sources)
    scores = [run.empty([len(sources), tokens, size], wide) for size in sizes]
    rstds = run.empty([len(sources), tokens], wide)

    tile_tokens = 64 if len(sources) * run.expected(tokens) >= 48 * run.processors else 32
    arguments = numbered("source", sources) | numbered("term", terms) | numbered("scores", scores)
    arguments |= dict(rstds=rstds, tokens=tokens)
    settings = dict(
        width=width,
        sources=len(sources),
        reads=reads,
        sizes=list(sizes),
        terms=len(terms),
        eps=eps,
        half=itemsize == 2,
        tile_tokens=tile_tokens,
        tile_columns=(256 if reads * len(terms) * itemsize <= 128 else 128) // itemsize,
    )
    programs = len(sources) * run.ceil_div(tokens, tile_tokens)
    run.launch(Launch("score_forward", programs, arguments, settings, warps=4, stages=3))
    return scores, rstds


def _gather(
    run: Runner, source: Buffer, scores: Sequence[Buffer], d_scores: Sequence[Buffer], rstds: Buffer
) -> tuple[Buffer, Buffer]:
    """The dot products' gradient, and the multiple of each source that its rstd takes off its gradient."""
    (count, tokens), sizes = rstds.shape, [int(piece.shape[-1]) for piece in scores]
    reads, rows = dot_rows(sum(sizes)), count * tokens
    dtype = source.dtype if source.dtype == torch.bfloat16 else rstds.dtype  # fp16 lacks the range
    d_dots, shrinks = run.empty([count, tokens, reads], dtype), run.like(rstds)
    arguments = numbered("scores", scores) | numbered("d_scores", d_scores)
    arguments |= dict(rstds=rstds, d_dots=d_dots, shrinks=shrinks, rows=rows)
    tile_rows = GATHER_TILE // reads
    settings = dict(width=int(source.shape[-1]), reads=reads, sizes=sizes, tile_rows=tile_rows)
    run.launch(Launch("score_gather", run.ceil_div(rows, tile_rows), arguments, settings, warps=4))
    return d_dots, shrinks


def score_backward(
    run: Runner,
    sources: Sequence[Buffer],
    directions: Buffer,
    scores: Sequence[Buffer],
    rstds: Buffer,
    d_scores: Sequence[Buffer],
    d_later: Sequence[Buffer],
) -> tuple[list[Buffer], Buffer]:
    """Gives the gradients of the sources, each added to `d_later`, and of the directions."""
    tokens, width = rows_and_width(sources[0])
    count = int(directions.shape[0])
    d_dots, shrinks = _gather(run, sources[0], scores, d_scores, rstds)
    d_sources, d_directions = [run.like(source) for source in sources], run.like(directions)

    tile_tokens, tile_columns = (64 if d_dots.dtype.itemsize == 2 else 32), 64
    chunks = -(-width // tile_columns)
    room = max(3 * run.processors // (chunks * len(sources)), 1)
    walkers = min(room, -(-run.expected(tokens) // tile_tokens))
    share = run.empty([walkers * len(sources), count, width], torch.float32)
    arguments = numbered("source", sources) | numbered("d_later", d_later) | numbered("d_source", d_sources)
    arguments |= dict(directions=directions, d_dots=d_dots, shrinks=shrinks, share=share, tokens=tokens)
    settings = dict(
        width=width,
        sources=len(sources),
        count=count,
        reads=dot_rows(count),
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
