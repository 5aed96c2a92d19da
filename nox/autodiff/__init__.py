"""Reverse-mode gradients. The rules stand with the primitives; this folder runs them, and chooses what to keep."""

from nox.autodiff.sweep import add_gradients

__all__ = ["add_gradients"]
