"""The factories have torch's gradients, also at kinks, at ties and far out."""

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.autodiff.support import check_gradients, gradient_graph
from tests.support import sample


def whole_numbers(spec, point):
    return (sample(spec, point) * 3).round()


def edges(spec, point):
    return torch.tensor([-800, -100, -6, -3, -1, -0.5, -0.0, 0, 0.5, 1, 3, 6, 100, 800], dtype=getattr(torch, spec[1]))


ACTIVATIONS = "relu relu6 hardtanh leaky_relu sigmoid silu gelu elu celu selu softsign"


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activations_at_their_kinks_and_far_out(name):
    check_gradients(getattr(nox, name), (14,), expected=getattr(F, name), make=edges, backend="reference")


def test_kernels_compute_the_rows_that_other_ops_define():
    def total(f):
        return lambda x: f.sigmoid(x) + f.silu(x) + f.gelu(x) + f.gelu(x, approximate="tanh") + x.log_softmax(0)

    check_gradients(total(nox), ((14,), "float32"), expected=total(F), make=edges)


TIES = {
    "clamp": lambda f, x: x.clamp(-1, 2) + x.clamp_min(0) + x.clamp_max(1),
    "max_pool": lambda f, x: f.max_pool2d(x, 3, 2, 1),
    "max along an axis": lambda f, x: x.max(2).values + x.min(2).values,
    "log_softmax": lambda f, x: x.log_softmax(1),
    "logsumexp": lambda f, x: x.logsumexp((1, 2)),
}


@pytest.mark.parametrize("name", TIES)
def test_ties(name):
    case = TIES[name]
    options = {"make": whole_numbers, "backend": "reference"}
    check_gradients(lambda x: case(nox, x), (2, 3, 7, 6), expected=lambda x: case(F, x), **options)


LABELS = torch.tensor([0, 4, -100, 2, 2, 1])


@pytest.mark.parametrize("weight", [None, torch.arange(1, 6).double()])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("target", [LABELS, torch.arange(30.0).double().reshape(6, 5).cos().softmax(1)])
def test_cross_entropy(weight, smoothing, target):
    def loss(f):
        return lambda x: f.cross_entropy(x, target, weight, label_smoothing=smoothing)

    check_gradients(loss(nox), (6, 5), expected=loss(F), make=whole_numbers, backend="reference")


def test_the_gradient_of_cross_entropy_needs_no_scatter():
    module = nox.compile(gradient_graph(lambda x: nox.cross_entropy(x, LABELS), ((6, 5), "float32")))
    assert sum("cross_entropy_grad" in kernel.ops for kernel in module.kernels) == 1


@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("padding", [None, 2, -1])
def test_embedding(padding, by_frequency):
    def rows(f):
        return lambda w: f.embedding(torch.tensor([[0, 2, 4], [1, 1, 2]]), w, padding, scale_grad_by_freq=by_frequency)

    check_gradients(rows(nox), (5, 3), expected=rows(F), backend="reference")
