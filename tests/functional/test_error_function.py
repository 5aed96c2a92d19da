import math

import pytest
import torch

import nox


@pytest.mark.parametrize(("dtype", "end", "error"), [(torch.float32, 9, 6e-6), (torch.float64, 26, 1e-13)])
def test_erfc_has_a_small_relative_error_all_along_its_tail(dtype, end, error):
    x = torch.cat([torch.linspace(-6, end, 5000), torch.tensor([0, 1e30, math.inf, -math.inf, math.nan])]).to(dtype)
    with nox.Graph("erfc") as graph:
        graph.add_output(nox.erfc(nox.Tensor("x", x.shape, dtype)), name="y")
    found = nox.compile(graph)(x)["y"].double()
    torch.testing.assert_close(found, x.double().erfc(), rtol=error, atol=0, equal_nan=True)
