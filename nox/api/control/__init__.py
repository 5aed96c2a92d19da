"""Control flow in a graph."""

from nox.api.control.branch import If
from nox.api.control.loop import Loop

__all__ = ["If", "Loop"]
