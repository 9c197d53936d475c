"""The CPU's ops once their inputs are large enough to be compiled."""

import pytest
import torch

from attnres_fx.codegen import cpu
from attnres_fx.internals import loops
from tests.models import Block, assert_computes_attnres, rewritten, tokens


@pytest.mark.slow
def test_compiled_loops_match_the_definition_at_any_length(monkeypatch):
    monkeypatch.setattr(cpu, "LEAST_COMPILED", 0)
    model = rewritten(Block, depth=2, block_size=2).float()
    compiled = torch.compile(
        model, backend="attnres", dynamic=True, options={"attnres.schedule": "two_phase"}
    )
    assert_computes_attnres(model, compiled, ids=tokens(2, 24), tolerance=1e-3)
    variants = set(loops._compiled)
    assert {key[0].__name__ for key in variants} == {
        "read_forward",
        "read_backward",
        "mix_forward",
        "mix_backward",
    }
    for shape in ((2, 8), (5, 32)):  # one tile, and many
        assert_computes_attnres(model, compiled, ids=tokens(*shape), tolerance=1e-3)
    assert set(loops._compiled) == variants
