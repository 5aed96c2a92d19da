"""Which graph is being built, in this thread or task."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from nox.errors import ModelError

if TYPE_CHECKING:
    from nox.graph.graph import Graph

_open: ContextVar[tuple[Graph, ...]] = ContextVar("open graphs", default=())


def push(graph: Graph) -> None:
    _open.set((*_open.get(), graph))


def pop() -> None:
    _open.set(_open.get()[:-1])


def innermost() -> Graph | None:
    """The innermost open graph, if any is open."""
    graphs = _open.get()
    return graphs[-1] if graphs else None


def current() -> Graph:
    """The innermost open graph."""
    graph = innermost()
    if graph is None:
        raise ModelError("no graph is open; build inside `with nox.Graph('name') as graph:`")
    return graph
