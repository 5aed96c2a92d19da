"""Attention and its gradient, whose scores are never stored."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType, as_torch
from nox.errors import UnsupportedError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.elementwise import cast, term
from nox.ops.linear import matmul, matrix_product
from nox.ops.primitive import Array, Backward, Lowering, ModifierBody, Order, Templated, has_dense_rows
from nox.ops.reduction import reduce
from nox.ops.splits import Along, Factor, common_axes, factor
from nox.symbolic import Dim, Shape

SCORE, SLOPE = K.Hole(DataType.FLOAT32, "score"), K.Hole(DataType.FLOAT32, "slope")

Step: TypeAlias = tuple[str, int, int | None]
"""A scalar op, the place of the running score among its operands, and its `Map.tie_winner`."""


@dataclass(frozen=True)
class Attention(Templated):
    """`softmax(adjust(q @ k.T)) @ v` for q `[..., M, D]`, k `[..., N, D]` and v `[..., N, E]`.

    Each step of `adjust` is a scalar op. Its other operands are the inputs after v, in order, each of shape
    `[..., M, N]`: scales, biases and masks are all such steps. With a float32 q, k and v may each have 16 bits.
    """

    steps: tuple[Step, ...]
    zeroed: Literal["none", "masked", "nan"] = "none"
    """Which rows give zeros in place of NaN: those whose scores are all -inf, or all whose softmax is NaN."""

    drops: bool = False
    """Whether a last operand `[..., M, N]` multiplies the weights after the softmax, as dropout does."""

    keeps_statistics: bool = False
    """Whether this is the form that has a gradient.

    Its q is `[..., heads, members, M, D]`, and the members share the k and v of their head, whose extent there is 1.
    Its second result `[..., M, 2]` has each query's highest score and its sum of exponentials relative to that. Their
    log-sum-exp as one number would lose the sum where a mask makes all of a query's scores huge.
    """

    data_operands = (0, 1, 2)
    """Those that a function in 16 bits narrows."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], inputs[2].shape[-1]))

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        result = self.infer(*inputs)
        statistics = result.with_shape((*result.shape[:-1], 2)).with_dtype(result.dtype.compute)
        return (result, statistics) if self.keeps_statistics else (result,)

    def evaluate(self, *inputs: Array) -> Array:
        return self.evaluate_all(*inputs)[0]

    def evaluate_all(self, *inputs: Array) -> Sequence[Array]:
        q, k, v, *extras = inputs
        scores = self.adjust(_arrays(q @ k.swapaxes(-1, -2)), extras).value
        weights = torch.softmax(as_torch(scores), -1).numpy()
        if self.zeroed != "none":
            weights = np.where(
                np.isnan(weights) if self.zeroed == "nan" else np.isneginf(scores).all(-1, keepdims=True), 0, weights
            )
        result = matrix_product(weights * extras[-1] if self.drops else weights, v)
        if not self.keeps_statistics:
            return [result]
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        total = np.exp(scores - np.where(np.isneginf(peak), 0, peak)).sum(-1, keepdims=True)
        return [result, np.concatenate([peak, total], -1)]

    def evaluate_gradients(self, grad: Array, result: Array, statistics: Array, *inputs: Array) -> Sequence[Array]:
        """Those of q, k and v, each in the shape of its operand."""
        q, k, v, *extras = inputs
        scores, products = _arrays(q @ k.swapaxes(-1, -2)), _arrays(grad @ v.swapaxes(-1, -2))
        mean = (grad * result).sum(-1, keepdims=True)
        weights, slopes = self._softmax_slopes(scores, products, mean, statistics[..., :1], statistics[..., 1:], extras)
        slopes = self.pull_back(scores, extras, slopes) or _arrays(np.zeros_like(scores.value))
        of_keys = (matrix_product(x.value.swapaxes(-1, -2), y) for x, y in ((slopes, q), (weights, grad)))
        return [matrix_product(slopes.value, k), *(x.sum(-3, keepdims=True) for x in of_keys)]

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        if not self.keeps_statistics:
            return super().gradient(at, operand, grad)
        b = at.b
        if operand >= 3:
            return self._modifier_gradient(at, operand, grad)
        found = b.emit_all(AttentionGradient(self), [grad, *at.results, *at.inputs])[operand]
        if operand > 0:
            found = views.reshape(b, views.move_axis(b, found, -3, -2), at.inputs[operand].shape)
        return cast(b, found, at.inputs[operand].dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, range(len(tensors[0].shape) - 2))

    def _modifier_gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        """That of a learned bias or scale, from scores that are stored for as long as it takes."""
        b, (result, statistics) = at.b, at.results
        q, k, v, *extras = (cast(b, x, x.dtype.compute) for x in at.inputs)
        g = term(b, grad)
        scores, products = (term(b, matmul(b, x, views.move_axis(b, y, -1, -2))) for x, y in ((q, k), (g.value, v)))
        mean = reduce(b, "add", (g * term(b, result)).value, [grad.rank - 1])
        peak, total = (views.narrow(b, statistics, -1, place, 1) for place in range(2))
        _, slopes = self._softmax_slopes(scores, products, mean, peak, total, extras)
        found = self.pull_back(scores, extras, slopes, operand - 3)
        return None if found is None else cast(b, found.value, at.inputs[operand].dtype)

    def _softmax_slopes(
        self, scores: Term, products: Term, mean: Any, peak: Any, total: Any, extras: Sequence[Any]
    ) -> tuple[Term, Term]:
        """The weights of the values, and the gradient of the adjusted scores. `products` is that of the weights."""
        peak, total = Term(peak, scores.do), Term(total, scores.do)
        weights = (self.adjust(scores, extras) - peak.equals(-np.inf).where(0, peak)).apply("exp") / total
        if self.zeroed == "masked":
            weights = total.equals(0).where(0, weights)
        slopes = weights * ((products * extras[-1] if self.drops else products) - mean)
        if self.zeroed == "nan":
            weights, slopes = ((total > 0).where(each, 0) for each in (weights, slopes))
        return weights * extras[-1] if self.drops else weights, slopes

    def adjust(self, score: Term, extras: Sequence[Any]) -> Term:
        """Applies the steps."""
        return self._stages(score, extras)[-1][0]

    def pull_back(self, score: Term, extras: Sequence[Any], slope: Term, extra: int | None = None) -> Term | None:
        """The gradient of the score, or of one of the extras, from that of the adjusted score. None is zero."""
        stages = self._stages(score, extras)[1:]
        for (op, place, tie_winner), (result, operands, sources) in zip(self.steps[::-1], stages[::-1]):
            is_last = extra is not None and extra in sources
            wanted = sources.index(extra) if is_last else place
            if tie_winner is not None:
                wins = result.equals(operands[tie_winner])
                slope = wins.where(slope, 0) if wanted == tie_winner else wins.where(0, slope)
            elif rule := SCALAR_OPS[op].gradients[wanted]:
                slope = rule(slope, result, *operands)
            else:
                return None
            if is_last:
                break
        return slope

    def _stages(self, score: Term, extras: Sequence[Any]) -> list[tuple[Term, list[Term], list[int | None]]]:
        """The score and then each step's result, with its operands and which of the extras each of those is."""
        stages: list[tuple[Term, list[Term], list[int | None]]] = [(score, [], [])]
        numbers = itertools.count()
        for op, place, _ in self.steps:
            sources = [None if i == place else next(numbers) for i in range(SCALAR_OPS[op].arity)]
            operands = [stages[-1][0] if i is None else Term(extras[i], score.do) for i in sources]
            stages.append((score.of(op, *operands), operands, sources))
        return stages

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result[:-1]) * operands[1][-2] * (operands[0][-1] + result[-1])

    def addressed(self, count: int) -> int:
        return 3

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return has_dense_rows(shape, strides)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        """The gradient reads the result where it lies, so it lies as the projection after it wants."""
        rank = len(inputs[0].shape)
        return _queries_outside(rank) if self.keeps_statistics else tuple(range(rank))

    def score_modifier(self, inputs: Sequence[TensorType]) -> tuple[Shape, ModifierBody]:
        def body(at: Lowering, index: Shape) -> tuple[Scalar, Scalar | None, None]:
            dense, extras = self.per_score(at.read, len(inputs), index)
            return dense.adjust(Term(SCORE, _on_scalars), extras).value, extras[-1] if self.drops else None, None

        return (*inputs[0].shape[:-1], inputs[1].shape[-2]), body

    def per_score(
        self, read: Callable[[int, Shape], Scalar], count: int, index: Shape
    ) -> tuple[Attention, list[Scalar]]:
        """The dense attention that treats one score as this does, and its extras there. There are `count` operands."""
        return self, [read(operand, index) for operand in range(3, count)]


@dataclass(frozen=True)
class AttentionGradient(Templated):
    """The gradients of q, k and v, in the type of the first operand.

    That is the gradient of the result of `forward`. Then come its two results, and then its operands. The gradients
    of k and v are `[..., N, heads, D]` and `[..., N, heads, E]`, which is how the projections before them lie.

    A key that the mask hides may be skipped, and then passes on no NaN.
    """

    forward: Attention
    data_operands = (0, 1, 3, 4, 5)

    @property
    def label(self) -> str:
        return f"{self.forward.label}_gradient"

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(inputs[3].shape)

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        of_keys = (inputs[0].with_shape((*x.shape[:-4], x.shape[-2], x.shape[-4], x.shape[-1])) for x in inputs[4:6])
        return (self.infer(*inputs), *of_keys)

    def evaluate_all(self, *inputs: Array) -> Sequence[Array]:
        of_queries, *of_keys = self.forward.evaluate_gradients(*inputs)
        return [of_queries, *(x.squeeze(-3).swapaxes(-2, -3) for x in of_keys)]

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        raise UnsupportedError(
            f"{at.b.where}the gradient of attention has no gradient of its own; compute the attention in float64"
        )

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        heads = len(tensors[0].shape) - 4
        for size, places in self.forward.factors(*tensors[3:-3], *tensors[1:3]):
            if isinstance(at := places[0], Along) and at.axis <= heads:
                of_keys = at.axis + (at.axis == heads)
                yield factor(size, at, at, at, *places[:-2], at, of_keys, of_keys)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        """Both of the forward matmuls twice, and that of the scores once more."""
        scores_only = self.forward.multiplications(operands[3:], (*result[:-1], 0))
        return 2 * self.forward.multiplications(operands[3:], operands[0]) + scores_only

    def addressed(self, count: int) -> int:
        return 3 + self.forward.addressed(count - 3)

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return self.forward.accepts(max(operand - 3, 0), shape, strides)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return _queries_outside(len(inputs[0].shape))

    def score_modifier(self, inputs: Sequence[TensorType]) -> tuple[Shape, ModifierBody]:
        def body(at: Lowering, index: Shape) -> tuple[Scalar, Scalar | None, Scalar]:
            dense, extras = self.forward.per_score(lambda i, where: at.read(3 + i, where), len(inputs) - 3, index)
            score = Term(SCORE, _on_scalars)
            slope = dense.pull_back(score, extras, Term(SLOPE, _on_scalars))
            factor = extras[-1] if dense.drops else None
            return dense.adjust(score, extras).value, factor, slope.value if slope else _on_scalars("mul", SLOPE, 0)

        return self.forward.score_modifier(inputs[3:])[0], body


def _queries_outside(rank: int) -> Order:
    *outer, heads, members, queries, last = range(rank)
    return (*outer, queries, heads, members, last)


def _arrays(first: Array) -> Term:
    def do(op: str, *operands: Any) -> Any:
        return SCALAR_OPS[op].reference(*(first.dtype.type(x) if type(x) in (int, float) else x for x in operands))

    return Term(first, do)


def _on_scalars(op: str, *operands: Scalar | float) -> Scalar:
    return K.apply(op, *(x if isinstance(x, Scalar) else K.const(x, SCORE.dtype) for x in operands))
