"""The key that tells one instance's random numbers from another's."""

from __future__ import annotations

import torch

KEY = "_nox_key"
"""The name of the int64 scalar, a hidden state or an input, from which ops without a seed make their numbers."""


def draw_key(device: str | torch.device = "cpu") -> torch.Tensor:
    """A key from torch's generator for that device."""
    return torch.randint(-(2**63), 2**63 - 1, (), dtype=torch.int64, device=device)
