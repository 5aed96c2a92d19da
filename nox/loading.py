"""`nox.load`, which imports nothing of the compiler but its table of targets."""

from __future__ import annotations

import functools
import os
from typing import Any

from nox.artifact import archive, parts
from nox.compiler.targets import binary_type
from nox.module.module import Module


def load(
    path: str | os.PathLike[str],
    device: Any = None,
    threads: int | None = None,
    rebuild: bool = False,
    mesh: Any = None,
) -> Module:
    """Loads what `module.save` wrote. An artifact is code: load only one that you would also run as a program.

    Args:
        device: Another GPU for a module that was compiled for one.
        threads: CPU threads; by default torch's.
        rebuild: Builds the kernels from the artifact's sources, edited or not, instead of taking the built ones.
        mesh: For a module that was compiled with a mesh, one of as many ranks. All of them load together.
    """
    with parts.loading(mesh, device) as (ranks, device):
        contents = archive.load(path, binary_type, device, rebuild, functools.partial(parts.reading, ranks))
        return Module(*contents, threads, ranks=ranks)


def open_artifact(
    path: str | os.PathLike[str], device: Any = None, threads: int | None = None, rebuild: bool = False
) -> Module:
    """`load`, also for a module that this machine cannot run. Of one that is split, it opens the first part."""
    return Module(*archive.load(parts.parts_here(path)[0], binary_type, device, rebuild), threads, eager=False)
