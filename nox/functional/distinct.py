"""The distinct elements, or slices, of a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from nox import symbolic as S
from nox.functional.creation import arange
from nox.functional.support import as_axis, factory
from nox.graph.control import Loop
from nox.graph.tensor import Tensor

__all__ = ["unique", "unique_consecutive"]


class Groups(NamedTuple):
    """The groups of equal slices along an axis."""

    first: Tensor  # for each group, where it first occurs
    inverse: Tensor  # for each slice, its group
    counts: Tensor

    def by_first_occurrence(self) -> Groups:
        order = self.first.argsort()
        return Groups(self.first[order], _inverted(order)[self.inverse], self.counts[order])


def groups(x: Tensor, axis: int, consecutive: bool = False) -> Groups:
    """In ascending order of the slices, or only those that are `consecutive`. Each NaN is a group of its own."""
    moved = x.movedim(axis, 0)
    n = moved.dims[0]
    rows = moved.reshape(n, S.product(moved.dims[1:]))
    place = arange(n, device=x.device)
    order = place if consecutive else _sorting_order(rows)
    opens = (place == 0) | (rows[order] != rows[order[(place - 1).maximum(0)]]).any(1)
    (starts,) = opens.nonzero(as_tuple=True)
    ends = starts.pad((0, 1), value=n)[1:]
    labels = opens.cumsum(0) - 1
    return Groups(order[starts], labels if consecutive else labels[_inverted(order)], ends - starts)


def _inverted(permutation: Tensor) -> Tensor:
    return permutation.scatter(0, permutation, arange(permutation.dims[0], device=permutation.device))


def _sorting_order(rows: Tensor) -> Tensor:
    """Sorts rows as words are sorted, by one stable sort for each column, from the last to the first."""
    n, width = rows.dims
    if width == 1:
        return rows.flatten().argsort()
    loop = Loop(width)
    loop.init_inputs = [arange(n, device=rows.device)]
    with loop.body() as body:
        order, column = body.inputs[0], rows.select(1, -loop.iteration + (width - 1))
        body.add_output(order[column[order].argsort()])
    return loop.output


@factory
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in ascending order; if asked, each one's place and their counts."""
    return _distinct(input, dim, False, return_inverse, return_counts)


@factory
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique` that keeps the order, and merges only equal neighbours."""
    return _distinct(input, dim, True, return_inverse, return_counts)


def _distinct(input: Tensor, dim: int | None, consecutive: bool, return_inverse: bool, return_counts: bool) -> Any:
    x, axis = (input.flatten(), 0) if dim is None else (input, as_axis(dim, input.ndim))
    found = groups(x, axis, consecutive)
    inverse = found.inverse.reshape(input.dims) if dim is None else found.inverse
    distinct = x.index_select(axis, found.first)
    extras = [extra for extra, is_wanted in ((inverse, return_inverse), (found.counts, return_counts)) if is_wanted]
    return (distinct, *extras) if extras else distinct
