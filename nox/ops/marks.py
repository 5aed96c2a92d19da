"""Primitives that leave a value as it is, and mean something only to gradients."""

from __future__ import annotations

from dataclasses import dataclass

from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ops.builder import Builder
from nox.ops.primitive import Array, Backward, Lowering, Primitive, ViewPrimitive
from nox.symbolic import Shape


@dataclass(frozen=True)
class Recalled(ViewPrimitive):
    """The operand as a value of its own. What is computed from it is never merged with what was computed before."""

    serial: int
    is_elementwise = is_permutation = True
    folds = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return index

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return grad


@dataclass(frozen=True)
class Detach(Primitive):
    """The first operand, whose gradient goes to the second if there is one, and else nowhere. The first pass drops it.

    So a function that is computed one way can be differentiated as another, of the same shape and type.
    """

    is_elementwise = moves_elements = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        return at.read(0, index)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        return inputs[0] if all(x.is_literal or not x.dtype.is_float for x in inputs) else None

    def passes_gradient(self, operand: int) -> bool:
        return operand == 1

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return grad


@dataclass(frozen=True)
class Upstream(Primitive):
    """A blank for the gradient of its operand. Only the formulas of a `CustomGradient` may use it."""

    folds = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def passes_gradient(self, operand: int) -> bool:
        return False


@dataclass(frozen=True)
class CustomGradient(Primitive):
    """The first operand. Then come its `Upstream`, `count` values, and their gradients as formulas of that blank."""

    count: int
    folds = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def passes_gradient(self, operand: int) -> bool:
        return 2 <= operand < 2 + self.count

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        blank, formula = at.inputs[1], at.inputs[operand + self.count]
        done, pending = {blank: grad, at.inputs[0]: at.inputs[0]}, [formula]
        while pending:
            x = pending[-1]
            if x not in done and (first := [each for each in x.operands if each not in done]):
                pending += first
                continue
            if pending.pop() not in done:
                node, operands = x.producer, tuple(done[each] for each in x.operands)
                if node is None or operands == tuple(x.operands) or not isinstance(node.op, Primitive):
                    done[x] = x
                else:
                    results = at.b.emit_all(node.op, operands, [each.type for each in node.outputs])
                    done.update(zip(node.outputs, results))
        return done[formula]


def recalled(b: Builder, x: Value) -> Value:
    return b.emit(Recalled(next(b.context.serials)), x)
