"""A whole training step as one module: the forward pass, the backward pass and the optimiser's update."""

from nox.training.compiling import compile
from nox.training.step import Step

__all__ = ["Step", "compile"]
