"""Writes a short reduction as plain arithmetic, so that pooling and depthwise convs keep their sums in registers."""

from __future__ import annotations

import itertools
from dataclasses import replace

from nox import symbolic as S
from nox.codegen.c.schedule import schedule
from nox.ir import scalar as K
from nox.ir.kernel import Kernel
from nox.ir.scalar import Scalar

MOST_TERMS = 49
_MOST_SCALARS = 640


def unrolled(kernel: Kernel) -> Kernel:
    """Unrolls the columns if they are few and fixed, and the kernel is vectorised along its last row axis."""
    columns = kernel.columns
    if not columns or kernel.lookups or not all(isinstance(axis.limit, int) and axis.limit > 0 for axis in columns):
        return kernel
    reductions = [scalar for scalar in kernel.scalars if isinstance(scalar, K.Reduce)]
    terms = S.bounds(S.product(axis.hi + 1 for axis in columns))[1]
    swept = any(kernel.axes_of(store).intersection(columns) for store in kernel.stores)
    if len(reductions) != 1 or swept or terms > MOST_TERMS or schedule(kernel).lane not in kernel.rows[-1:]:
        return kernel
    (reduction,) = reductions
    if terms * len(list(K.walk([reduction.body]))) > _MOST_SCALARS:
        return kernel

    total: Scalar | None = None
    for point in itertools.product(*(range(axis.hi + 1) for axis in columns)):
        values = dict(zip(columns, point))
        term = K.dim_rewriter(lambda dim, values=values: S.substitute(dim, values))(reduction.body)  # type: ignore[misc]
        if total is not None and reduction.op == "add" and K.is_product(term):
            total = K.Apply(term.dtype, "fma", (*term.operands, total))
        else:
            total = term if total is None else K.apply(reduction.op, total, term)
    assert total is not None
    done: dict[Scalar, Scalar] = {reduction: total}
    for scalar in kernel.scalars:
        if isinstance(scalar, K.Apply):
            done[scalar] = K.Apply(scalar.dtype, scalar.op, tuple(done.get(arg, arg) for arg in scalar.args))
    return replace(kernel, columns=()).map_scalars(lambda scalar: done.get(scalar, scalar))
