"""The sets of kernels in an export: one for each architecture of the module, and one for every other processor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nox.codegen.c.binary import Library

_SETTING = re.compile(r"\A(?:#define NOX_\w+ \S+\n)+")
_NARROWEST = {"LANES": 4, "VECTORS": 2, "DECODED_FLOATS": 2048}
# The bits by which cpuid reports each feature: in ecx of leaf 1, and in ebx of leaf 7.
_LEAF_1 = {"ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "popcnt": 23, "avx": 28, "f16c": 29}
_LEAF_7 = {"avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}


@dataclass(frozen=True)
class KernelSet:
    name: str
    settings: str  # the macros in front of the prelude
    machine: str | None  # the macro that a compiler for it defines; None if it is plain C
    flags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()  # the machines that have no use for it

    @property
    def identifier(self) -> str:
        return self.name.replace("-", "_")

    @property
    def guard(self) -> str:
        """The preprocessor's condition for building it."""
        if self.machine:
            return f"defined({self.machine})"
        return " && ".join(f"!defined({each})" for each in self.unless) or "1"

    @property
    def cpuid_masks(self) -> tuple[int, int, int] | None:
        """The bits that the two leaves must have, and the registers that the system must save."""
        first, second = (sum(1 << bits[x] for x in self.features if x in bits) for bits in (_LEAF_1, _LEAF_7))
        saved = 0xE6 if "avx512f" in self.features else 0x6 if "avx" in self.features else 0
        return (first, second, saved) if first else None


def kernel_sets(libraries: Sequence[Library]) -> list[KernelSet]:
    """Best first."""
    sets = list(map(_kernel_set, libraries))
    if all(each.machine for each in sets):
        settings = sets[0].settings
        for name, number in _NARROWEST.items():
            settings = re.sub(rf"(?<=NOX_{name} )\S+", str(number), settings)
        machines = tuple(dict.fromkeys(str(each.machine) for each in sets))
        sets.append(KernelSet("portable", settings, None, unless=machines))
    return sets


def common_prelude(library: Library) -> str:
    return _SETTING.sub("", library.prelude.content).lstrip()


def _kernel_set(library: Library) -> KernelSet:
    found = _SETTING.match(library.prelude.content)
    plain = KernelSet(library.name, found[0] if found else "", None)
    if library.name.startswith("x86-64"):
        flags = tuple(flag for flag in library.flags if flag.startswith("-m"))
        return replace(plain, machine="__x86_64__", flags=flags, features=library.features)
    return replace(plain, machine="__aarch64__") if library.name.startswith("arm") else plain
