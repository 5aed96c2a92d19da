"""What schedules need to know about a processor, beyond its instruction sets."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from nox.runtime.cpu.native import cpu_features, cpu_field

_FIRST_FAMILY_WITH_SPARE_ADDERS = 26  # AMD's Zen 5; `nox_traits` has the same test


@dataclass(frozen=True)
class Processor:
    cache_bytes: int  # of the second level, for each core
    has_spare_adders: bool | None  # it adds at full speed while it multiplies; with None the code asks when it starts
    may_have_bfloat16_dots: bool


def usual_processor(lanes: int) -> Processor:
    """What code for a named architecture is prepared for."""
    return Processor(lanes << 16, None if lanes == 16 else False, lanes == 16)


@functools.cache
def this_processor(lanes: int) -> Processor:
    """Its code may still be saved, and run on another."""
    usual = usual_processor(lanes)
    amd_family = int(cpu_field("cpu family")) if cpu_field("vendor_id") == "AuthenticAMD" else 0
    return Processor(
        _cache_bytes() or usual.cache_bytes,
        usual.has_spare_adders if amd_family >= _FIRST_FAMILY_WITH_SPARE_ADDERS else False,
        usual.may_have_bfloat16_dots and "avx512_bf16" in cpu_features(),
    )


def _cache_bytes() -> int | None:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (cache / "size").exists() and (cache / "level").read_text().strip() == "2":
            return int((cache / "size").read_text().strip().removesuffix("K")) << 10
    return None
