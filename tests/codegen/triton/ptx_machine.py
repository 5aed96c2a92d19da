"""Runs the PTX that Triton builds for sm_80, on the CPU. Unlike the interpreter, it shows what the compiler made of a
kernel, and what the threads of one program do to each other.

Each warp runs alone from barrier to barrier. Registers and shared memory start as rubbish. An access that is misaligned
or outside the launch's tensors fails, and so does a warp that touches what another has written since the last barrier.
An atomic that orders memory speaks for the whole program, so barriers must part it from other warps' accesses.

As a script it checks the cases that are named, or all of them, which takes a few minutes. The tests give it only a
few kernels, so run it whole after a change to a printer or an upgrade of Triton.

It stops at PTX, and lacks the tensor-core instructions of sm_90 and later. The rounding of tensor cores and of
approximate instructions is known only from NVIDIA's and Triton's descriptions.
"""

import ctypes
import re
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

from nox.codegen.triton.build import build_cubins
from nox.codegen.triton.target import TritonTarget
from nox.runtime.triton_device import Device
from tests.codegen.triton.attention_cases import ATTENTION
from tests.codegen.triton.cases import CASES
from tests.codegen.triton.conv_cases import CONVS
from tests.codegen.triton.fused_cases import FUSED
from tests.codegen.triton.long_row_cases import LONG_ROWS
from tests.codegen.triton.mask_cases import MASKS
from tests.codegen.triton.matmul_cases import MATMULS
from tests.codegen.triton.ptx_arithmetic import TYPE, bits_of, compute, decode, encode
from tests.codegen.triton.quantised_cases import QUANTISED
from tests.codegen.triton.tables import reading_tables

LANES = np.arange(32)
RUBBISH = np.full(32, 0x7FF97FD37FF97FD3, np.uint64)  # a NaN in every float type
_ORDERING = np.empty(0, np.int64)  # stands for the addresses of an atomic that orders memory


@contextmanager
def emulated():
    """Within it, `backend="triton"` on the CPU builds the kernels that a GPU would get, and runs their PTX."""

    real = TritonTarget.__init__

    def initialise(target, *arguments):
        real(target, *arguments)
        target.settings = replace(target.settings, interpreted=False)

    def build(target, program):
        built = build_cubins([(kernel, target.settings.gpus[0]) for kernel in target._kernels.values()])
        return _Machine({each.cubin.name: PtxKernel(each) for each in built}), 0

    with (
        mock.patch.multiple(TritonTarget, __init__=initialise, build=build),
        mock.patch("nox.runtime.arguments.alignment_bytes", return_value=16),
        mock.patch("nox.runtime.instance.alignment_bytes", return_value=16),
    ):
        yield


class _Machine(Device):
    def __init__(self, kernels):
        super().__init__("cpu", {})
        self.kernels = kernels

    def load(self, threads):
        return self

    def launcher(self, kernel):
        return self.kernels[kernel.fn.__name__].launch


@dataclass
class _Instruction:
    text: str
    guard: str | None
    op: str
    options: list[str]
    kinds: list[str]
    operands: list[list[str]]  # the registers of a vector, or the terms of an address

    @classmethod
    def parse(cls, text):
        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
        op, *words = re.sub(r"::\w+", "", name).split(".")
        kinds = [word for word in words if TYPE.fullmatch(word)]
        operands = [re.findall(r"[-!%$\w.]+", each) for each in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)]
        return cls(text, guard, op, [word for word in words if word not in kinds], kinds, operands)


class PtxKernel:
    def __init__(self, built):
        self.cubin, ptx = built.cubin, re.sub(r"//.*|\.loc\s.*", "", built.ptx)
        tables = re.findall(r"\.global \.align \d+ \.b8 (\S+)\[(\d+)\] = \{(.*?)\}", ptx)
        self.tables = {
            name: np.frombuffer(bytes(map(int, data.split(","))).ljust(int(size), b"\0"), np.uint8)
            for name, size, data in tables
        }
        body = ptx[ptx.index(".entry") :].partition("{")[2].partition("\n}")[0]
        self.code, self.labels = [], {}
        for statement in body.split(";"):
            head, text = re.fullmatch(r"((?:[\s{}]|[$\w]+:\s)*)(.*)", statement + " ", re.DOTALL).groups()
            self.labels |= dict.fromkeys(re.findall(r"[$\w]+", head), len(self.code))
            if text and text[0] != ".":
                self.code.append(_Instruction.parse(text.strip()))
        waits = [each.op == "bar" or "sync" in each.options for each in self.code]
        self.turns = np.arange(len(waits) + 1) + len(waits) * np.array([*waits, True])  # the lowest goes first

    def launch(self, grid, *arguments):
        tensors = [x for x in arguments if hasattr(x, "data_ptr")]
        spans = [(x.data_ptr(), x.nbytes) for x in tensors] + [(x.ctypes.data, x.size) for x in self.tables.values()]
        values = [x.data_ptr() if hasattr(x, "data_ptr") else x for x in arguments] + [0] * self.cubin.hidden_pointers
        names = {f"{self.cubin.name}_param_{i}": value for i, value in enumerate(values)}
        names |= {name: table.ctypes.data for name, table in self.tables.items()} | {"global_smem": 0}
        for program in reversed(range(grid[0])):
            shared, touched = np.full(self.cubin.shared_bytes, 0xFF, np.uint8), []
            warps = range(0, self.cubin.threads, 32)
            running = [_Warp(self, {**names, "%ctaid.x": program}, n, spans, shared, touched).run() for n in warps]
            while running:
                with np.errstate(all="ignore"):
                    running = [warp for warp in running if next(warp, False)]
                self._require_no_race(touched)
                touched.clear()

    def _require_no_race(self, touched):
        for first in (first for first, _, addresses in touched if addresses is _ORDERING):
            assert all(other == first for other, *_ in touched), f"the warps of {self.cubin.name} race with an atomic"
        written = defaultdict(set)
        for first, is_written, addresses in touched:
            if is_written:
                written[first].update(addresses.tolist())
        for first, _, addresses in touched if written else ():
            is_alone = all(own.isdisjoint(addresses.tolist()) for other, own in written.items() if other != first)
            assert is_alone, f"the warps of {self.cubin.name} race"


class _Warp:
    def __init__(self, kernel, names, first, spans, shared, touched):
        self.kernel, self.first, self.spans, self.shared, self.touched = kernel, first, spans, shared, touched
        self.registers = defaultdict(lambda: RUBBISH, {"%tid.x": np.uint64(first + LANES), "%laneid": np.uint64(LANES)})
        self.registers |= {name: np.full(32, value % 2**64, np.uint64) for name, value in names.items()}

    def run(self):
        """Yields at each barrier. Lanes that have branched apart meet at the next instruction that needs them all."""
        places, code, turns = np.zeros(32, int), self.kernel.code, self.kernel.turns
        while (place := places[turns[places].argmin()]) < len(code):
            each, self.active = code[place], places == place
            places += self.active
            if each.guard:
                self.active &= self.read(each.guard) != 0
            if each.op in ("bra", "ret"):
                places[self.active] = self.kernel.labels[each.operands[0][0]] if each.operands else len(code)
            elif each.op == "bar" and "warp" not in each.options:
                yield True
            elif each.op != "bar" and self.active.any():
                try:
                    getattr(self, f"_{each.op}", self._compute)(each)
                except KeyError as error:
                    raise NotImplementedError(each.text) from error

    def read(self, name):
        if name[0] == "!":
            return np.uint64(self.read(name[1:]) == 0)
        if name[0] in "-0123456789" and name not in self.registers:
            number = int(name[2:], 16) if name[:2] in ("0f", "0F", "0d", "0D") else int(name.rstrip("U"), 0)
            self.registers[name] = np.full(32, number % 2**64, np.uint64)
        return self.registers[name]

    def write(self, names, values):
        for name, value in zip(names, values, strict=True):
            self.registers[name] = np.where(self.active, value, self.registers[name])

    def _compute(self, each):
        targets, *sources = each.operands
        result = compute(each.op, each.options, each.kinds, [self.read(name) for (name,) in sources])
        self.write(targets, [result] if len(targets) == 1 else [result & 1, result >> 1])

    def _mov(self, each):
        (targets, sources), bits = each.operands, bits_of(each.kinds[0])
        width, step = bits // len(sources), bits // len(targets)
        whole = sum((self.read(name) & (2**width - 1)) << width * i for i, name in enumerate(sources))
        self.write(targets, [whole >> step * i for i in range(len(targets))])

    def _bytes(self, each, address, size, is_written=False, active=None):
        """A piece of memory, and the places in it of `size` bytes for each active lane."""
        if not {"global", "shared"} & set(each.options):  # the calls and the stack of libdevice's slow paths
            raise NotImplementedError(each.text)
        starts = sum(map(self.read, address))[self.active if active is None else active]
        is_shared = "shared" in each.options and (each.op != "cp" or is_written)
        starts = (starts & 0xFFFFFFFF if is_shared else starts).astype(np.int64)
        assert not (starts % size).any(), f"misaligned in {self.kernel.cubin.name}: {each.text}"
        places = starts[:, None] + np.arange(size)
        if is_shared or not starts.size:
            return self.shared, places
        low, high = int(starts.min()), int(starts.max()) + size
        is_inside = any(start <= low and high <= start + count for start, count in self.spans)
        assert is_inside, f"out of bounds in {self.kernel.cubin.name}: {each.text}"
        if each.op not in ("atom", "red"):
            self.touched.append((self.first, is_written, places.ravel()))
        return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8), places - low

    def _ld(self, each):
        (targets, address), size = each.operands, bits_of(each.kinds[0]) // 8
        if "param" in each.options:
            return self.write(targets, [encode(decode(self.read(address[0]), each.kinds[0]), "u64")])
        memory, places = self._bytes(each, address, size * len(targets))
        values = np.zeros((32, len(targets)), np.uint64)
        values[self.active] = memory[places].view(f"{'i' if each.kinds[0][0] == 's' else 'u'}{size}")
        return self.write(targets, values.T)

    def _st(self, each):
        (address, sources), size = each.operands, bits_of(each.kinds[0]) // 8
        memory, places = self._bytes(each, address, size * len(sources), True)
        memory[places] = np.stack(list(map(self.read, sources)), 1)[self.active].astype(f"u{size}").view(np.uint8)

    def _cp(self, each):
        if "global" in each.options:  # the waits have nothing to do, because the copy is done at once
            target, source, (size,), *count = each.operands
            is_read = self.active & (self.read(count[0][0]) & 0xFF != 0) if count else self.active
            data = np.zeros((32, int(size, 0)), np.uint8)
            memory, places = self._bytes(each, source, int(size, 0), active=is_read)
            data[is_read] = memory[places]
            memory, places = self._bytes(each, target, int(size, 0), True)
            memory[places] = data[self.active]

    def _atom(self, each):
        (address, (source,)), size = each.operands[-2:], bits_of(each.kinds[0]) // 8
        op = next(word for word in each.options if word in ("exch", "add", "min", "max", "and", "or", "xor"))
        memory, places = self._bytes(each, address, size, True)
        if "acq_rel" in each.options:
            self.touched.append((self.first, False, _ORDERING))
        before = np.zeros(32, np.uint64)
        for lane, place, new in zip(LANES[self.active], places, self.read(source)[self.active, None]):
            before[lane : lane + 1] = held = memory[place].view(f"u{size}").astype(np.uint64)
            merged = new if op == "exch" else compute(op, [], each.kinds, [held, new])
            memory[place] = merged.astype(f"u{size}").view(np.uint8)
        if each.op == "atom":
            self.write(each.operands[0], [before])

    _red = _atom

    def _shfl(self, each):
        value, step = (self.read(name) for (name,) in each.operands[1:3])
        step = np.int64(step & 31)
        lanes = {"bfly": LANES ^ step, "idx": step, "up": np.where(step > LANES, LANES, LANES - step)}
        self.write(each.operands[0], [value[lanes[each.options[1]]]])

    def _redux(self, each):
        value = self.read(each.operands[1][0])
        for step in (1, 2, 4, 8, 16):
            value = compute(each.options[1], [], each.kinds, [value, value[LANES ^ step]])
        self.write(each.operands[0], [value])

    def _ldmatrix(self, each):
        targets, address = each.operands
        memory, places = self._bytes(each, address, 16, active=8 * len(targets) > LANES)
        matrices = memory[places].view(np.uint16).reshape(-1, 8, 8)
        matrices = matrices.swapaxes(1, 2).copy() if "trans" in each.options else matrices
        self.write(targets, np.uint64(matrices.view(np.uint32).reshape(-1, 32)))

    def _mma(self, each):
        """A register of a warp holds 8 rows of a matrix, and 4 lanes share a row."""

        def blocks(names, kind, per_register):
            parts = [[self.read(name) >> bits_of(kind) * i for i in range(per_register)] for name in names]
            return np.float64(decode(np.array(parts), kind)).swapaxes(1, 2).reshape(len(names), 8, -1)

        (targets, a, b, c), (result, kind, *_) = each.operands, each.kinds
        left, right = (blocks(names, kind, 32 // bits_of(kind)) for names in (a, b))
        product = np.vstack([np.hstack(left[::2]), np.hstack(left[1::2])]) @ np.hstack(right).T
        sums = product.reshape(2, 32, 2).swapaxes(1, 2).reshape(4, 32) + blocks(c, result, 1).reshape(4, 32)
        self.write(targets, encode(sums, result))


if __name__ == "__main__":
    cases = CASES | QUANTISED | MATMULS | FUSED | ATTENTION | LONG_ROWS | CONVS | MASKS
    with emulated():
        for case in sys.argv[1:] or cases:
            print(case, flush=True)
            for form in (nullcontext(), reading_tables()):
                torch.manual_seed(0)
                with form:
                    cases[case].check(backend="triton")
