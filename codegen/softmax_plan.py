"""The softmax kernel: a group's weights for its far sources, from their scores."""

from collections.abc import Sequence

from attnres_fx.codegen.launch import Buffer, Launch, Runner, numbered, power_of_two

TILE = 1024  # scores for each program


def _launch(
    run: Runner, template: str, weights: Buffer, arguments: dict[str, Buffer], **settings: object
) -> None:
    """A tile has a row for each pair of a token and a read, and a column for each source."""
    tokens, reads, sources = weights.shape[0], int(weights.shape[1]), int(weights.shape[2])
    columns = power_of_two(sources)
    rows = max(TILE // columns, 1)
    settings |= dict(reads=reads, sources=sources, tile_rows=rows, tile_columns=columns)
    arguments = arguments | dict(weights=weights, tokens=tokens)
    run.launch(Launch(template, run.ceil_div(tokens * reads, rows), arguments, settings, warps=4))


def softmax_forward(run: Runner, scores: Sequence[Buffer]) -> tuple[Buffer, list[Buffer]]:
    """Each of `scores` is [some of the sources, tokens, reads].

    Gives the weights, [tokens, reads, sources], and for each read its log-sum-exp, [tokens].
    """
    (_, tokens, reads), dtype = scores[0].shape, scores[0].dtype
    sizes = [int(piece.shape[0]) for piece in scores]
    weights = run.empty([tokens, reads, sum(sizes)], dtype)
    lses = [run.empty([tokens], dtype) for _ in range(int(reads))]
    _launch(run, "softmax_forward", weights, numbered("scores", scores) | numbered("lse", lses), sizes=sizes)
    return weights, lses


def softmax_backward(run: Runner, d_lses: Sequence[Buffer], weights: Buffer, d_weights: Buffer) -> Buffer:
    """Gives the gradient of all the scores, [sources, tokens, reads]."""
    tokens, reads, sources = weights.shape
    d_scores = run.empty([sources, tokens, reads], weights.dtype)
    arguments = numbered("d_lse", d_lses) | dict(d_weights=d_weights, d_scores=d_scores)
    _launch(run, "softmax_backward", weights, arguments)
    return d_scores
