"""ATen's backward operators, where torch's decompositions are missing or would fix a size.

Most build the forward operator and take nox's own gradient of it. What the gradient does not read of that is dropped.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from nox import functional as F
from nox import symbolic as S
from nox.frontends.pytorch.operators import layers, pooling, reductions, shaping  # noqa: F401 (their rows are used here)
from nox.frontends.pytorch.operators.indexing import scatter
from nox.frontends.pytorch.operators.table import aten, op_map, with_node
from nox.graph.tensor import Tensor


def gradients_of(function: Callable[..., Any], operands: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each operand of `function`, from those of its results."""
    watched = list(map(F.watch, operands))  # they may be equal, constant, or computed from each other
    pairs = list(zip(function(*watched), grads, strict=True))
    seed: Tensor | None
    output, seed = pairs[0]
    if len(pairs) > 1:
        output, seed = functools.reduce(operator.add, ((result * grad).sum() for result, grad in pairs)), None
    found = iter(F.grad(output, [x for x in watched if 0 not in x.dims], seed))  # an empty tensor is always a constant
    return [x if 0 in x.dims else next(found) for x in watched]


def _of_first_operand(forward: str, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return gradients_of(lambda x: [op_map[f"aten.{forward}"](x, *settings)], [x], [grad])[0]


def _of_adaptive_average(forward: str, rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _of_first_operand(forward, grad, x, grad.dims[-rank:])


for _rank in (1, 2, 3):
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        aten(f"{_name}_backward")(functools.partial(_of_first_operand, _name))
for _rank in (2, 3):
    aten(f"avg_pool{_rank}d_backward")(functools.partial(_of_first_operand, f"avg_pool{_rank}d"))
    _name = f"_adaptive_avg_pool{_rank}d"
    aten(f"{_name}_backward")(functools.partial(_of_adaptive_average, _name, _rank))


def _of_maxima(rank: int, grad: Tensor, x: Tensor, *settings_and_indices: Any) -> Tensor:
    """Each maximum's gradient goes to the place in its plane that the forward pass noted."""
    planes = F.zeros((*x.dims[:-rank], S.product(x.dims[-rank:])), dtype=x.dtype.compute, device=x.device)
    places, updates = settings_and_indices[-1].flatten(-rank), grad.flatten(-rank).cast(planes.dtype)
    return scatter(planes, -1, places, updates, "sum").reshape(x.dims)


for _rank in (2, 3):
    for _name in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d", f"fractional_max_pool{_rank}d"):
        aten(f"{_name}_backward")(functools.partial(_of_maxima, _rank))


@aten("convolution_backward")
def of_convolution(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings_and_mask: Any) -> list[Any]:
    *settings, mask = settings_and_mask
    found: list[Any] = [None, None]
    if mask[0] or mask[1]:
        found = gradients_of(lambda x, weight: [layers.convolution(x, weight, None, *settings)], [x, weight], [grad])
    return [*found, grad.sum([0, *range(2, grad.ndim)])]


@aten("grid_sampler_2d_backward grid_sampler_3d_backward")
def of_grid_sample(grad: Tensor, x: Tensor, grid: Tensor, *settings_and_mask: Any) -> list[Tensor]:
    return gradients_of(lambda x, grid: [layers.grid_sample(x, grid, *settings_and_mask[:-1])], [x, grid], [grad])


@aten("_cdist_backward")
def of_distances(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return gradients_of(lambda a: [F.cdist(a, b, p)], [a.expand((*grad.dims[:-1], a.dims[-1]))], [grad])[0]


aten("_pdist_backward")(lambda grad, x, p, distances: _of_first_operand("_pdist_forward", grad, x, p))


@aten("embedding_dense_backward")
def of_embedding(grad: Tensor, indices: Tensor, count: Any, padding_idx: Any, scale_grad_by_freq: bool) -> Tensor:
    indices = indices.flatten()
    rows = grad.reshape(indices.dims[0], grad.dims[-1]).cast(grad.dtype.compute)
    if scale_grad_by_freq:
        uses = scatter(F.zeros(count, dtype=rows.dtype, device=grad.device), 0, indices, 1, "sum")
        rows = rows / uses.index_select(0, indices, wrap=False).unsqueeze(1)
    if padding_idx != -1:
        rows = rows.masked_fill((indices == padding_idx).unsqueeze(1), 0)
    table = F.zeros((count, grad.dims[-1]), dtype=rows.dtype, device=grad.device)
    return table.index_put([indices], rows, True, wrap=False)


@aten("unfold_backward")
@with_node
def of_unfold(node: fx.Node, grad: Tensor, shape: Sequence[Any], dim: int, size: Any, step: Any) -> Tensor:
    if node.meta.get("partitioner_tag") != "is_backward":
        return shaping.written_windows(grad, shape, dim, size, step)
    return _of_first_operand("unfold", grad, F.zeros(shape, dtype=grad.dtype, device=grad.device), dim, size, step)


@aten("hardshrink_backward softshrink_backward")
def of_shrinking(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    return grad.masked_fill(x.abs() <= lambd, 0)


@aten("masked_scatter_backward")
def of_masked_scatter(grad: Tensor, mask: Tensor, shape: Sequence[Any]) -> Tensor:
    source = F.zeros(shape, dtype=grad.dtype, device=grad.device)
    return gradients_of(lambda source: [F.masked_scatter(grad.zeros_like(), mask, source)], [source], [grad])[0]


@aten("_weight_norm_interface_backward")
def of_weight_norm(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    grad, v, g = (each.cast(norms.dtype) for each in (grad, v, g))
    others = [axis for axis in range(v.ndim) if axis != dim]
    along = (grad * v).sum(others, True) if others else grad * v
    return g / norms * (grad - v * along / norms.square()), along / norms
