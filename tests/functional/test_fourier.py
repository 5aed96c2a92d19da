import pytest
import torch

import nox
from nox.functional.fourier import fft, inverse_real_fft


def transforms(n, domain=None):
    with nox.Graph("transforms", domain=domain) as graph:
        x = graph.add_input(nox.Tensor("x", (2, n, 2)))
        n = x.dims[1]
        graph.add_output(fft(x[..., :1], n, onesided=True), "real")
        graph.add_output(fft(x, n + 3, inverse=True), "longer")
        graph.add_output(inverse_real_fft(x, n), "signal")
    return graph


def assert_as_accurate_as_floats_allow(module, n):
    x = torch.randn(2, n, 2)
    z = torch.view_as_complex(x.double())
    real, longer = torch.fft.rfft(z.real), torch.fft.ifft(z, n + 3, norm="forward")
    expected = (torch.view_as_real(real), torch.view_as_real(longer), torch.fft.irfft(z, n, norm="forward"))
    results = module(x)
    for found, wanted in zip(results.values(), expected):
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=2e-6 * wanted.abs().max())
    assert not results["real"][:, [0] if n % 2 else [0, -1], 1].view(torch.int32).any()


@pytest.mark.parametrize("n", [1, 2, 30, 400, 2 * 509, 2053, 16384])
def test_a_transform_of_any_fixed_length_is_accurate(n):
    assert_as_accurate_as_floats_allow(nox.compile(transforms(n), backend="reference"), n)


@pytest.mark.parametrize("longest", [40, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_transform_takes_a_symbolic_length(longest, target):
    module = nox.compile(transforms("n", {"n": (1, longest)}), **target)
    for n in (1, 26, longest):
        assert_as_accurate_as_floats_allow(module, n)


def test_a_long_transform_has_no_table_of_its_length_squared():
    assert nox.plan(transforms(4096)).weight_bytes["cpu"] < 200 * 4096
