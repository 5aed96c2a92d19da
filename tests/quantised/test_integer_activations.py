"""`activations="int8"`: matmuls that quantise their rows by block."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.codegen.c import microkernels, toolchain
from tests.quantised.stored import dequantised
from tests.quantised.test_narrow_weights import tied_model, weight_bytes
from tests.quantised.test_quantize import error
from tests.support import N, trace

SCHEMES = ["int8", "int4"]


def rounded(x):
    """What the docs promise: the peak of 32 elements is 127 steps, unless two neighbours would sum to over 128."""
    blocks = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    pairs = blocks.unflatten(-1, (-1, 2)).sum(-1) * 0.9923
    step = (torch.cat([blocks, pairs], -1).abs().amax(-1, keepdim=True) / 127).clamp(min=2**-126)
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]


def quantised_matmul(w, scheme, **options):
    graph = trace(lambda x: x @ w, (N, len(w)), domain={N: (1, 300)})
    return nox.quantize(graph, scheme, activations="int8", **options)


@pytest.mark.parametrize("options", [{"backend": "reference"}, {"threads": 2}, {"arch": "portable"}], ids=str)
@pytest.mark.parametrize(("scheme", "group_size"), [("int8", None), ("int4", None), ("int4", 64)])
def test_rows_are_rounded_by_block_and_their_sums_are_exact(scheme, group_size, options):
    w = torch.randn(203, 37)
    w[:64, :9] = 9  # the largest products that 16 bits must hold
    small = quantised_matmul(w, scheme, group_size=group_size)
    module, decoded = nox.compile(small, **options), dequantised(small, w).double()
    assert all("nox_multiply_blockwise" in each.source for each in module.kernels)
    for n in (1, 3, 4, 8, 11, 300):
        x = torch.randn(n, 203) * torch.logspace(-3, 3, 203)
        x[0, :32], x[0, 32:64], x[-1, 64:96], x[-1, 96:128] = 1, -1, 0, torch.tensor([1.0, 0]).repeat(16)
        found, terms = module(x)["y0"], rounded(x).double()
        assert ((found - terms @ decoded).abs() <= 2**-21 * (terms.abs() @ decoded.abs())).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_outlier_coarsens_only_its_own_block(scheme, target):
    w, x = torch.randn(256, 48), torch.randn(7, 256)
    w[:32], x[:, 5] = 0, 1e5
    small = quantised_matmul(w, scheme)
    found = nox.compile(small, **target)(x.to(target.get("device", "cpu")))["y0"].cpu()
    assert error(found, x @ dequantised(small, w)) < 0.01


@pytest.mark.parametrize("backend", ["reference", "c"])
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_and_no_other(number, backend):
    module, x = nox.compile(quantised_matmul(torch.randn(203, 37), "int8"), backend=backend), torch.randn(8, 203)
    x[2, 40] = x[7, 202] = number
    assert torch.equal(module(x)["y0"].isnan(), ~x.isfinite().all(1, keepdim=True).expand(8, 37))


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_branches_loops_and_lookups_share_one_quantised_copy(scheme, activations, tmp_path):
    table, ids = (torch.randn(192, 160) / 8).bfloat16(), torch.tensor([3, 191, 0, 7, 8])
    small = nox.quantize(tied_model(table), scheme, activations=activations)
    assert weight_bytes(small) < table.numel() * 1.1
    nox.compile(small).save(tmp_path / "m")
    decoded = dequantised(small, table.float())
    assert error(nox.load(tmp_path / "m")(ids)["many"], decoded[ids] @ decoded.T) < 0.01


def test_int4_takes_less_than_five_bits_a_weight():
    w = torch.randn(256, 64)
    assert weight_bytes(quantised_matmul(w, "int4")) == w.numel() * 4.75 / 8


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("int8", {"activations": "int4"}, "use 'float' or 'int8'"),
        ("dynamic-int8", {"activations": "int8"}, "only with 'int8' or 'int4'"),
        ("int4", {"activations": "int8", "group_size": 16}, "a multiple of that"),
    ],
)
def test_activations_that_do_not_suit_the_scheme_are_refused(scheme, options, message):
    with pytest.raises(nox.InputError, match=message):
        nox.quantize(trace(lambda x: x @ torch.randn(64, 64), (1, 64)), scheme, **options)


DRIVER = Path(__file__).with_name("weights_driver.c").read_text()
NAMED = {each.name: each for each in toolchain.ARCHITECTURES}


def built_driver(compiler, architecture, path, *flags):
    source = "\n".join([toolchain.prelude(architecture), microkernels.source([DRIVER]), DRIVER])
    command = [*compiler, *toolchain.flags_for(architecture), *flags, "-w", "-x", "c", "-", "-lm", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.slow
def test_the_widest_tiles_are_exact_at_every_width(tmp_path):
    """With AVX-512's sizes, in the instructions of any processor."""
    wide = replace(NAMED["portable"], lanes=16, vectors=4)
    subprocess.run([built_driver(toolchain.find_compiler(), wide, tmp_path / "a", "-O0")], check=True)


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_is_exact_with_and_without_its_dot_product(tmp_path):
    program = built_driver(["aarch64-linux-gnu-gcc", "-static"], NAMED["armv8-a"], tmp_path / "a")
    for cpu in ("cortex-a53", "cortex-a76"):
        subprocess.run(["qemu-aarch64", "-cpu", cpu, program], check=True)
