"""Control flow in a graph."""

from nox.graph.control.branch import If
from nox.graph.control.loop import Loop

__all__ = ["If", "Loop"]
