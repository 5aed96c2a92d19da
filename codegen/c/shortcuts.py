"""Replaces some chains of scalar ops with one function of kernels/c/math.h that is cheaper and at least as accurate.

They are the middles of the two kinds of GELU, which exporters write out in many orders.
"""

from __future__ import annotations

from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel
from nox.ir.scalar import Scalar

_ONE = K.const(1, DataType.FLOAT32)
_PLAIN_DIVISORS = 2.0**-20, 2.0**20


def with_shortcuts(kernel: Kernel) -> Kernel:
    if not any(map(_shortcut, kernel.scalars)):
        return kernel
    done: dict[Scalar, Scalar] = {}
    for scalar in kernel.scalars:
        if isinstance(scalar, K.Apply):
            changed = K.Apply(scalar.dtype, scalar.op, tuple(done.get(arg, arg) for arg in scalar.args))
            done[scalar] = _shortcut(changed) or changed
        elif isinstance(scalar, K.Reduce):
            done[scalar] = K.Reduce(scalar.dtype, scalar.op, done.get(scalar.body, scalar.body))
    return kernel.map_scalars(lambda scalar: done.get(scalar, scalar))


def _shortcut(scalar: Scalar) -> Scalar | None:
    match scalar:
        case K.Apply(op="add", args=args) if _ONE in args:
            term = args[args[0] is _ONE]
            if isinstance(term, K.Apply) and term.op in ("erf", "tanh"):
                return K.Apply(scalar.dtype, f"one_plus_{term.op}", (_without_division(term.args[0]),))
    return None


def _without_division(x: Scalar) -> Scalar:
    match x:
        case K.Apply(op="div", args=(dividend, K.Const(value=divisor))):
            if _PLAIN_DIVISORS[0] < abs(divisor) < _PLAIN_DIVISORS[1]:
                return K.Apply(x.dtype, "mul", (dividend, K.const(1 / divisor, x.dtype)))
    return x
