"""Every form of the 8-bit microkernels, at the quantised values that make AVX2's own instruction saturate."""

import shutil
import subprocess

import pytest
import torch

import nox
from nox.codegen.c import microkernels, toolchain
from nox.runtime.cpu.native import cpu_features
from tests.support import N, trace

KINDS = ("x86-64-v4", "x86-64-v3", "armv8-a", "portable")
RUNNABLE = [each.name for each in toolchain.ARCHITECTURES if each.features <= cpu_features() and each.name in KINDS]


@pytest.mark.parametrize("flags", ["", "-DNOX_NO_DOT_PRODUCTS"])
@pytest.mark.parametrize("arch", RUNNABLE)
def test_sums_are_exact_at_the_ends_of_the_range(arch, flags, monkeypatch):
    monkeypatch.setenv("CC", f"{' '.join(toolchain.find_compiler())} {flags * (arch != 'portable')}")
    ends = torch.tensor([-128, 127, 65, -65, 1])[torch.randint(5, (2100, 70))]
    just_over = torch.full((2100, 70), 64).index_put((torch.tensor(9), torch.tensor(69)), torch.tensor(65))
    matrices = [ends, just_over, just_over.clamp(max=64), -just_over.clamp(max=64)]
    nibbles, scale = torch.randint(16, (2096, 64), dtype=torch.uint8), torch.rand(131, 64)

    def matmuls(x):
        rows, *weights = (
            nox.dequantize_linear(each, 1, dtype="int32") for each in (x, *map(torch.Tensor.char, matrices))
        )
        dequantised = x[:, :2096].cast("float32") @ nox.dequantize_linear(nibbles, scale, nibbles[:131], 0, 16)
        return [*(rows @ w for w in weights), dequantised]

    module = nox.compile(trace(matmuls, ((N, 2100), "uint8"), domain={N: (1, 13)}), arch=arch)
    assert sum("pairs_fit = true" in kernel.source for kernel in module.kernels) == 1
    decoded = (nibbles.double() - nibbles[:131].repeat_interleave(16, 0)) * scale.repeat_interleave(16, 0)
    for n in (1, 5, 13):
        x = torch.tensor([255, 255, 0, 128], dtype=torch.uint8)[torch.randint(4, (n, 2100))].index_fill(
            0, torch.tensor(0), 255
        )
        found = module(x)
        assert all(torch.equal(sums, (x.long() @ w).int()) for sums, w in zip(found.values(), matrices))
        terms = x[:, :2096].double()
        assert ((found["y4"] - terms @ decoded).abs() <= 2**-23 * (terms @ decoded.abs())).all()  # of float32


DRIVER = """
#include <stdlib.h>
int main(void) {
    enum { ROWS = 11, K_SIZE = 52, WIDTH = NOX_TILE_COLUMNS };
    static NOX_CODE x[ROWS][K_SIZE];
    static int8_t w[K_SIZE / 4][WIDTH][4];
    const NOX_CODE *rows[ROWS];
    int32_t sums[ROWS][WIDTH];
    for (int i = 0; i < sizeof x; i++) ((NOX_CODE *)x)[i] = i % 3 ? rand() : -128;
    for (int i = 0; i < sizeof w; i++) ((int8_t *)w)[i] = i % 5 ? rand() : -128;
    for (int r = 0; r < ROWS; r++) rows[r] = x[r];
    nox_multiply_integers(&(nox_integer_matmul){rows, ROWS, 1, K_SIZE, **w, WIDTH, WIDTH, *sums}, nox_traits());
    for (int r = 0; r < ROWS; r++)
        for (int c = 0; c < WIDTH; c++) {
            for (int k = 0; k < K_SIZE; k++) sums[r][c] -= x[r][k] * w[k / 4][c][k % 4];
            if (sums[r][c]) return 1;
        }
    return nox_traits() & (NOX_AVX_VNNI | NOX_AVX512_VNNI | NOX_NEON_DOT) ? 20 : 10;
}
"""


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_is_exact_with_and_without_its_dot_product(tmp_path):
    neon = next(each for each in toolchain.ARCHITECTURES if each.name == "armv8-a")
    source = "\n".join([toolchain.prelude(neon), microkernels.source(["nox_multiply_integers"]), DRIVER])
    build = [
        "aarch64-linux-gnu-gcc",
        *toolchain.flags_for(neon),
        "-static",
        "-x",
        "c",
        "-",
        "-lm",
        "-o",
        tmp_path / "a",
    ]
    subprocess.run(build, input=source, text=True, check=True)
    for cpu, status in (("cortex-a53", 10), ("cortex-a76", 20)):
        assert subprocess.run(["qemu-aarch64", "-cpu", cpu, tmp_path / "a"], check=False).returncode == status
