import pytest
import torch

import nox
from tests.support import M, N, check, trace

MOST = 10**6
REDUCTIONS = {
    "argmax": (lambda x: x.argmax(), "float32"),
    "argmin of rows": (lambda x: x.argmin(-1), "float16"),
    "sum of bytes": (lambda x: x.sum(), "uint8"),
    "count": (lambda x: (x > 0).sum(), "float32"),
    "mean square": (lambda x: (x * x).mean(), "float32"),
}


@pytest.mark.parametrize("shape", [(N,), (M, N), (N, 3)], ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_long_reduction_stores_only_its_partial_results(name, shape):
    function, dtype = REDUCTIONS[name]
    graph = trace(function, (shape, dtype), domain={N: (1, MOST), M: (1, 4)})
    assert nox.plan(graph).arena_bytes["cpu"] < MOST // 20


@pytest.mark.parametrize("shape", [(N,), (N, 3), (M, N, 2, 3), (N, 70)], ids=str)
def test_a_long_reduction_is_right_at_any_length(shape, target):
    def model(x):
        return x.argmax(), x.sum(), (x > 4).sum(0), x.to(torch.int32).amin(tuple(range(x.ndim)))

    points = [{N: 1, M: 1}, {N: 4099, M: 2}]
    check(model, model, (shape, "uint8"), domain={N: (1, 40_000), M: (1, 2)}, points=points, **target)
