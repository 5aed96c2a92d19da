"""Dropout's own hash: each back end gives the same factors, and they are independent."""

import numpy as np
import pytest
import torch

import nox
from nox.functional.support import emit
from nox.ops.dropout import DropoutFactors, factors_at
from tests.support import N, trace

SIGMAS = 5


def masks(calls, count, p=0.5):
    """Standardised to a mean of 0 and a variance of 1."""
    module = nox.compile(trace(lambda: nox.dropout(nox.ones(count), p, seed=1)), backend="reference")
    kept = torch.stack([module()["y0"] != 0 for _ in range(calls)]).double()
    return (kept - (1 - p)) / (p * (1 - p)) ** 0.5


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_position_tells_of_another(p):
    """By the correlation at every distance, and by the spectrum, which shows any period."""
    x = masks(4, 2**18, p)
    power = torch.fft.rfft(x).abs().square()
    correlations = torch.fft.irfft(power)[:, 1:].sum(0) / x.numel() ** 0.5
    assert abs(x.sum()) / x.numel() ** 0.5 < SIGMAS
    assert correlations.abs().max() < SIGMAS + 0.5  # of so many, the largest is about 4.6
    assert power.max() / 2**18 < 20  # each is exponential with mean 1


def test_no_draw_tells_of_another():
    x = masks(256, 4096)
    between_draws = (x @ x.T).fill_diagonal_(0) / 4096**0.5
    shifted = torch.fft.irfft(torch.fft.rfft(x[1:]) * torch.fft.rfft(x[:-1]).conj()) / 4096**0.5
    assert between_draws.abs().max() < SIGMAS and shifted.abs().max() < SIGMAS + 1
    assert (x.sum(0) / 256**0.5).abs().max() < SIGMAS  # no position is favoured


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_each_back_end_drops_the_same_elements(backend, dtype):
    graph = trace(lambda x: nox.dropout(x.transpose(0, 1), 0.3, seed=2) + 1, ((N, 37), dtype), domain={N: (0, 50)})
    module, reference = nox.compile(graph, backend=backend), nox.compile(graph, backend="reference")
    for rows in 50, 0, 3:
        x = torch.randn(rows, 37).to(getattr(torch, dtype))
        torch.testing.assert_close(module(x)["y0"], reference(x)["y0"], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_the_factors_do_not_repeat_after_2_to_the_32_elements(backend):
    def rows(key):
        factors = emit(lambda b, *x: b.emit(DropoutFactors((3, 2**16, 2**16)), *x), key, nox.full((), 0.5))
        return factors[:, -1, :4096] * 1.5

    key = np.array(0xFEDCBA9876543210, np.uint64)
    found = nox.compile(trace(rows, ((), "uint64")), backend=backend)(torch.from_numpy(key))["y0"]
    positions = (np.arange(1, 4)[:, None] * 2**32 - 2**16 + np.arange(4096)).astype(np.uint64)
    assert np.array_equal(found.numpy(), factors_at(positions, key, np.float32(0.5)) * 1.5)
    assert torch.corrcoef(found).fill_diagonal_(0).abs().max() < SIGMAS / 4096**0.5


@pytest.mark.parametrize("p", [0.25, 1.0])
def test_the_gradient_has_the_same_mask(p):
    def function(x):
        y = nox.dropout(x, p)
        return y, *nox.grad(y.sum(), [x])

    y, grad = nox.compile(trace(function, (1000,)))(torch.ones(1000)).values()
    assert torch.equal(y, grad) and (y == 0).float().mean() == pytest.approx(p, abs=0.06)


def test_integers_are_refused():
    with pytest.raises(nox.ShapeError, match="dropout takes floats"):
        trace(lambda x: nox.dropout(x, 0.5), ((3,), "int64"))


class Attending(torch.nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused

    def forward(self, q, k, v):
        if self.is_fused:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.25)
        return torch.nn.functional.dropout((q @ k.mT / 8**0.5).softmax(-1, dtype=torch.float32), 0.25).to(q.dtype) @ v


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_torch_model_drops_weights_inside_the_kernel(is_fused):
    q, k, v = torch.randn(2, 2, 30, 8), torch.randn(2, 2, 40, 8), torch.eye(40).repeat(2, 2, 1, 1)
    module = nox.compile(nox.from_torch(Attending(is_fused).eval(), (q, k, v)))
    (found,) = module(q, k, v).values()
    torch.testing.assert_close(found, (q @ k.mT / 8**0.5).softmax(-1) * (found != 0) / 0.75)
    assert (found == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert module.kernels[0].name.startswith("attention") and module.plan.arena_bytes["cpu"] < 30 * 40  # no mask
