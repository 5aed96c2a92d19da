"""Stacks the scan outputs of a Loop or a Scan.

The standard gives a scan output one shape in all iterations, but its formula may hide that: it may be that of a slice
at the counter, or of a carry that is broadcast against an input. So what cannot be proved is checked in the run.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

import nox
from nox import symbolic as S
from nox.functional.support import as_dim, builder, emit, value
from nox.graph.control import Loop
from nox.graph.tensor import Tensor
from nox.ops import indexing, views
from nox.symbolic import Dim, Sym

_PROBLEM = "a scan output must have one shape in all iterations"


@dataclass(frozen=True)
class ScanOutput:
    """A stack that a loop is collecting. Axes whose extent data decides are stored at their bound."""

    padded: Tensor
    extents: dict[int, Tensor]  # of each such axis of the stack, in each iteration

    def trimmed(self) -> Tensor:
        """The stack, for use after the loop."""
        b, stack = builder(), self.padded
        for axis, extents in self.extents.items():
            longest = extents.amax().maximum(0)
            b.require(as_dim((extents == longest).all()), f"{_PROBLEM}, but its axis {axis - 1} changes")
            stack = stack.narrow(axis, 0, b.read_dim(value(longest), (0, stack.dims[axis]), "extent"))
        return stack


def collect(block: Loop, x: Tensor, varying: Set[Sym], at_start: Mapping[Sym, Dim]) -> ScanOutput:
    """Collects `x` in the open body. `at_start` has the first values of the `varying` symbols, where known."""
    shape, extents = list(x.dims), {}
    for axis, n in enumerate(x.dims):
        formula = builder().context.spelt_out(n, varying)
        if not S.symbols(formula) & varying:
            continue
        first = S.maximum(S.substitute(formula, at_start), 0)
        if S.symbols(first) & varying:
            bound = S.ceiling(n)
            shape[axis] = S.bounds(n)[1] if S.symbols(bound) & varying else bound
            extents[axis + 1] = block.collect(nox.full((), n, "int64", x.device))
        else:
            shape[axis] = first
    if extents:
        spare = tuple(shape[axis] - n if axis + 1 in extents else 0 for axis, n in enumerate(x.dims))
        x = emit(indexing.pad, x, (0,) * x.ndim, spare, 0)
    return ScanOutput(block.collect(x if x.dims == tuple(shape) else emit(views.conform, x, shape, _PROBLEM)), extents)
