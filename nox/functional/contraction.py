"""Einstein summation, as a chain of matmuls."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.promotion import promote
from nox.functional.support import builder, emit, factory, listed
from nox.graph.tensor import Tensor
from nox.ops import views

__all__ = ["einsum"]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or for an axis of the ellipsis its place from the last."""

    tensor: Tensor
    labels: list[str]

    def extents(self, labels: Sequence[str]) -> list[S.Dim]:
        return [self.tensor.dims[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])


@factory
def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums products over the labels that the result lacks, as in `einsum("bij,bjk->bik", a, b)`."""
    tensors = promote(*listed(operands))
    inputs, output = _parse(equation, [tensor.ndim for tensor in tensors])
    result, *waiting = (_without_repeats(_Term(*each)) for each in zip(tensors, inputs))
    while waiting:  # a partner that shares a label comes first, which avoids outer products
        partner = waiting.pop(next((i for i, term in enumerate(waiting) if set(term.labels) & set(result.labels)), 0))
        result = _contracted(result, partner, {*output, *(label for term in waiting for label in term.labels)})
    return _summed(result, set(output)).ordered(output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    def malformed(problem: str) -> ShapeError:
        return ShapeError(f"{builder().where}the equation {equation!r} {problem}")

    def labels(term: str, rank: int | None, spread: int = 0) -> list[str]:
        if not (parts := _TERM.fullmatch(term)):
            raise malformed(f"has the term {term!r}; a term is letters and at most one ellipsis")
        spread = spread if rank is None else rank - len(parts[1] + parts[3])
        if spread < 0 or (rank is not None and spread and not parts[2]):
            raise malformed(f"has the term {term!r} for an operand of rank {rank}")
        return [*parts[1], *(map(str, range(-spread, 0)) if parts[2] else ()), *parts[3]]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise malformed(f"has {left.count(',') + 1} terms for {len(ranks)} operands")
    inputs = [labels(term, rank) for term, rank in zip(left.split(","), ranks)]
    counts = Counter(label for term in inputs for label in term)
    lone = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = labels(right if arrow else f"...{lone}", None, sum(not label.isalpha() for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise malformed("has a label in its result that is repeated, or that no operand has")
    return inputs, output


def _without_repeats(term: _Term) -> _Term:
    """Takes the diagonal wherever a label occurs twice: every `n + 1`-th element of the two axes merged."""
    for first, label in enumerate(term.labels):
        if label in term.labels[first + 1 :]:
            pair = [first, term.labels.index(label, first + 1)]
            others = [axis for axis in range(len(term.labels)) if axis not in pair]
            moved, n = term.tensor.permute([*others, *pair]), term.tensor.dims[first]
            square = emit(views.conform, moved, (*moved.dims[:-1], n), f"the axes labelled {label!r} differ")
            diagonal = emit(views.narrow, square.flatten(-2), len(others), 0, n, n + 1)
            return _without_repeats(_Term(diagonal, [*(term.labels[axis] for axis in others), label]))
    return term


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    total = term.tensor.sum(axes, dtype=term.tensor.dtype) if axes else term.tensor
    return _Term(total, [label for label in term.labels if label in needed])


def _contracted(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    stack, k = (views.broadcast_shape(builder(), tuple(a.extents(x)), tuple(b.extents(x))) for x in (batch, inner))
    height, width = a.extents(rows), b.extents(columns)
    left = a.ordered(batch + rows + inner).expand([*stack, *height, *k])
    right = b.ordered(batch + inner + columns).expand([*stack, *k, *width])
    left = left.reshape([*stack, S.product(height), S.product(k)])
    right = right.reshape([*stack, S.product(k), S.product(width)])
    product = left @ right if inner else left * right
    return _Term(product.reshape([*stack, *height, *width]), batch + rows + columns)
