"""Winograd's algorithm with filters that are given in each call: the conv, and both its gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, trace

CHANNELS, FILTERS = 80, 144  # neither is whole blocks
SIZES = {"tiles of 2": (12, 4), "filters by task": (4, 14), "filters once": (9, 30)}  # the largest batch and side


@functools.cache
def compiled(kind, **options):
    def model(x, w, g):
        y = nox.conv2d(x, w, padding=1)
        return y, *nox.grad(y, [x, w], g)

    batch, side = SIZES[kind]
    shapes = (N, CHANNELS, M, K), (FILTERS, CHANNELS, 3, 3), (N, FILTERS, M, K)
    return nox.compile(trace(model, *shapes, domain={N: (0, batch), M: (1, side), K: (1, side)}), **options)


def operands(batch, height, breadth):
    x, g = (torch.randn(batch, channels, height, breadth) for channels in (CHANNELS, FILTERS))
    return x, torch.randn(FILTERS, CHANNELS, 3, 3), g


def exact(x, w, g):
    x, w = x.double().requires_grad_(), w.double().requires_grad_()
    y = F.conv2d(x, w, padding=1)
    return y.detach(), *torch.autograd.grad(y, [x, w], g.double())


def assert_near(module, x, w, g):
    """Each element is finite where the direct sum is, and as near as the sizes of its own terms allow.

    The transform mixes the gradients of the nine taps of a filter's channel, so for them the largest counts.
    """
    *sizes, of_taps = exact(*(each.double().square().nan_to_num(0, 0) for each in (x, w, g)))
    sizes.append(of_taps.amax((2, 3), keepdim=True))
    for found, wanted, size in zip(module(x, w, g).values(), exact(x, w, g), sizes):
        assert torch.equal(found.isfinite(), wanted.isfinite())
        errors = (found - wanted).abs().where(wanted.isfinite(), 0)
        assert (errors <= 3e-5 * size.sqrt() + 3e-5).all()


@pytest.mark.parametrize("kind", SIZES)
def test_all_three_stay_near_the_direct_sum_and_are_the_same_on_any_threads(kind):
    alone, shared = compiled(kind, backend="c", threads=1), compiled(kind, backend="c", threads=3)
    text, (batch, side) = "".join(kernel.source for kernel in alone.kernels), SIZES[kind]
    assert text.count(f"OUTPUTS = {2 if kind == 'tiles of 2' else 4}") == 3
    assert ("all_weights" in text) == (kind == "filters once")
    for shape in [(1, 1, 1), (batch, side, side - 1), (2, 1, side), (0, 2, 2)]:
        given = operands(*shape)
        assert_near(alone, *given)
        assert all(map(torch.equal, alone(*given).values(), shared(*given).values()))


@pytest.mark.parametrize("kind", ["filters by task", "filters once"])
@pytest.mark.parametrize("number", [1e7, float("inf"), float("nan")])
@pytest.mark.parametrize("operand", [0, 2])
def test_an_outlier_among_the_pixels_reaches_only_the_sums_that_hold_it(kind, number, operand):
    given = operands(2, 9, 10)
    given[operand][1, 70, 4, 5] = number
    if operand == 0:
        given[2][1, :, 3:6, 4:7] = 0  # so no gradient of a filter has a large term
    assert_near(compiled(kind, backend="c", threads=1), *given)


@pytest.mark.parametrize("kind", ["filters by task", "filters once"])
def test_a_large_tap_does_not_spoil_the_outputs_for_which_it_meets_padding(kind):
    x, w, g = operands(2, 4, 4)
    w[130, 70, 0, 2] = 1e7
    assert_near(compiled(kind, backend="c", threads=1), x, w, g)


def test_every_access_is_in_range():
    assert_near(compiled("filters by task", backend="c", debug=True), *operands(3, 13, 6))
