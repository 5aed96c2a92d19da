import torch
from torch import nn
from torch.utils import _pytree as pytree


def compiled(model, dynamic=None, **options):
    options = {"backend": "reference", "fallback": False, **options}
    return torch.compile(model, backend="nox", dynamic=dynamic, options=options)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def results_and_gradients(function, inputs, weights=()):
    results = pytree.tree_leaves(function(*inputs))
    seeds = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=seeds)).sum() for y in results)
    return results, torch.autograd.grad(loss, [x for x in (*inputs, *weights) if x.requires_grad], allow_unused=True)


def assert_as_eager(fast, function, *inputs, **tolerances):
    weights = list(function.parameters()) if isinstance(function, nn.Module) else []
    found, expected = (results_and_gradients(f, inputs, weights) for f in (fast, function))
    torch.testing.assert_close(found, expected, **tolerances)
