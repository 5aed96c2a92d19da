"""Builds generated C under AddressSanitizer and UBSan, with each buffer in an allocation of its own.

The host code knows only the arena, so each launch gets copies: exactly as large as this call's dims make the buffer,
or as large as planned where its size is still to be decided.
"""

import functools
import subprocess
from unittest import mock

import nox
from nox import symbolic as S
from nox.codegen.c import toolchain
from nox.codegen.host.c import CPrinter
from nox.runtime import program as P
from nox.runtime.cpu.native import machine

# Without optimisation every access in the source is made, and the build is quickest.
_FLAGS = ("-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_COPYING = """
int posix_memalign(void **, __SIZE_TYPE__, __SIZE_TYPE__);
void __asan_poison_memory_region(const volatile void *, __SIZE_TYPE__);

static __attribute__((unused)) NOX_ONCE void *nox_isolate(const void *home, int64_t bytes) {
    void *own;
#pragma omp single copyprivate(own)
    {
        if (posix_memalign(&own, 64, nox_max(bytes, 1))) __builtin_abort();
        if (bytes > 0) __builtin_memcpy(own, home, bytes);
        else __asan_poison_memory_region(own, 1);
    }
    return own;
}

static __attribute__((unused)) NOX_ONCE void nox_put_back(void *own, void *home, int64_t bytes) {
#pragma omp barrier
#pragma omp single
    {
        if (bytes > 0) __builtin_memcpy(home, own, bytes);
        __builtin_free(own);
    }
}
"""


@functools.cache
def environment():
    """What a process needs at its start in order to load such code, or None if the compiler has no such runtime."""

    def find(name):
        command = [*toolchain.find_compiler(), f"-print-file-name={name}"]
        path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        return None if path == name else path

    runtimes = (
        [clang] if (clang := find(f"libclang_rt.asan-{machine()}.so")) else [*map(find, ["libasan.so", "libubsan.so"])]
    )
    if None in runtimes:
        return None
    # The runtime looks for C++'s `throw` at once, and torch would bring it only later.
    options = "detect_leaks=0:redzone=128:malloc_context_size=0:quarantine_size_mb=16"
    return {"LD_PRELOAD": " ".join([*runtimes, "libstdc++.so.6"]), "ASAN_OPTIONS": options}


def compile(graph, **options):
    """`nox.compile`, in a process that was started with `environment()`."""
    flags_for, prelude = toolchain.flags_for, toolchain.prelude
    with (
        mock.patch("nox.codegen.c.target.CPrinter", _Isolating),
        mock.patch.object(P, "needs", lambda run, needs=P.needs: [*needs(run), *_sizing_symbols(run)]),
        mock.patch.object(toolchain, "flags_for", lambda *arguments: (*flags_for(*arguments), *_FLAGS)),
        mock.patch.object(toolchain, "_FRAME_BYTES", 1 << 20),  # unoptimised, every inlined vector has its own place
        mock.patch.object(toolchain, "prelude", lambda *arguments: prelude(*arguments) + _COPYING),
    ):
        return nox.compile(graph, **{**options, "debug": False})  # which would turn a stray access aside


def _sizing_symbols(run):
    """The frame must also hold what the sizes of the copies depend on."""
    buffers = [buffer for step in run.steps for buffer in step.buffers]
    return [s for b in buffers for s in S.ordered(S.symbols(b.numel)) if s.kind == "dim" or b.is_argument]


class _Isolating(CPrinter):
    def dispatch(self, step, addresses):
        homes = dict(zip(step.buffers, addresses))
        copies = {buffer: f"own{i}" for i, buffer in enumerate(homes)}
        sizes = {buffer: self.dim(self._size_bytes(step, buffer)) for buffer in homes}
        kept = {buffer: 0 if buffer.kind in ("input", "weight") else size for buffer, size in sizes.items()}
        return [
            "{",
            *(f"void *const {copies[b]} = nox_isolate({homes[b]}, {sizes[b]});" for b in homes),
            *super().dispatch(step, [copies[buffer] for buffer in step.buffers]),
            *(f"nox_put_back({copies[b]}, {homes[b]}, {kept[b]});" for b in homes),
            "}",
        ]

    def _size_bytes(self, step, buffer):
        """A count that was read from data stays as it is, but the extent of a carry or state changes under a buffer."""
        fetched = {each.symbol for each in self.program.steps() if isinstance(each, P.Fetch)}
        settled = fetched & set(S.symbols(*step.dims))
        is_known = buffer.kind != "state" and all(s.kind == "dim" or s in settled for s in S.symbols(buffer.numel))
        return buffer.size_bytes if is_known or buffer.is_argument else buffer.planned_bytes
