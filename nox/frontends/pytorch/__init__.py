"""The PyTorch front end: `from_torch`, and the back end of `torch.compile`."""

from nox.frontends.pytorch.loader import from_torch
from nox.frontends.pytorch.operators import op_map

__all__ = ["from_torch", "op_map"]
