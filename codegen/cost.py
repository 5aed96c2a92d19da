"""The bytes that a step must move and the arithmetic that it does, as formulas of the dims."""

from __future__ import annotations

from nox import symbolic as S
from nox.ir import scalar as K
from nox.ir.graph import Operation
from nox.ir.kernel import extent
from nox.ops.primitive import Templated
from nox.runtime import program as P
from nox.symbolic import Dim, Shape


def bytes_moved(step: P.Launch | P.Call) -> Dim:
    """Each element that is read or written counts once, however often the step touches it."""
    if isinstance(step, P.Call):
        views = (*step.inputs, *step.outputs)
        return S.total(S.minimum(S.product(v.shape), v.buffer.numel) * v.dtype.itemsize for v in views)
    kernel = step.kernel
    reach: dict[int, Dim] = {}
    accesses = [(s.slot, kernel.axes_of(s)) for s in kernel.scalars if isinstance(s, K.Load)]
    accesses += [(store.slot, kernel.axes_of(store.offset)) for store in kernel.stores]
    accesses += [(each.slot, frozenset(each.axes)) for each in (kernel.template.operands if kernel.template else ())]
    for slot, axes in accesses:
        reach[slot] = reach.get(slot, 0) + _on_host(step, S.product(map(extent, axes)))
    return S.total(S.minimum(n, step.buffers[i].numel) * step.buffers[i].dtype.itemsize for i, n in reach.items())


def operations(step: P.Launch | P.Call) -> Dim:
    """A multiply-add counts as two, and any other scalar op as one."""
    if isinstance(step, P.Call):
        return _own(step.op, [view.shape for view in step.inputs], step.outputs[0].shape if step.outputs else ())
    kernel = step.kernel
    applied = [kernel.axes_of(s.operands[0] if isinstance(s, K.Reduce) else s) for s in kernel.scalars if s.operands]
    count = S.total(S.product(map(extent, axes)) for axes in applied)
    if template := kernel.template:
        count += _own(template.op, [operand.shape for operand in template.operands], tuple(map(extent, kernel.rows)))
    return _on_host(step, count)


def _own(op: Operation, operands: list[Shape], result: Shape) -> Dim:
    return 2 * op.multiplications(operands, result) if isinstance(op, Templated) else 0


def _on_host(launch: P.Launch, dim: Dim) -> Dim:
    return S.substitute(dim, dict(zip(launch.kernel.dims, launch.dims)))
