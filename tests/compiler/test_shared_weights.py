import pytest
import torch

import nox
from tests.graph.flow import cond
from tests.support import N, assert_results, trace

WEIGHT = torch.randn(64, 96)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_branches_and_gears_share_one_copy_of_a_weight(backend):
    def model(x):
        return cond(x.sum() > 0, lambda: x @ WEIGHT, lambda: x.exp() @ WEIGHT.clone())

    module = nox.compile(trace(model, (N, 64), domain={N: (1, 9)}), backend=backend, gears=[{N: 4}])
    assert module.plan.weight_bytes["cpu"] < 1.4 * WEIGHT.nbytes
    x = torch.rand(4, 64)
    assert_results(module(x), x @ WEIGHT, atol=1e-4)
    assert_results(module(-x), (-x).exp() @ WEIGHT, atol=1e-4)


def test_weights_that_differ_in_one_element_stay_apart():
    other, x = WEIGHT.clone(), torch.randn(64, 96)
    other[33, 1] += 1
    assert_results(nox.compile(trace(lambda x: (x * WEIGHT, x * other), (64, 96)))(x), (x * WEIGHT, x * other))


def test_modules_that_are_compiled_together_share_their_weights(tmp_path):
    graphs = {
        "one": trace(lambda x: x @ WEIGHT, (4, 64)),
        "many": trace(lambda x: x.relu() @ WEIGHT, (N, 64), domain={N: (1, 9)}),
    }
    modules, x = nox.compile_together(graphs, gears={"many": [{N: 2}]}, threads=1), torch.randn(4, 64)
    one, many = (module.compiled.executable.weights for module in modules.values())
    assert one is many and len(one.blobs["cpu"]) == nox.plan(graphs["one"]).weight_bytes["cpu"]
    modules["many"].save(tmp_path)
    assert_results(modules["one"](x), x @ WEIGHT, atol=1e-4)
    assert_results(nox.load(tmp_path)(x), x.relu() @ WEIGHT, atol=1e-4)
    with pytest.raises(nox.InputError, match="same names"):
        nox.compile_together(graphs, gears={"other": []})
