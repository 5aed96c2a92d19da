"""Drops the marks that only gradients read, so that no other pass has to look through them."""

from __future__ import annotations

from nox.errors import UnsupportedError
from nox.ir.graph import Function, Value
from nox.ops.builder import Builder
from nox.ops.elementwise import Map
from nox.ops.marks import CustomGradient, Detach, Upstream
from nox.ops.reduction import Reduce
from nox.passes.rewrite import Match, passing_on, rewrite_nodes


def drop_marks(function: Function) -> Function:
    marks = [x for x in function.body.walk() if isinstance(x.op, Detach | CustomGradient | Upstream)]
    plain = rewrite_nodes(function, {x: passing_on(0) for x in marks if not isinstance(x.op, Upstream)})
    if marks and any(isinstance(x.op, Upstream) for x in plain.body.walk()):
        raise UnsupportedError(
            "the backward of a torch.autograd.Function stores its gradient, or gives it to control flow, to a size or "
            "to an operator that runs in torch; write that backward with plain operators that only return gradients"
        )
    return plain


def forget_ties(b: Builder, match: Match) -> Value | None:
    """Lets extremes merge that differ only in their gradients. Most graphs have some, so it joins another rewrite."""
    op = match.op
    if isinstance(op, Reduce) and op.ties != "shared":
        return b.emit(Reduce(op.op, op.axes), *match.inputs)
    return b.emit(Map(op.op), *match.inputs) if isinstance(op, Map) and op.tie_winner is not None else None
