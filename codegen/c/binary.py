"""What the C target builds, as an artifact holds it. Loading imports this file, and none of the compiler."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from nox.errors import DeviceError
from nox.runtime import cache
from nox.runtime.cpu import native
from nox.runtime.executable import Binary
from nox.runtime.listing import KernelInfo
from nox.runtime.stored import Built, Source


class CKernel(Struct, frozen=True):
    name: str
    source: Source
    ops: tuple[str, ...]


class Library(Struct, frozen=True):
    """The kernels for one architecture. Each piece of source is compiled behind its prelude."""

    name: str
    features: tuple[str, ...]  # that the CPU must have
    flags: tuple[str, ...]
    prelude: Source
    library: Built  # empty if the compiler builds for another kind of machine


class CBinary(Binary, frozen=True):
    architectures: Annotated[list[Library], Meta(min_length=1)]  # best first
    kernels: list[CKernel]
    runs: Source  # the entry points
    tiles: Source | None  # the matmul microkernels, which may fuse multiplies and adds
    needs_same_system = True

    def load(self, threads: int | None) -> native.Native:
        lacking = {each.name: sorted({*each.features} - native.cpu_features()) for each in self.architectures}
        for each in self.architectures:
            if not lacking[each.name]:
                if not each.library.content:
                    raise DeviceError(
                        f"the module was compiled with a C compiler that cannot build for {each.name}; "
                        "save it, and load it here with rebuild=True"
                    )
                return native.Native(cache.load_library(each.library.content), threads)
        raise DeviceError(f"this CPU lacks what the module was built for: {lacking}; compile it for this machine")

    def listing(self, module_source: str) -> list[KernelInfo]:
        return [KernelInfo(kernel.name, kernel.source.content, kernel.ops) for kernel in self.kernels]

    def built(self, module_source: str) -> tuple[CBinary, int]:
        from nox.codegen.c.toolchain import build_sources, can_build

        kernels, libraries, compilations = [_located(kernel.source) for kernel in self.kernels], [], 0
        for each in self.architectures:
            texts = _located(each.prelude), kernels, _located(self.runs), self._microkernels()
            features = (native.machine(),) if each.name == "portable" else each.features
            image, is_new = build_sources(*texts, each.flags) if can_build(features) else (b"", False)
            libraries.append(replace(each, features=features, library=Built(each.library.path, image)))
            compilations += len(kernels) if is_new else 0
        return replace(self, architectures=libraries), compilations

    def _microkernels(self) -> list[str]:
        """Their units. A text that was edited, or that another release wrote, is one unit."""
        from nox.codegen.c import microkernels

        kernels = [kernel.source.content for kernel in self.kernels]
        if self.tiles and self.tiles.content != microkernels.source(kernels):
            return [_located(self.tiles)]
        return microkernels.units(kernels)


BINARY = CBinary


def _located(source: Source) -> str:
    """The compiler's messages then name the file and the line that the user sees."""
    return f'\n#line 1 "{source.path.partition("/")[2]}"\n{source.content}\n'
