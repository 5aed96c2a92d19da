"""The machine code of every sm_90 kernel with a dot is free of races on registers.

Triton 3.9 makes none, so the builds run only under an older one: `make test-oldest-triton`.
"""

import re
from dataclasses import replace

import pytest
import triton

from bench import cubins, hazards
from nox.codegen.triton import build, printer
from nox.codegen.triton.binary import CudaBuild, TritonBinary, TritonKernel
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.spec import GPU_SPECS, IMPORTS, Settings
from nox.codegen.triton.templates.matmul import TiledMatmul
from nox.ops.attention import Attention
from nox.ops.segments import SegmentAttention
from nox.runtime.program import Launch
from tests.codegen.triton import cases
from tests.codegen.triton.attention_cases import ATTENTION
from tests.codegen.triton.conv_cases import CONVS
from tests.codegen.triton.fused_cases import FUSED
from tests.codegen.triton.long_row_cases import LONG_ROWS
from tests.codegen.triton.mask_cases import MASKS
from tests.codegen.triton.matmul_cases import MATMULS
from tests.codegen.triton.quantised_cases import QUANTISED
from tests.codegen.triton.tables import reading_tables

CASES = cases.CASES | QUANTISED | MATMULS | FUSED | ATTENTION | LONG_ROWS | CONVS | MASKS
HOPPER = GPU_SPECS["sm_90"]
WITH_DOTS = TiledMatmul | IntegerMatmul | DecodingMatmul | Attention | SegmentAttention
old_triton = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="only older releases of Triton have the race"
)


def candidates(case, tf32=False):
    """All that tuning could choose for the case's kernels with a dot."""
    with reading_tables():
        program = cubins.program_of(case.graph(), architectures=[HOPPER.name])
    settings = Settings(program.function.domain, (HOPPER,), tf32)
    for step in program.steps:
        if isinstance(step, Launch) and step.kernel.template and isinstance(step.kernel.template.op, WITH_DOTS):
            for variant in printer.candidates(step, settings):
                yield printer.print_kernel(step, "kernel", replace(settings, variant=variant))


def races(kernels):
    """As they are printed, without the build's own precaution."""
    return [hazards.races(each) for each in build._build([(kernel, HOPPER) for kernel in kernels])]


def without_the_wait():
    kernel = next(candidates(CASES["float16 by int4 weights"]))
    return replace(kernel, source=re.sub(r"nm\.awaited\((.*)\)", r"\1", kernel.source))


@old_triton
def test_no_candidate_of_any_case_overwrites_registers_in_flight():
    names = {
        kernel: name
        for name, case in CASES.items()
        if name not in cases.GENERIC
        for tf32 in (False, True)
        for kernel in candidates(case, tf32)
        if kernel.num_warps >= 4 and "nm.dot" in kernel.source  # fewer warps make no warp group
    }
    assert len(names) > 90
    assert [(name, found) for name, found in zip(names.values(), races(names)) if found] == []


@old_triton
def test_the_scan_sees_the_race_of_a_dot_that_is_not_awaited():
    assert len(races([without_the_wait()])[0]) > 10


@old_triton
def test_an_artifact_whose_dot_is_not_awaited_is_rebuilt_without_the_race():
    kernel = without_the_wait()
    saved = TritonBinary("cuda", "triton", [TritonKernel.of(kernel, ())], [CudaBuild("sm_90", 90, 2**17, [])])
    (built,) = saved.built("\n".join([*IMPORTS, kernel.source]))[0].architectures[0].kernels
    assert b"wgmma.mma_async" in built.ptx.content
    assert hazards.overwritten_in_flight(hazards.disassemble(built.cubin.content)) == []


@pytest.mark.parametrize(
    ("write", "groups_left", "is_race"),
    [
        ("MOV R43, R2", 1, True),
        ("MOV R43, R2", 0, False),
        ("MOV R44, R40", 1, False),
        ("LDS.64 R39, [R2]", 1, True),
        ("SHFL.BFLY PT, R40, R2, 0x1, 0x1f", 1, True),
        ("FADD R31, R2, R3", 1, True),
        ("STS [R40], R41", 1, False),
    ],
)
def test_the_scan_follows_operands_and_sums_round_a_loop(write, groups_left, is_race):
    dot = "HGMMA.64x16x16.F32 R24, R40, gdesc[UR4], R24, gsb0"
    lines = [write, dot, f"WARPGROUP.DEPBAR.LE gsb0, {groups_left:#x}", "@P0 BRA `(.L_x_0)", "EXIT"]
    listing = "\n".join([".L_x_0:", *(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))])
    assert hazards.overwritten_in_flight(listing) == ([write] if is_race else [])
