"""A stand-in for libcuda, underneath the real cuda-bindings, so that it sees each call as a driver would: in C.

It holds every launch against the kernel's PTX entry, and then runs the kernel's source in Triton's interpreter on the
bytes that it was handed. "Device" memory is host memory, and work is done at once unless its stream is being captured.
"""

import ctypes as C
import itertools
import re
import runpy
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

from nox.codegen.triton.spec import IMPORTS
from nox.runtime import cache as disk

SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, void *status) {
    *function = resolve(name);
    return *function ? 0 : 500;
}
"""
P, U, I = C.c_void_p, C.c_uint, C.c_int  # noqa: E741
OUT = C.POINTER(C.c_uint64)
INT_OUT = C.POINTER(I)
MAX_DYNAMIC_SHARED_SIZE_BYTES, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, STREAM_NON_BLOCKING, STREAM_LEGACY = 8, 97, 1, 1
POINTEES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "i1": torch.bool,
}
POINTEES |= {f"{s[0]}{n}": getattr(torch, f"{s}{n}") for s in ("int", "uint") for n in (8, 16, 32, 64)}


class NodeParams(C.Structure):
    _fields_ = (("func", P), ("grid", U * 3), ("block", U * 3), ("shared", U), ("params", P), ("extra", P))


PROTOTYPES = {
    "cuInit": (U,),
    "cuDeviceGet": (INT_OUT, I),
    "cuDeviceGetAttribute": (INT_OUT, I, I),
    "cuDevicePrimaryCtxRetain": (OUT, I),
    "cuCtxSetCurrent": (P,),
    "cuModuleLoadData": (OUT, P),
    "cuModuleGetFunction": (OUT, P, C.c_char_p),
    "cuFuncSetAttribute": (P, I, I),
    "cuLaunchKernel": (P, U, U, U, U, U, U, U, P, P, P),
    "cuStreamCreate": (OUT, U),
    "cuStreamIsCapturing": (P, INT_OUT),
    "cuStreamGetCaptureInfo": (P, INT_OUT, OUT, OUT, OUT, OUT, OUT),
    "cuGraphExecKernelNodeSetParams": (P, P, C.POINTER(NodeParams)),
    "cuGraphLaunch": (P, P),
}


@dataclass
class Function:
    printed: object
    built: object
    device: int
    shared_limit: int = 48 * 1024


@dataclass
class Capture:
    stream: int
    nodes: dict = field(default_factory=dict)  # from a handle to its work, in order
    last: C.c_uint64 = field(default_factory=C.c_uint64)


class Driver:
    current = None  # the one that answers

    def __init__(self, shared_bytes):
        self.shared_bytes = shared_bytes
        self.images, self.functions, self.captures, self.executables, self.stream_devices = {}, {}, {}, {}, {}
        self.log, self.errors = [], []
        self.thread = threading.local()
        self.handles = itertools.count(0x7F00_0000_1000, 0x100)
        self.executes, self.failing = True, None
        self.clock, self.cost = 0.0, lambda work: 1.0
        _install()
        Driver.current = self

    def count(self, what):
        return sum(entry[0] == what for entry in self.log)

    def submit(self, stream, work):
        if capture := self.captures.get(stream):
            capture.last.value = next(self.handles)
            capture.nodes[capture.last.value] = work
        else:
            work()

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    def cuDeviceGetAttribute(self, out, attribute, device):
        assert attribute == MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        out[0] = self.shared_bytes

    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = 0x1000 + device

    def cuCtxSetCurrent(self, context):
        self.thread.device = context - 0x1000

    def cuModuleLoadData(self, out, image):
        alike = (each for each in self.images if C.string_at(image, 64) == each[:64])  # the header holds the size
        (found,) = (each for each in alike if C.string_at(image, len(each)) == each)
        out[0] = handle = next(self.handles)
        self.functions[handle] = Function(*self.images[found], self.thread.device)

    def cuModuleGetFunction(self, out, module, name):
        assert f".entry {name.decode()}(" in self.functions[module].built.ptx
        out[0] = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES and value <= self.shared_bytes
        self.functions[function].shared_limit = value

    def cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, params, extra):
        function, stream = self.functions[handle], 0 if stream == STREAM_LEGACY else stream
        if self.failing and (status := self.failing(stream)):
            return status
        assert function.device == self.thread.device == self.stream_devices.get(stream, function.device)
        self.log.append(("capture" if stream in self.captures else "launch", stream))
        self.submit(stream, self._work(function, (gx, gy, gz), (bx, by, bz), shared, params, extra))

    def cuStreamCreate(self, out, flags):
        assert flags == STREAM_NON_BLOCKING
        out[0] = next(self.handles)
        self.stream_devices[out[0]] = self.thread.device

    def cuStreamIsCapturing(self, stream, out):
        out[0] = stream in self.captures

    def cuStreamGetCaptureInfo(self, stream, status, serial, graph, dependencies, edges, count):
        capture = self.captures[stream]
        status[0], serial[0], graph[0], dependencies[0] = 1, 1, 1, C.addressof(capture.last)
        if _bindings_major() < 13:  # no edge data yet, so the count comes one place earlier
            edges[0] = 1
        else:
            edges[0], count[0] = C.addressof(capture.last), 1

    def cuGraphExecKernelNodeSetParams(self, executable, node, pointer):
        nodes, given = self.executables[executable], pointer[0]
        function = self.functions[given.func]
        assert nodes[node].function is function and nodes[node].grid == tuple(given.grid)
        self.log.append(("update", node))
        nodes[node] = self._work(
            function, tuple(given.grid), tuple(given.block), given.shared, given.params, given.extra
        )

    def cuGraphLaunch(self, executable, stream):
        assert stream not in self.captures
        self.log.append(("replay", 0 if stream == STREAM_LEGACY else stream))
        for work in self.executables[executable].values():
            self.clock += self.cost(work)
            work()

    def _work(self, function, grid, block, shared, table, extra):
        """Copies the parameters, as many and as wide as the PTX says, and gives what runs the kernel on them."""
        ptx, declared = function.built.ptx, function.printed.parameters
        assert not extra and 0 < grid[0] < 2**31 and all(0 < n < 2**16 for n in grid[1:])
        assert block == (int(re.search(r"\.reqntid (\d+)", ptx)[1]), 1, 1)
        assert function.built.cubin.shared_bytes <= shared <= function.shared_limit
        widths = [
            int(bits) // 8 for bits in re.findall(r"\.param \.[ubs](\d+) [^\n]*_param_\d+,?\n", ptx.split(".entry")[1])
        ]
        places = (P * len(widths)).from_address(table)
        values = [int.from_bytes(C.string_at(at, n), "little", signed=True) for at, n in zip(places, widths)]
        assert len(values) > len(declared) and not any(values[len(declared) :]), "the hidden pointers must be null"
        assert all(value % parameter.divisibility == 0 for value, parameter in zip(values, declared))

        def work():
            if self.executes:
                arguments = [_pointer(v, p.type[1:]) if p.type[0] == "*" else v for v, p in zip(values, declared)]
                with np.errstate(all="ignore"):
                    _interpreted(function.printed.source, function.printed.name)[grid](*arguments)

        work.function, work.grid = function, grid
        return work


def _pointer(address, pointee):
    dtype = POINTEES[pointee]
    if not address:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((C.c_char * dtype.itemsize).from_address(address), dtype=dtype)


@cache
def _interpreted(source, name):
    text = "\n".join([*IMPORTS, source])
    return runpy.run_path(disk.source_file(f"nox_{disk.key_of(text)}.py", text))[name]


def _bindings_major():
    from cuda import bindings

    return int(bindings.__version__.split(".")[0])


@cache
def _install():
    """Loads a library named libcuda.so.1, which cuda-bindings then finds, and answers its requests for functions."""

    def exported(name):
        def function(*arguments):
            try:
                return getattr(Driver.current, name)(*arguments) or 0
            except BaseException as error:  # nothing can be raised through C
                Driver.current.errors.append(error)
                return 1

        return C.CFUNCTYPE(I, *PROTOTYPES[name])(function)

    functions = {name.encode(): exported(name) for name in PROTOTYPES}
    resolve = C.CFUNCTYPE(P, C.c_char_p)(lambda name: C.cast(functions[name], P).value if name in functions else None)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(command, input=SHIM.encode(), check=True)
        library = C.CDLL(f"{folder}/libcuda.so.1")
    P.in_dll(library, "resolve").value = C.cast(resolve, P).value
    return library, functions, resolve
