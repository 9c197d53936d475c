"""The far kernel: load each far source once, and write one weighted mix for each read of a group."""

from collections.abc import Sequence

from attnres_fx.codegen.launch import (
    DOT_ROWS,
    Buffer,
    Launch,
    Runner,
    dot_rows,
    numbered,
    power_of_two,
    rows_and_width,
)

SOURCES_PER_LAUNCH = 32
PACKING_TOKENS = 8192  # fewer tokens need a program each to fill the device


def mix_forward(run: Runner, sources: Sequence[Buffer], weights: Buffer) -> list[Buffer]:
    """`weights` is [tokens, reads, sources]. The sources have one dtype."""
    tokens, width = rows_and_width(sources[0])
    reads = int(weights.shape[-2])
    tile_reads = min(power_of_two(reads), 16)
    tile_columns = min(4096 // tile_reads, 512, power_of_two(width))
    chunks = -(-width // tile_columns)
    settings = dict(width=width, reads=reads, tile_reads=tile_reads, tile_columns=tile_columns, chunks=chunks)

    fars: list[Buffer] = []
    for first in range(0, len(sources), SOURCES_PER_LAUNCH):
        batch = sources[first : first + SOURCES_PER_LAUNCH]
        so_far, fars = fars, [run.like(sources[0]) for _ in range(reads)]
        arguments = numbered("source", batch) | numbered("so_far", so_far) | numbered("far", fars)
        arguments |= dict(weights=weights, first_source=first, all_sources=len(sources))
        run.launch(Launch("mix_forward", tokens * chunks, arguments, settings | dict(sources=len(batch)), 1))
    return fars


def mix_backward(
    run: Runner,
    sources: Sequence[Buffer],
    weights: Buffer,
    d_fars: Sequence[Buffer],
    d_later: Sequence[Buffer | None],
) -> tuple[list[Buffer], Buffer]:
    """Gives the gradients of the sources, each added to `d_later`, and of the weights."""
    tokens, width = rows_and_width(sources[0])
    reads, itemsize = len(d_fars), sources[0].dtype.itemsize
    sources, d_fars, d_later = run.aligned(sources), run.aligned(d_fars), run.aligned(d_later)
    d_sources, d_weights = [run.like(source) for source in sources], run.like(weights)

    for first in range(0, len(sources), SOURCES_PER_LAUNCH):
        batch = slice(first, first + SOURCES_PER_LAUNCH)
        count = len(sources[batch])
        # Padding costs shared-memory traffic, so two tokens share a tile where both fit.
        packed = 2 if 2 * max(count, reads) <= DOT_ROWS and run.expected(tokens) >= PACKING_TOKENS else 1
        source_rows, read_rows = dot_rows(count), dot_rows(reads)
        arguments = numbered("source", sources[batch]) | numbered("d_later", d_later[batch])
        arguments |= numbered("d_far", d_fars) | numbered("d_source", d_sources[batch])
        arguments |= dict(weights=weights, d_weights=d_weights, tokens=tokens)
        arguments |= dict(first_source=first, all_sources=len(sources))
        settings = dict(
            width=width,
            sources=count,
            reads=reads,
            later=[index for index, gradient in enumerate(d_later[batch]) if gradient is not None],
            half=itemsize == 2,
            packed=packed,
            source_rows=source_rows,
            read_rows=read_rows,
            tile_columns=256 // itemsize,
        )
        warps = max(source_rows, read_rows) // DOT_ROWS
        run.launch(Launch("mix_backward", run.ceil_div(tokens, packed), arguments, settings, warps, stages=2))
    return d_sources, d_weights
