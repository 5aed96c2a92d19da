"""Attention, whose scores are never stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import as_torch
from nox.ir import scalar as K
from nox.ir.graph import TensorType
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ops.linear import matrix_product
from nox.ops.primitive import Array, Lowering, Templated, has_dense_rows
from nox.symbolic import Dim, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Attention(Templated):
    """`softmax(adjust(q @ k.T)) @ v` for q `[..., M, D]`, k `[..., N, D]` and v `[..., N, E]`.

    Each step of `adjust` is a scalar op, with the place of the running score among its operands. Its other operands
    are the inputs after v, in order, each of shape `[..., M, N]`: scales, biases and masks are all such steps.
    With a float32 q, each of k and v may have a 16-bit type.
    """

    steps: tuple[tuple[str, int], ...]
    zeroed: Literal["none", "masked", "nan"] = "none"
    """Which rows give zeros in place of NaN: those whose scores are all -inf, or all whose softmax is NaN."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], inputs[2].shape[-1]))

    def evaluate(self, *inputs: Array) -> Array:
        q, k, v, *extras = inputs
        scores = self.adjust(q @ k.swapaxes(-1, -2), extras, lambda op, *args: SCALAR_OPS[op].reference(*args))
        weights = torch.softmax(as_torch(scores), -1).numpy()
        if self.zeroed != "none":
            weights = np.where(
                np.isnan(weights) if self.zeroed == "nan" else np.isneginf(scores).all(-1, keepdims=True), 0, weights
            )
        return matrix_product(weights, v)

    def adjust(self, score: T, extras: Sequence[T], do: Callable[..., T]) -> T:
        """Applies the steps, with `do(op, *operands)` for each."""
        left = list(extras)
        for op, place in self.steps:
            others = [left.pop(0) for _ in range(SCALAR_OPS[op].arity - 1)]
            score = do(op, *others[:place], score, *others[place:])
        return score

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[1][:-1]) * result[-2] * (operands[0][-1] + result[-1])

    def addressed(self, count: int) -> int:
        return 3

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return has_dense_rows(shape, strides)

    def score_modifier(self, inputs: Sequence[TensorType]) -> tuple[Shape, Callable[[Lowering, Shape], Scalar]]:
        def score(at: Lowering, index: Shape) -> Scalar:
            extras = [at.read(operand, index) for operand in range(3, len(inputs))]
            start: Scalar = K.Hole(inputs[0].dtype.compute, "score")
            return self.adjust(start, extras, K.apply)

        return (*inputs[0].shape[:-1], inputs[1].shape[-2]), score
