"""What the quantised templates store, load and launch. test_triton_schedules.py checks their results."""

import pytest
import torch

import nox
from bench import cubins
from nox.runtime.program import Launch
from tests.codegen.triton.quantised_cases import QUANTISED, requantised, weights_of, whole
from tests.codegen.triton.races import watched
from tests.support import N, assert_results, trace


def linear(weights, depth, rows=(1, 1024)):
    return trace(lambda x: nox.linear(x, weights()), (N, depth), domain={N: rows})


def launches_of(graph):
    return [step for step in cubins.program_of(graph).steps if isinstance(step, Launch)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTISED)
def test_results_match_on_a_gpu(name):
    QUANTISED[name].check(device="cuda")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_take_only_their_bits_in_every_precision(bits, dtype):
    graph = linear(weights_of((128, 256), (128, 8), bits, block_size=32), 256, rows=(1, 2))
    plan = nox.plan(graph, device="cuda", dtype=dtype)
    assert plan.weight_bytes["cuda"] == 128 * 256 * bits // 8 + 128 * 8 * 5
    assert plan.arena_bytes["cuda"] <= 2 * 256 * 2  # the narrowed input


@pytest.mark.parametrize("rows", [1, 32])
def test_each_byte_and_each_scale_is_loaded_once(rows):
    module = nox.compile(linear(weights_of((64, 256), (64, 8), 4, block_size=32), 256, (1, 32)), backend="triton")
    with watched() as launches:
        module(torch.randn(rows, 256))
    (launch,) = launches
    loaded_bytes = sum(part.size for parts in launch.reads.values() for part in parts)
    assert loaded_bytes == 64 * 256 // 2 + 64 * 8 * 5 + len(launch.order) * rows * 256 * 4


def test_a_conv_copies_neither_its_windows_nor_its_padding():
    layer = requantised(lambda x, w, bias: nox.conv2d(x, w, bias, padding=1), 32, 32, 3, 3)
    graph = trace(lambda x: layer(layer(nox.quantize_linear(x, 0.02))), (2, 32, 8, 8))
    assert [step.label.split("_")[0] == "conv" for step in launches_of(graph)] == [False, True, True]
    assert nox.plan(graph, device="cuda").arena_bytes["cuda"] == 2 * (2 * 32 * 8 * 8)


def test_dynamically_quantised_values_and_their_scales_take_one_launch():
    assert len(launches_of(QUANTISED["dynamic int8 matmul"].graph())) == 2


def test_a_sum_that_must_wrap_round_stays_off_tensor_cores_which_saturate():
    specs = [((9, 2**17), "int8"), ((2**17, 1), "int8")]
    graph = trace(lambda x, y: whole(x) @ whole(y), *specs)
    module = nox.compile(graph, backend="triton")
    assert not any("nm.dot" in kernel.source for kernel in module.kernels)
    found = module(*(torch.full(shape, -128, dtype=torch.int8) for shape, _ in specs))
    assert_results(found, torch.full((9, 1), -(2**31), dtype=torch.int32))


def test_siblings_that_are_quantised_alike_are_merged_without_decoding():
    alike = [weights_of((16, 64), (16, 2), 4, has_zero, block_size=32) for has_zero in (True, False, True)]
    others = [weights_of((16, 64), (16, 2), 8, block_size=32), weights_of((16, 64), (16, 4), 4, block_size=16)]
    bias = torch.randn(16)
    graph = trace(lambda x: [nox.linear(x, weights(), bias) for weights in alike + others], (3, 64))
    module, x = nox.compile(graph, backend="triton"), torch.randn(3, 64)
    assert_results(module(x), list(nox.compile(graph, backend="reference")(x).values()))
    assert sum(step.label.startswith("matmul") for step in launches_of(graph)) == 3
    assert module.plan.weight_bytes["cpu"] < 2 * 5 * 16 * 64
