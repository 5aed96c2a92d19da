"""Drops the marks that only gradients read, so that no other pass has to look through them."""

from __future__ import annotations

from nox.ir.graph import Function
from nox.ops.marks import Detach
from nox.passes.rewrite import passing_on, rewrite_nodes


def drop_marks(function: Function) -> Function:
    return rewrite_nodes(function, {x: passing_on(0) for x in function.body.walk() if isinstance(x.op, Detach)})
