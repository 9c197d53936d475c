import pytest

from attnres_fx.codegen.steps import fused_read
from tests.chains import Passes
from tests.stacks import IDS, Net, assert_gradients, expected_gradients, trained


@pytest.mark.slow
def test_each_of_32_compiled_layers_is_fused():
    model, backend = trained(Net(layers=32), block_size=8), Passes()
    expected = expected_gradients(model)
    for layer in model.layers:
        layer.compile(backend=backend)
    ran = []
    backend.then = lambda module, _: lambda *args: (ran.append(module), module(*args))[1]
    assert_gradients(model, model, expected, IDS, tolerance=1e-3)
    assert len(ran) == 2 * 32
    assert all(sum(node.target is fused_read for node in module.graph.nodes) == 2 for module in ran)
    assert len(backend.graphs) <= 32
