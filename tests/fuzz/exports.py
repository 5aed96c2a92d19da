"""Exports a graph, builds it with its own Makefile, and calls it through the C API.

Each block of memory has exactly the size that the API asks for, and holds rubbish at first.
"""

import ctypes
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

import nox
from nox.codegen.c.binary import CBinary
from nox.runtime import cache
from tests.guard_pages import between_guard_pages

STRICT = "-Wall -Wextra -Werror"
_SANITIZERS = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
_ADDITIONS = """
#include <string.h>
#include "fuzz.h"
size_t arena_bytes(int threads) { return FUZZ_ARENA_BYTES_FOR(threads); }
int most_rank(void) { return FUZZ_MAX_RANK; }
"""
_REVERSE_AXES = """
int FUNCTION(const fuzz_view *in, const fuzz_view *out, void *user) {
    int64_t count = 1;
    for (int axis = 0; axis < in->rank; axis++) count *= in->shape[axis];
    for (int64_t i = 0; i < count; i++) {
        int64_t from = 0, to = 0, left = i;
        for (int axis = 0; axis < in->rank; left /= in->shape[axis++]) {
            from += left % in->shape[axis] * in->strides[axis];
            to += left % in->shape[axis] * out->strides[in->rank - 1 - axis];
        }
        memcpy((char *)out->data + to * ITEMSIZE, (const char *)in->data + from * ITEMSIZE, ITEMSIZE);
    }
    return user != NULL;
}
"""


class Export:
    """With `is_sanitized`, the process must have been started with `sanitizers.environment()`."""

    def __init__(self, graph, options, is_sanitized, is_optimised):
        self._is_sanitized, threads = is_sanitized, options.get("threads", 1)
        self._turn = 1  # the weights and the arena end at a guard page
        with mock.patch.object(CBinary, "built", lambda self, _: (self, 0)), mock.patch("nox.module.module.Instance"):
            module = nox.compile(graph, **{**options, "debug": False})  # only its sources are needed
        self._executable = module.compiled.executable
        flags = f"{STRICT} {_SANITIZERS if is_sanitized else '' if is_optimised else '-O1'}"
        with tempfile.TemporaryDirectory(prefix="nox export ") as name:
            folder = module.export_c(name, "fuzz")
            self._most_bytes = list(map(int, re.findall(r"FUZZ_OUT_\w+_BYTES (\d+)", (folder / "fuzz.h").read_text())))
            self._library = library = ctypes.CDLL(_build(folder, flags, threads > 1))
            weights = torch.frombuffer(bytearray((folder / "weights.bin").read_bytes()), dtype=torch.uint8)
        library.fuzz_message.restype = ctypes.c_char_p
        library.arena_bytes.restype = library.fuzz_instance_bytes.restype = ctypes.c_size_t
        data, shape = ("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * library.most_rank())
        self._input = type("Input", (ctypes.Structure,), {"_fields_": [data, shape]})
        self._output = type("Output", (ctypes.Structure,), {"_fields_": [data, ("bytes", ctypes.c_size_t), shape]})
        self._instance = self._rubbish(library.fuzz_instance_bytes())
        self._memory = self._placed(weights), self._rubbish(library.arena_bytes(threads))
        self._call("init", *(x for each in self._memory for x in (_address(each), ctypes.c_size_t(len(each)))), threads)

    def run(self, given, turn):
        """The outputs and the state, by name."""
        signature, self._turn = self._executable.signature, turn
        tensors = [self._placed(given[spec.name]) for spec in signature.inputs]
        inputs = (self._input * len(tensors))(*((x.data_ptr(), tuple(x.shape)) for x in tensors))
        outputs = (self._output * len(signature.outputs))()
        self._call("size_outputs", inputs, outputs)
        assert all(each.bytes <= most for each, most in zip(outputs, self._most_bytes, strict=True))
        blocks = [self._rubbish(each.bytes) for each in outputs]
        for each, block in zip(outputs, blocks):
            each.data, each.shape[:] = block.data_ptr(), [-7] * len(each.shape)
        self._call("call", inputs, outputs)
        found = {
            spec.name: _typed(block, spec.dtype, each.shape[: len(spec.dims)])
            for spec, each, block in zip(signature.outputs, outputs, blocks)
        }
        return found | {spec.name: self._state(index, spec) for index, spec in enumerate(signature.state)}

    def _state(self, index, spec):
        slot, value, arena = self._executable.state_slots[index], self._input(), self._memory[1]
        self._call("get_state", index, ctypes.byref(value))
        stored = _typed(arena[value.data - arena.data_ptr() :], slot.dtype or spec.dtype, value.shape[: len(spec.dims)])
        if self._turn % 3 == 0:  # as a caller does who saves the state and takes it up again
            copy = self._placed(stored)
            arena[value.data - arena.data_ptr() :][: slot.size_bytes] = 0x7B
            self._call("set_state", index, ctypes.byref(self._input(copy.data_ptr(), value.shape)))
        return stored.movedim(0, slot.growing_axis) if slot.growing_axis else stored

    def _call(self, function, *arguments):
        if getattr(self._library, f"fuzz_{function}")(_address(self._instance), *arguments):
            raise RuntimeError(f"fuzz_{function}: {self._library.fuzz_message(_address(self._instance)).decode()}")

    def _placed(self, data):
        """The sanitizer guards both ends of an allocation. A page guards one, so they take turns."""
        if self._is_sanitized:
            return data.clone(memory_format=torch.contiguous_format)
        return between_guard_pages(data, self._turn % 2)

    def _rubbish(self, size_bytes):
        return self._placed(torch.full((size_bytes,), 0x7B, dtype=torch.uint8))


def _address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def _typed(block, dtype, shape):
    """A copy of the start of a block."""
    copy = torch.empty(shape, dtype=dtype.torch)
    copy.view(-1).view(torch.uint8).copy_(block[: math.prod(shape) * dtype.itemsize])
    return copy


def _build(folder, flags, has_openmp):
    """The microkernels take longest, and are the same for most graphs, so their objects are kept."""
    ops = re.findall(r"inputs\[0\]: (\w+)\[.*?\nint (\w+)\(", (folder / "fuzz.h").read_text(), re.DOTALL)
    functions = [
        _REVERSE_AXES.replace("FUNCTION", name).replace("ITEMSIZE", str(nox.DataType(dtype).itemsize))
        for dtype, name in ops
    ]
    (folder / "ours.c").write_text("".join([_ADDITIONS, *functions]))
    settings = [f"CFLAGS={flags}", f"OPENMP={int(has_openmp)}", "OPS=ours.c" if ops else "LDLIBS=ours.c"]
    shared = [each.read_text() for each in (folder / "fuzz_prelude.h", *sorted(folder.glob("fuzz_tiles*.h")))]
    keys = {
        each.with_suffix(".o"): f"fuzz_{cache.key_of(os.getenv('CC', ''), flags, each.read_text(), *shared)}"
        for each in folder.glob("fuzz_tiles_*.c")
    }
    for path, key in keys.items():
        if (content := cache.read(key)) is not None:
            path.write_bytes(content)
            settings.append(f"--assume-old={path.name}")
    command = ["make", "-s", "-C", folder, *settings, "libfuzz.so"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"make failed: {done.stderr[:2000]}")
    for path in filter(Path.exists, keys):
        cache.write(keys[path], path.read_bytes())
    return folder / "libfuzz.so"
