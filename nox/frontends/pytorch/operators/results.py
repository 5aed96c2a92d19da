"""Which results of an operator a graph uses. Many have some that only a backward pass reads."""

from __future__ import annotations

from torch import fx

from nox.errors import UnsupportedError
from nox.graph.tensor import Tensor


def uses_later_results(node: fx.Node) -> bool:
    return any(user.op == "output" or (user.args[1] != 0 and bool(user.users)) for user in node.users)


def only_first(node: fx.Node, result: Tensor) -> list[Tensor | None]:
    """The results of an operator of which nox computes only the first."""
    if uses_later_results(node):
        raise UnsupportedError("nox does not compute the results that this operator keeps for its backward pass")
    return [result, *[None] * (len(node.meta["val"]) - 1)]
