"""Liveness, packing, the arena plan and its validator."""

from nox.memory.allocator import BestFitAllocator
from nox.memory.packing import pack

__all__ = ["BestFitAllocator", "pack"]
