"""Drops the marks that only gradients read, so that no other pass has to look through them."""

from __future__ import annotations

from nox.ir.graph import Function, Value
from nox.ops.builder import Builder
from nox.ops.elementwise import Map
from nox.ops.marks import Detach
from nox.ops.reduction import Reduce
from nox.passes.rewrite import Match, passing_on, rewrite_nodes


def drop_marks(function: Function) -> Function:
    return rewrite_nodes(function, {x: passing_on(0) for x in function.body.walk() if isinstance(x.op, Detach)})


def forget_ties(b: Builder, match: Match) -> Value | None:
    """Lets extremes merge that differ only in their gradients. Most graphs have some, so it joins another rewrite."""
    op = match.op
    if isinstance(op, Reduce) and op.ties != "shared":
        return b.emit(Reduce(op.op, op.axes), *match.inputs)
    return b.emit(Map(op.op), *match.inputs) if isinstance(op, Map) and op.tie_winner is not None else None
