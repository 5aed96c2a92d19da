"""The gradients of convs, against torch's autograd."""

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, assert_results, check, sample, trace

CASES = {  # channels, filters, taps, stride, padding, dilation, groups
    "stem": (3, 20, (7, 7), 2, [(3, 3), (3, 3)], 1, 1),
    "plain": (17, 9, (3, 3), 1, [(1, 1), (1, 1)], 1, 1),
    "halving": (16, 24, (3, 3), 2, [(1, 1), (1, 1)], 1, 1),
    "shortcut": (20, 5, (1, 1), 2, [(0, 0), (0, 0)], 1, 1),
    "patches": (4, 18, (4, 2), (4, 2), [(1, 0), (0, 0)], 1, 1),
    "uneven": (16, 8, (3, 2), (1, 3), [(4, 0), (1, 5)], (2, 2), 1),
    "grouped": (8, 12, (2, 3), (2, 1), [(0, 1), (1, 1)], (2, 1), 2),
    "depthwise": (24, 24, (3, 3), 2, [(1, 1), (1, 1)], 1, 24),
    "multiplied": (4, 8, (3,), 1, [(2, 0)], 2, 4),
    "many phases": (2, 3, (5,), 18, [(20, 3)], 2, 1),
    "volume": (5, 4, (2, 3, 1), (1, 2, 1), [(1, 1), (0, 1), (0, 0)], 1, 1),
}


def torch_conv(x, w, stride, padding, dilation, groups):
    padded = F.pad(x, [n for pair in reversed(padding) for n in pair])
    return getattr(F, f"conv{len(padding)}d")(padded, w, None, stride, 0, dilation, groups)


def gradients(convolve, lib=nox):
    """Those of both operands, for a gradient of the result that differs from place to place."""

    def by_nox(x, w):
        y = convolve(x, w)
        return nox.grad(y, [x, w], y.sin())

    def by_torch(*operands):
        wide = [each.double().requires_grad_() for each in operands]
        y = convolve(*wide)
        return [each.to(operands[0].dtype) for each in torch.autograd.grad(y, wide, y.sin())]

    return by_nox if lib is nox else by_torch


def check_case(name, dtype="float32", tolerance=2e-3, **options):
    channels, filters, taps, *settings = CASES[name]
    return check(
        gradients(lambda x, w: nox.conv(x, w / 8, None, *settings)),
        gradients(lambda x, w: torch_conv(x, w / 8, *settings), torch),
        ((N, channels, *[M + axis for axis in range(len(taps))]), dtype),
        ((filters, channels // settings[-1], *taps), dtype),
        domain={N: (0, 3), M: (3, 12)},
        points=[{N: 1, M: 3}, {N: 2, M: 8}, {N: 3, M: 11}, {N: 0, M: 6}][: 2 if options["backend"] == "triton" else 4],
        atol=tolerance / 10,
        rtol=tolerance / 100,
        **options,
    )


@pytest.mark.parametrize("name", CASES)
def test_both_gradients_are_torchs(name, target):
    check_case(name, **target)


@pytest.mark.parametrize("name", ["uneven", "grouped"])
def test_float64_keeps_its_digits(name, target):
    check_case(name, "float64", 1e-11, **target)


@pytest.mark.parametrize("stride", [1, 2])
def test_padding_and_taps_may_be_symbolic(stride, target):
    module = nox.compile(
        trace(
            gradients(lambda x, w: nox.conv(x, w, None, stride, [(x.shape[0], 2)], 3)),
            (N, 3, M),
            (4, 3, K),
            domain={N: (1, 4), M: (7, 12), K: (1, 4)},
        ),
        **target,
    )
    for batch, length, taps in [(1, 7, 4), (2, 12, 1), (3, 9, 2), (4, 8, 3)]:
        x, w = torch.randn(batch, 3, length), torch.randn(4, 3, taps) / 3
        expected = gradients(lambda x, w, low=batch: torch_conv(x, w, stride, [(low, 2)], 3, 1), torch)(x, w)
        assert_results(module(x, w), expected, atol=5e-5)


@pytest.mark.parametrize("arguments", [((2, 16, 0), (4, 16, 3)), ((2, 0, 5), (4, 0, 3)), ((2, 3, 5), (0, 3, 3))])
def test_an_empty_operand_has_an_empty_gradient_and_leaves_the_other_zero(arguments, target):
    module = nox.compile(trace(gradients(lambda x, w: nox.conv(x, w, None, 2, 2) + 1), *arguments), **target)
    assert_results(module(*map(sample, arguments)), [torch.zeros(shape) for shape in arguments])
