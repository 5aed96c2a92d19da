"""Which axis of a generic kernel is vectorised."""

import re

import pytest
import torch

import nox
from nox.codegen.c import compiler, toolchain
from nox.codegen.c.processes import output_of
from tests.support import N, assert_results, trace


def test_a_weighted_sum_of_rows_is_vectorised_along_the_rows():
    module = nox.compile(trace(lambda x, mask: (x * mask).sum(0), (N, 40), (N, 1), domain={N: (0, 50)}))
    (kernel,) = module.kernels
    assert set(re.findall(r"omp simd.*\n.*< (\w+);", kernel.source)) == {"40"}
    x, mask = torch.randn(37, 40), torch.rand(37, 1)
    torch.testing.assert_close(*module(x, mask).values(), (x * mask).sum(0))


def test_an_epilogue_that_scatters_pixels_runs_along_each_pixel():
    w, x = torch.randn(12, 20, 2, 2), torch.randn(2, 12, 5, 7)
    graph = trace(lambda x: nox.gelu(nox.conv_transpose2d(x, w, stride=2)).permute([0, 2, 3, 1]), x.shape)
    module = nox.compile(graph, backend="c")
    assert any("in_run" in kernel.source for kernel in module.kernels)
    torch.testing.assert_close(
        module(x)["y0"], torch.nn.functional.gelu(torch.conv_transpose2d(x, w, stride=2)).permute(0, 2, 3, 1)
    )


@pytest.mark.parametrize("width", [3, 10, 31])
def test_short_rows_go_side_by_side_and_compute_each_exponential_once(width):
    module = nox.compile(trace(lambda x: x.softmax(1), (N, width), domain={N: (0, 500)}), backend="c")
    (kernel,) = module.kernels
    assert kernel.source.count("nox_expf") == 1 and "reduction(" not in kernel.source
    for x in (torch.randn(rows, width) for rows in (0, 1, 130)):
        assert_results(module(x), x.softmax(1))


def test_a_row_that_is_strewn_over_memory_is_gathered_once():
    module = nox.compile(trace(lambda x, y: (x.T + y).layer_norm(40), (40, 3), (3, 40)), backend="c")
    x, y = torch.randn(40, 3), torch.randn(3, 40)
    assert_results(module(x, y), torch.layer_norm(x.T + y, [40]))
    assert sum(kernel.source.count("in0[") for kernel in module.kernels) == 1


@pytest.mark.parametrize("shape", [(50, 300), (3, 50, 7)], ids=str)
def test_running_sums_across_rows_go_side_by_side(shape):
    module = nox.compile(trace(lambda x: (x.cumsum(-2) + 1, x.cummax(-2)[0]), shape), backend="c", threads=2)
    x = torch.randn(shape)
    assert_results(module(x), (x.cumsum(-2) + 1, x.cummax(-2)[0]))
    assert any("running[BLOCK]" in kernel.source for kernel in module.kernels)


@pytest.mark.parametrize("name", ["softplus", "mish", "sin", "asin"])
def test_gcc_vectorises_functions_that_feed_one_selection_into_another(name):
    (architecture,) = toolchain.architectures(["x86-64-v3"])
    if not toolchain.can_build(architecture.features) or "clang" in compiler.probe(compiler.find_compiler())[0]:
        pytest.skip("it reads gcc's code for x86")
    graph = trace(lambda x: getattr(nox, name)(nox.where(x > 0.5, x, 0.0)), (1024,))
    (kernel,) = nox.compile(graph, backend="c").kernels
    flags = [flag for flag in toolchain.flags_for(architecture) if flag != "-fstack-usage"]
    command = [*compiler.find_compiler(), *flags, "-fopenmp", "-S", "-x", "c", "-", "-o", "-"]
    assert "ymm" in output_of(command, f"{toolchain.prelude(architecture)}\n{kernel.source}")
