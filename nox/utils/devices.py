"""Device names."""

from __future__ import annotations

import re
from typing import Any

from nox.errors import DeviceError


def device_name(device: Any) -> str:
    """The one spelling of a device: "cpu", "cuda" for the first GPU, or "cuda:1" and so on."""
    text = str(device).lower()
    if not re.fullmatch(r"cpu(:0)?|cuda(:([1-9]?[0-9]|1[01][0-9]|12[0-7]))?", text):  # torch wraps an index past 127
        raise DeviceError(f"unknown device {device!r}; use 'cpu', 'cuda' or 'cuda:1'")
    return text.removesuffix(":0")
