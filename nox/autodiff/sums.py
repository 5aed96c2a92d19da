"""How gradients are added up: along axes, and over the users of a value."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nox import symbolic as S
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Cast, Map, apply, cast, full, unbroadcast, uniform
from nox.ops.indexing import Concat, Pad, Scatter
from nox.ops.reduction import reduce
from nox.symbolic import Shape

_DEEPEST_FACTORING = 4


def summed(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum along axes. Factors that do not change along them are taken out, so no sum has to wait for another."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x
    wide = cast(b, x, x.dtype.compute)
    return cast(b, _factored(b, wide, axes, _DEEPEST_FACTORING) or reduce(b, "add", wide, axes), x.dtype)


def _factored(b: Builder, x: Value, axes: Sequence[int], depth: int) -> Value | None:
    if depth == 0 or (op := x.made_by(Map)) is None:
        return None
    if op.op in ("add", "sub", "neg"):
        parts = [_factored(b, each, axes, depth - 1) for each in x.operands]
        sums = (part or reduce(b, "add", each, axes) for part, each in zip(parts, x.operands))
        return apply(b, op.op, *sums) if any(parts) else None
    is_never_empty = all(
        b.simplify(S.ge(x.shape[axis], 1)) == 1 for axis in axes
    )  # or an infinite factor would meet a zero
    for place in {"mul": (1, 0), "div": (1,)}.get(op.op, ()) if is_never_empty else ():
        factor, rest = unbroadcast(x.operands[place]), x.operands[1 - place]
        if all(factor.shape[axis] == 1 for axis in axes):
            return apply(b, op.op, _factored(b, rest, axes, depth - 1) or reduce(b, "add", rest, axes), factor)
    return None


def padded(b: Builder, x: Value, before: Shape, shape: Shape) -> Value:
    """`x` among zeros, in a tensor of this shape."""
    after = tuple(b.simplify(n - low - k) for n, low, k in zip(shape, before, x.shape))
    return views.spelt(b, b.emit(Pad(before, after), x, b.scalar(0, x.dtype, x.device)), shape)


def zeros_like(b: Builder, x: Value) -> Value:
    return full(b, x.shape, 0, x.dtype, x.device)


def padding_axis(part: Value) -> int | None:
    """The one axis along which a gradient was padded with zeros, as that of a slice is."""
    if (op := part.made_by(Pad)) is None or uniform(part.operands[1]) != 0:
        return None
    axes = [axis for axis, sides in enumerate(zip(op.before, op.after)) if sides != (0, 0)]
    return axes[0] if len(axes) == 1 else None


@dataclass
class Parts:
    """The gradients that each value has from its users so far.

    Most are added at once, which frees them. Those of slices wait to be joined, and so do all of the `kept_apart`.
    """

    b: Builder
    kept_apart: Collection[Value] = ()
    of: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))

    def add(self, value: Value, part: Value) -> None:
        parts = self.of[value]
        parts.append(views.spelt(self.b, part, value.shape))
        whole = [each for each in parts if padding_axis(each) is None]
        if len(whole) > 1 and value not in self.kept_apart:
            parts[:] = [*(each for each in parts if each not in whole), total(self.b, whole)]

    def total(self, value: Value) -> Value | None:
        return total(self.b, self.of[value]) if self.of.get(value) else None


def total(b: Builder, parts: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(_plus, b), _joined(b, parts))


def _plus(b: Builder, earlier: Value, part: Value) -> Value:
    wide = [x.operands[0] for x in (earlier, part) if x.made_by(Cast) and x.operands[0].dtype is x.dtype.compute]
    if len(wide) == 2:  # as from a cast and its recomputed copy. They may cancel, so they are rounded once.
        return cast(b, _plus(b, *wide), part.dtype)
    op = part.made_by(Scatter)
    if op and op.combine == "add" and uniform(part.operands[0]) == 0:  # it needs no zeros of its own
        return b.emit(op, earlier, *part.operands[1:])
    return apply(b, "add", earlier, part)


def _joined(b: Builder, parts: Sequence[Value]) -> list[Value]:
    """The gradients of slices that follow each other along an axis become one concat."""
    found = []
    by_axis: dict[int, dict[S.Dim, Value]] = defaultdict(dict)
    for part in parts:
        axis, op = padding_axis(part), part.made_by(Pad)
        if axis is None or op is None or op.before[axis] in by_axis[axis]:
            found.append(part)
        else:
            by_axis[axis][op.before[axis]] = part
    for axis, starting in by_axis.items():
        while starting:
            ends = {start + part.operands[0].shape[axis] for start, part in starting.items()}
            first = end = next((start for start in starting if start not in ends), next(iter(starting)))
            pieces = []
            while end in starting:
                pieces.append(starting.pop(end).operands[0])
                end += pieces[-1].shape[axis]
            shape = parts[0].shape
            found.append(
                padded(b, b.emit(Concat(axis), *pieces), views.replaced((0,) * len(shape), axis, first), shape)
            )
    return found
