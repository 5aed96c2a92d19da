"""A stand-in for libcuda, underneath the real cuda-bindings, so that it sees each call as a driver would: in C.

It holds every launch against the kernel's PTX entry, and then runs the kernel's source in Triton's interpreter on the
bytes that it was handed. "Device" memory is host memory, and work is done at once unless its stream is being captured.
A handle that has been freed is an error to use, and a capture breaks as a real one does.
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
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # capture modes
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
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
    "cuCtxPushCurrent": (P,),
    "cuCtxPopCurrent": (OUT,),
    "cuThreadExchangeStreamCaptureMode": (INT_OUT,),
    "cuModuleUnload": (P,),
    "cuModuleLoadData": (OUT, P),
    "cuModuleGetFunction": (OUT, P, C.c_char_p),
    "cuFuncSetAttribute": (P, I, I),
    "cuLaunchKernel": (P, U, U, U, U, U, U, U, P, P, P),
    "cuStreamCreate": (OUT, U),
    "cuStreamIsCapturing": (P, INT_OUT),
    "cuStreamBeginCapture": (P, I),
    "cuStreamEndCapture": (P, OUT),
    "cuGraphCreate": (OUT, U),
    "cuGraphAddKernelNode": (OUT, P, OUT, C.c_size_t, C.POINTER(NodeParams)),
    "cuGraphAddChildGraphNode": (OUT, P, OUT, C.c_size_t, P),
    "cuGraphInstantiateWithFlags": (OUT, P, C.c_uint64),
    "cuGraphDestroy": (P,),
    "cuGraphExecDestroy": (P,),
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
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    nodes: dict = field(default_factory=dict)  # from a handle to its work, in order
    is_broken: bool = False


class Thread(threading.local):
    def __init__(self):
        self.device, self.pushed, self.mode = None, [], GLOBAL


class Driver:
    current = None  # the one that answers

    def __init__(self, shared_bytes):
        self.shared_bytes = shared_bytes
        self.images, self.functions, self.captures, self.stream_devices = {}, {}, {}, {}
        self.graphs, self.executables = {}, {}
        self.log, self.errors = [], []
        self.thread = Thread()
        self.handles = itertools.count(0x7F00_0000_1000, 0x100)
        self.executes, self.is_busy = True, False  # while it is busy, no event has passed
        self.failing = {}  # from a function's name to the status that it gives
        self.meanwhile = lambda: None  # comes before each piece of work is captured or made a node
        self.clock, self.cost = 0.0, lambda work: 1.0
        _install()
        Driver.current = self

    def count(self, what):
        return sum(entry[0] == what for entry in self.log)

    def submit(self, stream, work):
        """Gives the status."""
        if capture := self.captures.get(stream):
            self.meanwhile()
            capture.nodes[next(self.handles)] = work
            return CAPTURE_INVALIDATED if capture.is_broken else 0
        work()
        return 0

    def break_captures(self, captures):
        for capture in captures:
            capture.is_broken = True
        return CAPTURE_UNSUPPORTED if captures else 0

    def unsafe_call(self):
        """Gives the status of a call that the driver's documentation counts as potentially unsafe during a capture."""
        own, mode = threading.get_ident(), self.thread.mode
        strict = [each for each in self.captures.values() if RELAXED not in (each.mode, mode)]
        return self.break_captures([each for each in strict if each.thread == own or each.mode == mode == GLOBAL])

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

    def cuCtxPushCurrent(self, context):
        self.thread.pushed.append(self.thread.device)
        self.cuCtxSetCurrent(context)

    def cuCtxPopCurrent(self, out):
        self.thread.device = self.thread.pushed.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.mode, mode[0] = mode[0], self.thread.mode

    def cuModuleUnload(self, module):
        assert self.functions.pop(module).device == self.thread.device and not self.is_busy
        return self.unsafe_call()

    def cuModuleLoadData(self, out, image):
        alike = (each for each in self.images if C.string_at(image, 64) == each[:64])  # the header holds the size
        (found,) = (each for each in alike if C.string_at(image, len(each)) == each)
        out[0] = handle = next(self.handles)
        self.functions[handle] = Function(*self.images[found], self.thread.device)
        return self.unsafe_call()

    def cuModuleGetFunction(self, out, module, name):
        assert f".entry {name.decode()}(" in self.functions[module].built.ptx
        out[0] = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES and value <= self.shared_bytes
        self.functions[function].shared_limit = value

    def cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, params, extra):
        function, stream = self.functions[handle], 0 if stream == STREAM_LEGACY else stream
        assert function.device == self.thread.device == self.stream_devices.get(stream, function.device)
        self.log.append(("capture" if stream in self.captures else "launch", stream))
        return self.submit(stream, self._work(function, (gx, gy, gz), (bx, by, bz), shared, params, extra))

    def cuStreamCreate(self, out, flags):
        assert flags == STREAM_NON_BLOCKING
        out[0] = next(self.handles)
        self.stream_devices[out[0]] = self.thread.device

    def cuStreamIsCapturing(self, stream, out):
        out[0] = stream in self.captures

    def cuStreamBeginCapture(self, stream, mode):
        assert stream in self.stream_devices and stream not in self.captures
        self.log.append(("begin capture", stream))
        self.captures[stream] = Capture(mode)

    def cuStreamEndCapture(self, stream, out):
        capture = self.captures.pop(stream)
        if capture.is_broken:
            return CAPTURE_INVALIDATED
        out[0] = next(self.handles)
        self.graphs[out[0]] = capture.nodes

    def cuGraphCreate(self, out, flags):
        assert flags == 0
        out[0] = next(self.handles)
        self.graphs[out[0]] = {}

    def cuGraphAddKernelNode(self, out, graph, after, count, pointer):
        given = pointer[0]
        function = self.functions[given.func]
        assert function.device == self.thread.device
        work = self._work(function, tuple(given.grid), tuple(given.block), given.shared, given.params, given.extra)
        self._add_node(out, graph, after[:count], work)

    def cuGraphAddChildGraphNode(self, out, graph, after, count, child):
        (work,) = self.graphs[child].values()
        self._add_node(out, graph, after[:count], work)

    def _add_node(self, out, graph, after, work):
        self.meanwhile()
        assert after == list(self.graphs[graph])[-1:], "nodes that do not wait for each other run at once"
        out[0] = next(self.handles)
        self.graphs[graph][out[0]] = work

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        assert flags == 0
        self.log.append(("instantiate", graph))
        out[0] = next(self.handles)
        self.executables[out[0]] = dict(self.graphs[graph])
        return self.unsafe_call()

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]
        return self.unsafe_call()

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]
        return self.unsafe_call()

    def cuGraphExecKernelNodeSetParams(self, executable, node, pointer):
        assert any(node in nodes for nodes in self.graphs.values()), "the node's graph has been destroyed"
        nodes, given = self.executables[executable], pointer[0]
        function = self.functions[given.func]
        assert nodes[node].function is function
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
        entry = ptx.split(".entry")[1].partition(")")[
            0
        ]  # functions of libdevice may follow, with parameters of their own
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[ubs](\d+) ", entry)]
        places = (P * len(widths)).from_address(table)
        values = [int.from_bytes(C.string_at(at, n), "little", signed=True) for at, n in zip(places, widths)]
        assert len(values) > len(declared) and not any(values[len(declared) :]), "the hidden pointers must be null"
        assert all(value % parameter.divisibility == 0 for value, parameter in zip(values, declared))

        def work():
            assert any(function is each for each in self.functions.values()), "the cubin has been unloaded"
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


@cache
def _install():
    """Loads a library named libcuda.so.1, which cuda-bindings then finds, and answers its requests for functions."""

    def exported(name):
        def function(*arguments):
            try:
                return Driver.current.failing.get(name) or getattr(Driver.current, name)(*arguments) or 0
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
