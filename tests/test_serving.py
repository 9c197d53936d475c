import gc
import weakref

import pytest
import torch

from attnres_fx.applied import named_rules
from tests.stacks import IDS, Net, llama, trained


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watch_sources(model):
    """Returns a function that counts the live sources, other than the embedding, which the model holds."""
    seen = []
    for _, rule in named_rules(model):
        rule.register_forward_hook(lambda _, args, output: seen.append(weakref.ref(output[1][-1])))
    return lambda: sum(source() is not None for source in seen)


@torch.no_grad()
def test_sources_are_freed_after_their_last_read(no_collector):
    model, counts = trained(Net(layers=4), block_size=4), []
    live = watch_sources(model)
    for module in (*model.layers, model.norm):
        module.register_forward_pre_hook(lambda *_: counts.append(live()))
    model(IDS)
    assert counts == [0, 1, 1, 2, 0]


def test_nothing_is_kept_between_decode_steps(no_collector):
    model, counts = trained(llama()), []
    live = watch_sources(model)
    model.register_forward_hook(lambda *_: counts.append(live()))
    model.generate(IDS, max_new_tokens=3)
    assert counts == [0, 0, 0]
