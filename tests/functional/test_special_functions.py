"""The error and gamma functions keep their relative accuracy in their tails and near their zeros."""

import math

import pytest
import torch

import nox

SPECIALS = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -0.5, 1e30, -1e30, math.inf, -math.inf, math.nan]


def points(dtype):
    """For each function, arguments that reach as far as its results are normal numbers."""
    info = torch.finfo(dtype)
    reach, digits = math.sqrt(-math.log(info.tiny)) - 0.3, -math.log10(info.eps)
    tiny = torch.logspace(math.log10(info.tiny) + 1, 0, 500, dtype=torch.float64)
    near = torch.logspace(-digits, 0, 500, dtype=torch.float64)
    line = torch.linspace(-1, 1, 2001, dtype=torch.float64)
    chosen = {
        "erfc": [line * reach],
        "erfcx": [line * reach, 1 / tiny / 10],
        "erfinv": [line, tiny, 1 - near],
        "ndtri": [line.abs(), tiny, 1 - near, 0.5 + near / 2],
        "log_ndtr": [line * 6, -1 / near],
        "lgamma": [line.abs() * 15, tiny, -tiny, 1 + near, 2 - near, 1 / near, line * 20 - 24.001],
        "digamma": [line.abs() * 15 + 1.5, tiny, -tiny / 4, 1 / tiny, -torch.arange(20) - 0.125],
    }
    return {name: torch.cat([*parts, torch.tensor(SPECIALS)]).to(dtype) for name, parts in chosen.items()}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-6), (torch.float64, 1e-13)])
def test_special_functions_have_a_small_relative_error(dtype, error, target):
    inputs = points(dtype)
    with nox.Graph() as graph:
        for name, x in inputs.items():
            graph.add_output(getattr(nox, name)(nox.Tensor(name, x.shape, dtype)), name=f"{name}_of")
    device = target.get("device", "cpu")
    found = nox.compile(graph, **target).run({name: x.to(device) for name, x in inputs.items()})
    for name, x in inputs.items():
        expected = getattr(torch.special, {"lgamma": "gammaln"}.get(name, name))(x.double()).to(dtype)
        torch.testing.assert_close(
            found[f"{name}_of"].cpu(), expected, rtol=error, atol=0, equal_nan=True, msg=f"{name}: {{}}".format
        )
