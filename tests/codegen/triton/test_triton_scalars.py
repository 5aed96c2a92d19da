"""Every scalar op and conversion, in every type, at the values where languages disagree."""

import itertools
import math
import runpy

import numpy as np
import pytest
import torch

from nox import symbolic as S
from nox.codegen.triton import printer
from nox.codegen.triton.build import build_cubins
from nox.codegen.triton.spec import GPU_SPECS, IMPORTS, Settings, Variant
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Slot, Store
from nox.ir.scalar_ops import SCALAR_OPS
from nox.runtime.program import Buffer, Launch
from nox.symbolic.domain import Domain

FLOATS = [0.0, -0.0, 0.1, -1.0, 0.5, 1.5, -2.5, 3.0, 1e-7, 1e-40, 88.5, 1 + 2**-8, 1 + 3 * 2**-8, 65520.0, -3e38]


def edge_values(dtype):
    if dtype.is_float:
        return torch.tensor([*FLOATS, math.inf, -math.inf, math.nan], dtype=torch.float64).to(dtype.torch)
    (low, high), bits = dtype.limits, dtype.itemsize * 8
    values = sorted(
        {x for x in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, high - 1, high) if low <= x <= high}
    )
    return torch.from_numpy(np.array(values, dtype.value))


def as_array(tensor):
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize == 2 else tensor).numpy()


def operations(dtype, constants):
    """Each op with its operands: "a" and "b" are loaded, and the others are constants."""
    for op, rule in SCALAR_OPS.items():
        if rule.accepts(dtype) and rule.arity == 1:
            yield from ((op, (x,)) for x in ("a", *constants[:1]))
        elif rule.accepts(dtype):
            yield from ((op, pair) for pair in [("a", "b"), *(p for c in constants for p in (("a", c), (c, "b")))])


def kernel_of(dtype, constants, count):
    """One kernel that computes every op and every conversion of two vectors, each into a tensor of its own."""
    i = S.axis("i0", count)
    loaded = {name: K.cast(K.Load(dtype, slot, i, 1), dtype.compute) for slot, name in enumerate("ab")}
    values = []
    for op, operands in operations(dtype, constants):
        args = [loaded[x] if isinstance(x, str) else K.const(x, dtype) for x in operands]
        value = K.apply(op, *([K.apply("lt", loaded["a"], loaded["b"])] if op == "where" else []), *args)
        # A narrow integer is stored widened, so that it shows if Triton has promoted it and so kept it from wrapping.
        stored = DataType.INT32 if dtype.is_integer and dtype.itemsize < 4 else dtype
        values.append(value if SCALAR_OPS[op].compares else K.cast(value, stored))
    values += [K.cast(loaded["a"], target) for target in DataType]
    values += [K.Apply(target, "bitcast", (K.Load(dtype, 0, i, 1),)) for target in same_size(dtype)]
    slots = (Slot(dtype), Slot(dtype), *(Slot(value.dtype, True) for value in values))
    kernel = Kernel((i,), (), tuple(Store(2 + n, i, value) for n, value in enumerate(values)), (), slots)
    buffers = tuple(Buffer("x", "output" if slot.written else "input", slot.dtype, "cpu", count) for slot in slots)
    return Launch(kernel, buffers, (), "cpu", "ops", ())


def same_size(dtype):
    return [other for other in DataType if other.itemsize == dtype.itemsize and DataType.BOOL not in (other, dtype)]


def constants_of(dtype):
    if dtype.is_float:
        return [0.1, -0.0, 1e-40, -math.inf] if dtype is dtype.compute else []
    return sorted({3, 0, -1, *dtype.limits} & set(as_array(edge_values(dtype)).tolist()))


def interpret(launch, inputs, folder):
    printed = printer.print_kernel(launch, "ops", Settings(Domain(), variant=Variant((512,))))
    (path := folder / "ops.py").write_text("\n".join([*IMPORTS, printed.source]))
    outputs = [torch.empty(len(inputs[0]), dtype=slot.dtype.torch) for slot in launch.kernel.slots[2:]]
    with np.errstate(all="ignore"):
        runpy.run_path(str(path))["ops"][printed.grid](*inputs, *outputs)
    return outputs


def assert_identical(found, expected, what):
    np.testing.assert_array_equal(as_array(found), as_array(expected), what, strict=True)
    if found.is_floating_point() and not what.startswith(("min", "max")):  # which of two zeros they give is open
        numbers = ~expected.isnan()
        assert torch.equal(found.signbit()[numbers], expected.signbit()[numbers]), what


@np.errstate(all="ignore")
def results_beside_expected(dtype, run):
    """(found, expected, name) for each op and conversion. `run` takes the launch and its inputs, and gives outputs."""
    edges, constants = edge_values(dtype), constants_of(dtype)
    pairs = torch.tensor(list(itertools.product(range(len(edges)), repeat=2))).T
    a, b = (torch.stack([edges[i] for i in side]) for side in pairs)
    results = iter(run(kernel_of(dtype, constants, len(a)), [a, b]))
    arrays, triples = {"a": as_array(a), "b": as_array(b)}, []
    for op, operands in operations(dtype, constants):
        args = [arrays[x] if isinstance(x, str) else np.full_like(arrays["a"], x) for x in operands]
        expected = SCALAR_OPS[op].reference(*([arrays["a"] < arrays["b"]] if op == "where" else []), *args)
        found = next(results)
        triples.append((found, torch.from_numpy(expected).to(found.dtype), f"{op}{operands}"))
    for target in DataType:
        expected = torch.from_numpy(arrays["a"].astype(target.compute.value)).to(target.torch)
        found = next(results)
        if dtype.is_float and target.is_integer:  # what does not fit is unspecified
            fits = torch.from_numpy((arrays["a"] >= target.limits[0]) & (arrays["a"] < target.limits[1]))
            found, expected = (torch.from_numpy(x.numpy()[fits]) for x in (found, expected))
        triples.append((found, expected, f"cast to {target}"))
    for target in same_size(dtype):
        triples.append((next(results).view(torch.uint8), a.view(torch.uint8), f"bitcast to {target}"))
    return triples


@pytest.mark.parametrize("dtype", DataType, ids=str)
def test_ops_and_conversions_agree_with_their_reference(dtype, tmp_path):
    for triple in results_beside_expected(dtype, lambda launch, inputs: interpret(launch, inputs, tmp_path)):
        assert_identical(*triple)


@pytest.mark.slow
def test_they_all_build_with_exact_division_and_denormals():
    settings = Settings(Domain(), variant=Variant((32,), 1))
    launches = [kernel_of(dtype, constants_of(dtype)[-1:], 32) for dtype in DataType]
    built = build_cubins([(printer.print_kernel(each, "ops", settings), GPU_SPECS["sm_80"]) for each in launches])
    ptx = dict(zip(DataType, built))[DataType.FLOAT32].ptx
    for exact in ("div.rn.f32", "sqrt.rn.f32", "max.NaN.f32", "cvt.rmi.f32.f32", "cvt.rn.bf16"):
        assert exact in ptx
    assert "div.full" not in ptx
