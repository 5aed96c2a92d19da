"""Compares `nox.grad` with torch's autograd."""

import torch

import nox
from tests.support import sample, trace


def gradient_graph(function, *specs, domain=None, order=1, **graph_options):
    """Gives the function's result and its gradient for each float input, through weights that differ by element."""

    def both(*inputs):
        floats = [x for x in inputs if x.dtype.is_float]
        results = [function(*inputs)]
        for _ in range(order):
            results = [results[0], *nox.grad(sum(map(_weighted, results[1:] or results)), floats)]
        return results

    return trace(both, *specs, domain=domain, **graph_options)


def _weighted(y):
    arange = torch.arange if isinstance(y, torch.Tensor) else nox.arange
    flat = y.reshape(-1) if isinstance(y, torch.Tensor) else y.flatten()
    return (flat * (arange(flat.shape[0]).to(y.dtype) + 0.5).cos()).sum()


def autograd(function, inputs, order=1):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    floats = [x for x in inputs if x.requires_grad]
    results = [function(*inputs)]
    for _ in range(order):
        total = sum(map(_weighted, results[1:] or results)) + 0 * sum(x[..., :0].sum() if x.ndim else x for x in floats)
        results = [results[0], *torch.autograd.grad(total, floats, create_graph=True)]
    return [each.detach() for each in results]


def check_gradients(function, *specs, expected=None, domain=None, points=({},), make=sample, order=1, **options):
    """A plain shape stands for a float64 input. `expected` is the function in torch, if that is written differently."""
    specs = [spec if len(spec) == 2 and isinstance(spec[0], tuple) else (spec, "float64") for spec in specs]
    module = nox.compile(gradient_graph(function, *specs, domain=domain, order=order), **options)
    for point in points:
        inputs = [make(spec, point) for spec in specs]
        tolerance = 1e-9 if inputs[0].dtype is torch.float64 else 1e-4
        found = [x.cpu() for x in module(*inputs).values()]
        wanted = autograd(expected or function, inputs, order)
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return module
