"""`nox.load`, which imports nothing of the compiler but its table of targets."""

from __future__ import annotations

import os
from typing import Any

from nox.artifact import archive
from nox.compiler.targets import binary_type
from nox.module.module import Module


def load(path: str | os.PathLike[str], device: Any = None, threads: int | None = None, rebuild: bool = False) -> Module:
    """Loads what `module.save` wrote. An artifact is code: load only one that you would also run as a program.

    Args:
        device: Another GPU for a module that was compiled for one.
        threads: CPU threads; by default torch's.
        rebuild: Builds the kernels from the artifact's sources, edited or not, instead of taking the built ones.
    """
    return Module(*archive.load(path, binary_type, device, rebuild), threads)


def open_artifact(
    path: str | os.PathLike[str], device: Any = None, threads: int | None = None, rebuild: bool = False
) -> Module:
    """`load`, also for a module that this machine cannot run."""
    return Module(*archive.load(path, binary_type, device, rebuild), threads, eager=False)
