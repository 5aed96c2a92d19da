"""The bytes that a launch must move and the arithmetic that it does, as formulas of the dims."""

from __future__ import annotations

from nox import symbolic as S
from nox.ir import scalar as K
from nox.ir.kernel import COMPUTED, extent
from nox.ops.primitive import Templated
from nox.runtime import program as P
from nox.symbolic import Dim


def bytes_moved(step: P.Launch) -> Dim:
    """Each element that is read or written counts once, however often the step touches it."""
    kernel = step.kernel
    reach: dict[int, Dim] = {}
    accesses = [(s.slot, kernel.axes_of(s)) for s in kernel.scalars if isinstance(s, K.Load)]
    accesses += [(store.slot, kernel.axes_of(store.offset)) for store in kernel.stores]
    operands = kernel.template.operands if kernel.template else ()
    accesses += [(each.slot, frozenset(each.axes)) for each in operands if each.slot != COMPUTED]
    for slot, axes in accesses:
        reach[slot] = reach.get(slot, 0) + step.on_host(S.product(map(extent, axes)))
    return S.total(S.minimum(n, step.buffers[i].numel) * step.buffers[i].dtype.itemsize for i, n in reach.items())


def operations(step: P.Launch) -> Dim:
    """A multiply-add counts as two, and any other scalar op as one."""
    kernel = step.kernel
    applied = [kernel.axes_of(s.operands[0] if isinstance(s, K.Reduce) else s) for s in kernel.scalars if s.operands]
    count = S.total(S.product(map(extent, axes)) for axes in applied)
    if (template := kernel.template) and isinstance(template.op, Templated):
        shapes = [operand.shape for operand in template.operands]
        count += 2 * template.op.multiplications(shapes, tuple(map(extent, kernel.rows)))
    return step.on_host(count)
