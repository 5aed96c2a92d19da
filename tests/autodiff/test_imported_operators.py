"""Imported operators have autograd's gradients in float64 at ties, at zeros and on kinks."""

import math

import pytest
import torch
import torch.nn.functional as F

from bench.torch_gradients import compare
from tests.autodiff.support import check_gradients

INDEX = torch.tensor([2, 0, 2, 2, 1, 0])
HALVES = torch.arange(24.0).reshape(6, 4) % 3 / 2


def corners(x):
    return x.reshape(1, 2, 6, 2).clamp(-1, 1)


CASES = {
    "norms": lambda x, y: (x.norm(), x.norm(3, 1), x.dist(y), F.normalize(x), x.renorm(2, 0, 3)),
    "cosine_similarity": F.cosine_similarity,
    "std": lambda x, y: (x.std(1), *torch.std_mean(y, 0)),
    "distances": lambda x, y: (torch.cdist(x, y, math.inf), F.pdist(x, math.inf), torch.cdist(x, y)),
    "clamp between tensors": lambda x, y: x.clamp(y, y.flip(0)),
    "logarithms": lambda x, y: ((x.abs() + 1).log2(), (y.abs() + 1).log10()),
    "xlogy": lambda x, y: (x.xlogy(y.abs() + 2), torch.special.xlog1py(x, y.abs() + 1), x.abs().xlogy(x.abs())),
    "float bits": lambda x, y: (x.frexp().mantissa, x.nextafter(y)),
    "erfc": lambda x, y: (x.erfc(), torch.special.erfcx(x / 3), torch.special.log_ndtr(y)),
    "erfinv": lambda x, y: ((x / 4).tanh().erfinv(), torch.special.ndtri(y.sigmoid())),
    "gamma": lambda x, y: ((x.abs() + 1).lgamma(), (y.abs() + 1).digamma()),
    "ramps": lambda x, y: x * torch.linspace(y[0, 0], 2, 4) + torch.logspace(y.mean(), y[1, 1] / 9, 4),
    "sinc": lambda x, y: x.sinc(),
    "polar": lambda x, y: torch.polar(x, y),
    "a softmax of nothing": lambda x, y: torch._safe_softmax(x + HALVES[:, :1].log() + (INDEX[:, None] * 1.0).log(), 1),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x.clamp(0, 1), HALVES.double(), reduction="none"),
    "a saturated sigmoid": lambda x, y: F.binary_cross_entropy((x * 20).sigmoid(), HALVES.double(), y[0].detach()),
    "multi_margin_loss": lambda x, y: F.multi_margin_loss(x, INDEX),
    "index_fill": lambda x, y: x.index_fill(0, INDEX, y.sum()),
    "scatter_reduce": lambda x, y: x.scatter_reduce(0, INDEX[:, None].expand(6, 4), y, "amax", include_self=False),
    "embedding_bag": lambda x, y: F.embedding_bag(INDEX, x, torch.tensor([0, 2, 2]), mode="max"),
    "segments": lambda x, y: [
        torch.segment_reduce(x, op, lengths=torch.tensor([2, 1, 3]), unsafe=True) for op in ("sum", "mean", "prod")
    ],
    "adaptive_max_pool": lambda x, y: F.adaptive_max_pool2d(x[None], (4, 1)),
    "grid_sample": lambda x, y: [
        F.grid_sample(x[None, None], corners(y), padding_mode=mode, align_corners=True)
        for mode in ("border", "reflection")
    ],
    "statistics": lambda x, y: (
        *torch.native_layer_norm(x, [4], None, None, 1e-2),
        *torch.native_batch_norm(y, None, None, None, None, True, 0.1, 1e-2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_has_autograds_gradient(name):
    operands = [(torch.randn(6, 4, dtype=torch.float64) * 3).requires_grad_() for _ in range(2)]
    assert compare(CASES[name], operands, "reference") == ""


def test_the_inverse_error_function_has_higher_derivatives():
    check_gradients(lambda x: (x / 4).tanh().erfinv(), (9,), order=3, backend="reference")


def test_fake_quantisation_passes_gradients_straight_through():
    """torch has these only in float32."""

    def function(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.3, 2, -4, 7),
            torch.fake_quantize_per_channel_affine(x, scales.detach(), zeros.detach().int(), 1, -4, 7),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1], -4, 7, 0.5),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, -4, 7, 0.25),
        )

    operands = [torch.randn(20, 3) * 2, torch.tensor([0.3, 0.2, 0.5]), torch.tensor([1.0, -2.2, 3.0])]
    assert compare(function, [x.requires_grad_() for x in operands], "reference", has_ties=False) == ""
