"""Building cubins with no GPU, from a process that interprets."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import nox
from bench import cubins
from nox.codegen.triton.build import build_cubins, entry_parameters
from nox.codegen.triton.spec import GPU_SPECS, Parameter, PrintedKernel
from nox.runtime.triton_device import ARITHMETIC, with_fixed_types
from tests.codegen.triton.quantised_cases import requantised, weights_of
from tests.support import N, trace

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a CUDA device")
POINTER = (Parameter("x", "*fp32", 16, "base"),)


def graph():
    return trace(lambda x, y: x * y + y, (N, 64), (N, 64), domain={N: (1, 1000)})


def test_a_power_of_a_denormal_constant_builds(monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # so that LLVM's use of freed memory always crashes
    assert nox.compile(trace(lambda x: 1e-40**x, (32,)), arch="sm_90").kernels[0].cubin


def test_kernels_are_built_once_for_each_architecture(monkeypatch, tmp_path):
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path))
    first, second = (nox.compile(graph(), arch=["sm_90", "sm_80"]) for _ in range(2))
    assert (first.stats.compilations, second.stats.compilations) == (2, 0)
    (kernel,) = first.kernels
    assert kernel == second.kernels[0] and kernel.cubin.startswith(b"\x7fELF") and ".target sm_90" in kernel.ptx
    assert 0 < kernel.registers <= 255 and kernel.spill_bytes == kernel.shared_bytes == 0
    assert "ld.global.v4" in kernel.ptx and "fma." not in kernel.ptx
    binary = first.compiled.executable.binaries["cuda"]
    (cubin,) = binary.architectures[0].kernels
    assert len(entry_parameters(kernel.ptx)) == len(binary.kernels[0].types) + cubin.hidden_pointers


@pytest.mark.slow
def test_quantised_layers_build_without_spills_with_wide_loads_and_tensor_cores():
    weights, conv = weights_of((1536, 384), (1536, 12), 4, block_size=32), partial(nox.conv2d, padding=1)
    rows, images = {N: (1, 1024)}, {N: (1, 16)}
    programs = [
        cubins.program_of(trace(lambda x: nox.linear(x, weights()), (N, 384), domain=rows), "float16"),
        cubins.program_of(trace(requantised(nox.linear, 1536, 384), ((N, 384), "uint8"), domain=rows)),
        cubins.program_of(trace(requantised(conv, 128, 64, 3, 3), ((N, 64, 32, 32), "uint8"), domain=images)),
    ]
    matmuls = [replace(each, steps=each.steps[-1:]) for each in programs]
    checked = cubins.check(matmuls)
    assert [each.problems for each in checked] == [[]] * len(checked)
    by_row = [each for each in checked if "of one row" in each.printed.source]
    assert len(by_row) == 4 and all(re.search(r"ld\.global\.v4", each.built.ptx) for each in by_row)
    tiles = (each.built.ptx for each in checked if each not in by_row)
    instructions = {re.search(r"\b(w?g?mma)\.\S*\.(f32.f16.f16|s32.s8.s8)", ptx).groups() for ptx in tiles}
    assert instructions == {(name, types) for types in ("f32.f16.f16", "s32.s8.s8") for name in ("mma", "wgmma")}


def test_spills_are_reported_and_a_bad_kernel_is_named():
    body = "i = tl.arange(0, 16384)\n    v = tl.load(x + i)\n    tl.store(x + i, v - tl.max(v))"
    hungry = PrintedKernel("hungry", f"@triton.jit\ndef hungry(x):\n    {body}\n", POINTER, (1,), 1, 1)
    broken = replace(hungry, source=hungry.source.replace("16384", "3"))
    with pytest.raises(nox.CompileError, match=r"(?s)hungry for sm_80.*power of 2"):
        build_cubins([(broken, GPU_SPECS["sm_80"]), (hungry, GPU_SPECS["sm_80"])])
    (built,) = build_cubins([(hungry, GPU_SPECS["sm_80"])])
    assert built.spill_bytes > 0 and not built.is_new


def test_the_jit_of_debug_mode_sees_the_declared_types_and_knows_the_options():
    def function(x, narrow, wide):
        pass

    kernel = with_fixed_types(triton.JITFunction(function), ("*fp32", "i32", "i64"))
    backend = make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    for n in (1, 7, 16):
        assert [(kind, bool(known)) for kind, known in bind(torch.zeros(4), n, n)[1][1:]] == [
            ("i32", False),
            ("i64", False),
        ]
    assert ARITHMETIC.items() <= vars(backend.parse_options(ARITHMETIC)).items()


@no_gpu
def test_a_module_for_an_absent_gpu_says_so_when_called():
    module = nox.compile(graph(), arch="sm_90")
    with pytest.raises(nox.DeviceError, match=r"built for sm_90.*0 CUDA devices"):
        module(torch.zeros(1, 64), torch.zeros(1, 64))


@no_gpu
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "arch='sm_90'"),
        ({"arch": "sm_61"}, "sm_61.*sm_80"),
        ({"arch": "sm_90", "tune": True}, "tune=True.*present"),
    ],
)
def test_what_needs_a_gpu_is_refused_without_one(options, message):
    with pytest.raises(nox.DeviceError, match=message):
        nox.compile(graph(), **options)


def test_planning_needs_no_gpu():
    assert nox.plan(graph(), device="cuda", tune=True, tf32=True).arena_bytes["cuda"] == 0
