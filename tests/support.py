"""Builds small graphs from Python functions, and compares them with torch."""

import sympy
import torch

import nox

N, M, K = sympy.symbols("N M K")


def trace(function, *specs, domain=None, **graph_options):
    """The graph of `function`, whose inputs x0, x1, ... have the given shapes, or (shape, dtype) pairs."""
    with nox.Graph("test", domain=domain, **graph_options) as graph:
        inputs = [nox.Tensor(f"x{i}", *_spec(spec)) for i, spec in enumerate(specs)]
        for i, result in enumerate(as_tuple(function(*inputs))):
            graph.add_output(result, f"y{i}")
    return graph


def sample(spec, point=None):
    """Random data for a spec at a point of the domain. Integers lie in 0..9."""
    shape, dtype = _spec(spec)
    size = [int(sympy.S(dim).subs(point or {})) for dim in shape]
    dtype = nox.DataType.of(dtype)
    if dtype.is_float:
        return torch.randn(size).to(dtype.torch)
    return torch.randint(0, 10 if dtype.is_integer else 2, size).to(dtype.torch)


def check(function, expected, *specs, domain=None, points=({},), rtol=1e-5, atol=1e-5, **options):
    """Compiles `function` once, compares it with the torch function `expected` at each point, and returns it."""
    module = nox.compile(trace(function, *specs, domain=domain), **options)
    for point in points:
        inputs = [sample(spec, point) for spec in specs]
        assert_results(module(*inputs), expected(*inputs), rtol=rtol, atol=atol)
    return module


def assert_results(found, expected, rtol=1e-5, atol=1e-5):
    found = [tensor.cpu() for tensor in found.values()]
    torch.testing.assert_close(found, list(as_tuple(expected)), rtol=rtol, atol=atol, equal_nan=True)


def as_tuple(results):
    return tuple(results) if isinstance(results, list | tuple) else (results,)


def _spec(spec):
    return spec if len(spec) == 2 and isinstance(spec[0], tuple) else (spec, "float32")
