"""The C is fit to ship: it holds what the model calls and nothing unused, and it serves other processors."""

import re
import subprocess

import pytest
import torch

import nox
from nox.codegen.c import microkernels, toolchain
from nox.codegen.c.unused import without_unused
from nox.runtime.cpu import native
from tests.support import N, trace

on_x86 = pytest.mark.skipif(native.machine() != "x86_64", reason="names architectures from the view of x86")


def defined(source):
    return set(re.findall(r"^\w+ (nox_\w+)\(", source, re.MULTILINE))


def test_a_module_carries_only_the_microkernels_that_it_calls():
    w = torch.randn(16, 16)
    module = nox.compile(trace(lambda x: x @ w, (8, 16)), backend="c")
    assert defined(module.compiled.executable.binaries["cpu"].tiles.content) == {"nox_multiply"}
    decoding = {"nox_multiply_quantised", "nox_decode", "nox_multiply"}
    assert defined(microkernels.source(["nox_multiply_quantised"])) == decoding
    assert microkernels.source(["nox_expf(x)"]) == ""


def test_each_declared_microkernel_is_found_and_none_runs_at_load_time():
    declared = re.findall(r"^NOX_KERNEL \w+ (\w+)\(", toolchain.prelude(toolchain.ARCHITECTURES[0]), re.M)
    assert all(name in defined(microkernels.source([name])) for name in declared)
    assert "constructor" not in microkernels.source(declared)


def test_constants_that_nothing_reads_are_left_out():
    text = """const int64_t a = dim_n, b = nox_min(dim_m, 2), end = 4; /* b */
const int64_t i0 = a;
const nox_range share = nox_take(&left, 1, 1);
for (int64_t j = 0; j < a; j++) {
    const int64_t i0 = j;
    const float result = (running += in0[j]);
    float *const line = out0 + i0, *const other = out1;
    line[0] = keys.end;
}"""
    lines, names = without_unused(text)
    assert lines == [
        "const int64_t a = dim_n; /* b */",
        *text.splitlines()[2:6],
        "    float *const line = out0 + i0;",
        *text.splitlines()[7:],
    ]
    assert {"dim_n", "in0", "out0"} <= names
    assert not {"dim_m", "out1"} & names


@pytest.mark.skipif("avx2" not in native.cpu_features(), reason="needs AVX2")
def test_blockwise_matmuls_are_right_on_weights_that_were_packed_for_wider_vectors(monkeypatch):
    w, x = torch.randn(64, 150), torch.randn(11, 64)
    graph = nox.quantize(trace(lambda x: x @ w, (N, 64), domain={N: (1, 11)}), "int4", activations="int8")
    older = frozenset(feature for feature in native.cpu_features() if "avx512" not in feature)
    monkeypatch.setattr(native, "cpu_features", lambda: older)
    module, reference = nox.compile(graph, arch=["x86-64-v4", "x86-64-v3"]), nox.compile(graph, backend="reference")
    torch.testing.assert_close(module(x)["y0"], reference(x)["y0"], rtol=1e-4, atol=1e-4)


def test_architectures_that_share_kernels_agree_on_the_sign_of_activations():
    assert len({each.activation_dtype for each in toolchain.architectures(["armv8-a", "portable"])}) == 1


@on_x86
def test_a_module_for_arm_is_saved_and_exported_without_a_compiler_for_it(tmp_path, monkeypatch):
    w = torch.randn(16, 16)
    nox.compile(trace(lambda x: x @ w, (8, 16)), arch="armv8-a").save(tmp_path / "saved")
    module = nox.compile(trace(lambda x: x @ w, (8, 16)), arch="armv8-a")
    assert (module.export_c(tmp_path / "c") / "model_tiles_armv8_a.c").exists()
    with pytest.raises(nox.DeviceError, match=r"lacks.*aarch64"):
        module(torch.zeros(8, 16))
    monkeypatch.setattr(native, "cpu_features", lambda: frozenset(["aarch64"]))
    with pytest.raises(nox.DeviceError, match=r"cannot build for armv8-a.*rebuild=True"):
        nox.load(tmp_path / "saved")


@on_x86
@pytest.mark.parametrize("name", ["x86-64-v4", "x86-64-v3", "portable"])
def test_all_microkernels_can_lie_in_one_file_as_in_an_export(name):
    (architecture,) = toolchain.architectures([name])
    text = toolchain.prelude(architecture) + microkernels._joined(list(microkernels._HEADERS))
    flags = [*architecture.flags, "-fopenmp", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*toolchain.find_compiler(), *flags, "-x", "c", "-"], input=text, text=True, check=True)
