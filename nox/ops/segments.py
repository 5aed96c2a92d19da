"""Primitives over ragged batches, whose sequences lie end to end: segment i is the rows `offsets[i]:offsets[i + 1]`.

The factories check the offsets. A kernel may still meet bad ones, as when it is hoisted out of a loop and its check is
not, so each clamps them: its result is then meaningless, but it stays inside its buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.attention import Attention, Step
from nox.ops.elementwise import cast, full, iota, term
from nox.ops.indexing import Scatter, take
from nox.ops.ordering import Scan
from nox.ops.primitive import Array, Backward, Templated
from nox.ops.reduction import Reduce, product_of_others
from nox.ops.splits import Factor, factor
from nox.symbolic import Dim, Shape


@dataclass(frozen=True)
class SegmentAttention(Attention):
    """Attention of each segment of the queries to the same segment of the keys. A query that has no key gives zeros.

    The operands are q `[H, M, D]`, k `[H, N, D]`, v `[H, N, E]`, the offsets of the queries and of the keys, and a
    float32 scale `[]`. With `causal` the two offsets are the same.
    """

    steps: tuple[Step, ...] = (("mul", 0, None),)
    zeroed: Literal["none", "masked", "nan"] = "masked"
    causal: bool = False

    @property
    def label(self) -> str:
        return "segment_attention"

    def evaluate_all(self, *inputs: Array) -> Sequence[Array]:
        q, _, v, *_ = inputs
        widths = (v.shape[-1], 2) if self.keeps_statistics else v.shape[-1:]
        results = [np.zeros((*q.shape[:-1], width), q.dtype) for width in widths]
        for rows, _, operands in self._dense_operands(*inputs):
            for result, part in zip(results, self._dense.evaluate_all(*operands)):
                result[..., rows, :] = part
        return results

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        for axis, n in enumerate(tensors[0].shape[:-2]):
            yield factor(n, *(axis if len(x.shape) > 1 else None for x in tensors))

    def evaluate_gradients(self, grad: Array, result: Array, statistics: Array, *inputs: Array) -> Sequence[Array]:
        gradients = [np.zeros(x.shape, grad.dtype) for x in inputs[:3]]
        for rows, keys, operands in self._dense_operands(*inputs):
            parts = self._dense.evaluate_gradients(*(x[..., rows, :] for x in (grad, result, statistics)), *operands)
            for gradient, own, part in zip(gradients, (rows, keys, keys), parts):
                gradient[..., own, :] = part
        return gradients

    @property
    def _dense(self) -> Attention:
        steps = (*self.steps, ("where", 1, None)) if self.causal else self.steps
        return Attention(steps, self.zeroed, keeps_statistics=self.keeps_statistics)

    def _dense_operands(self, *inputs: Array) -> Iterator[tuple[slice, slice, list[Array]]]:
        """Each segment's queries and keys, and the operands of `_dense` for it."""
        q, k, v, query_offsets, key_offsets, scale = inputs
        for rows, keys in zip(_segments(query_offsets, q.shape[-2]), _segments(key_offsets, k.shape[-2])):
            mask = [np.tri(rows.stop - rows.start, dtype=bool), np.array(-np.inf, q.dtype)] if self.causal else []
            yield rows, keys, [q[..., rows, :], k[..., keys, :], v[..., keys, :], scale, *mask]

    def _modifier_gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        raise UnsupportedError(
            f"{at.b.where}the scale of {self.label} has a gradient only if the first nox.grad through it asks for one"
        )

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        """As if all segments were equally long."""
        return super().multiplications(operands, result) // S.maximum(operands[3][0] - 1, 1)

    def addressed(self, count: int) -> int:
        return 5

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return operand >= 3 or super().accepts(operand, shape, strides)

    def per_score(
        self, read: Callable[[int, Shape], Scalar], count: int, index: Shape
    ) -> tuple[Attention, list[Scalar]]:
        mask = [K.index(S.le(index[-1], index[-2]), DataType.BOOL), K.const(-math.inf, DataType.FLOAT32)]
        return self._dense, [read(5, ()), *(mask if self.causal else ())]


@dataclass(frozen=True)
class SegmentReduce(Templated):
    """Combines the rows of each segment of `[total, width]` with `op`: add, mul, min or max.

    The result is `[count, width]`. It has the operand's compute type, so that a mean is rounded only once.
    """

    op: str
    ties: Literal["shared", "first"] = "shared"

    @property
    def label(self) -> str:
        return f"segment_{self.op}"

    def infer(self, *inputs: TensorType) -> TensorType:
        x, offsets = inputs
        return x.with_shape((S.maximum(offsets.shape[0] - 1, 0), x.shape[1])).with_dtype(x.dtype.compute)

    def evaluate(self, *inputs: Array) -> Array:
        x, offsets = inputs
        rows = [Reduce(self.op, (0,)).evaluate(x[segment]) for segment in _segments(offsets, len(x))]
        return np.concatenate([x[:0], *rows])

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b, (rows, offsets) = at.b, at.inputs
        g, y, x = (term(b, each) for each in (grad, at.results[0], rows))
        none, ones = (full(b, each.shape[:1], n, DataType.INT64, grad.device) for n, each in enumerate(at.inputs))
        starts = b.emit(Scatter((None,), "add", drop=True, wrap=False), none, ones, offsets)
        begun = views.reshape(b, b.emit(Scan("add"), views.reshape(b, starts, (1, *starts.shape))), starts.shape)

        def of_rows(each: Term) -> Term:
            """Each row's element of a value for each segment. Rows before the first and after the last get zero."""
            around = at.pad(each.value, (1, 0), (grad.shape[0] + 2, grad.shape[1]))
            return term(b, take(b, around, 0, begun, wrap=False))

        def total(op: str, each: Term) -> Term:
            return term(b, b.emit(SegmentReduce(op), each.value, offsets))

        if self.op == "add":
            found = of_rows(g)
        elif self.op == "mul":
            found = of_rows(g) * product_of_others(x, lambda op, f: of_rows(total(op, f(x))))
        else:
            is_extreme = x.equals(of_rows(y)) | x.apply("ne", x)
            if self.ties == "first":
                places = term(b, iota(b, rows.shape, 0, grad.device))
                first = total("min", is_extreme.where(places, DataType.INT64.limits[1]))
                found = places.equals(of_rows(first)).where(of_rows(g), 0)
            else:
                found = is_extreme.where(of_rows(g / total("add", is_extreme.where(1, 0))), 0)
        return cast(b, found.value, rows.dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        yield factor(tensors[0].shape[1], *(1 if len(x.shape) > 1 else None for x in tensors))

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return True


def _segments(offsets: Array, total: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(np.maximum.accumulate(offsets.astype(np.int64).clip(0, total)).tolist())]
