import dataclasses

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.codegen.c import toolchain
from nox.codegen.c.toolchain import ARCHITECTURES
from nox.runtime.cpu.native import cpu_features
from tests.support import K, M, N, assert_results, check, sample, trace

RUNNABLE = [each.name for each in ARCHITECTURES if each.features <= cpu_features() and each.name != "x86-64-v2"]


def kernel_sources(module):
    return "\n".join(kernel.source for kernel in module.kernels)


@pytest.mark.parametrize("arch", [*RUNNABLE, "neon tiles"])
def test_every_template_is_right_on_each_architecture_that_runs_here(arch, monkeypatch):
    neon = next(each for each in ARCHITECTURES if each.name == "armv8-a")
    stand_in = dataclasses.replace(neon, name="neon tiles", features=frozenset(), flags=())
    monkeypatch.setattr(toolchain, "ARCHITECTURES", (*ARCHITECTURES, stand_in))
    w, filters = torch.randn(48, 70) / 7, torch.randn(48, 48, 3, 3) / 20

    def model(lib, attend):
        return lambda x, image: (attend(x, x, x) @ w, lib.conv2d(image, filters, padding=1).relu())

    check(
        model(nox, nox.scaled_dot_product_attention),
        model(F, F.scaled_dot_product_attention),
        (2, N, 48),
        (1, 48, M, 9),
        domain={N: (1, 200), M: (1, 40)},
        points=[{N: 1, M: 1}, {N: 131, M: 37}],
        backend="c",
        arch=arch,
        atol=3e-5,
    )


def test_matmul_with_run_time_weights_is_right_at_ragged_and_empty_sizes():
    sizes = [(1, 1, 1), (7, 65, 17), (300, 700, 130), (13, 0, 5), (0, 3, 5), (4, 3, 0), (5, 2100, 64)]
    check(
        lambda x, w, bias: (x @ w + bias).relu(),
        lambda x, w, bias: (x.double() @ w.double() + bias).relu().float(),
        (N, K),
        (K, M),
        (M,),
        domain={N: (0, 300), K: (0, 2100), M: (0, 130)},
        points=[dict(zip((N, K, M), size)) for size in sizes],
        backend="c",
        atol=2e-4,
    )


def test_the_epilogue_and_a_following_transpose_are_part_of_the_matmul():
    w, bias = torch.randn(16, 24), torch.randn(24)

    def model(x):
        return (x @ w + bias).tanh().unflatten(-1, (3, 8)).transpose(1, 2)

    module = check(model, model, (2, N, 16), domain={N: (1, 50)}, points=[{N: 1}, {N: 41}], backend="c")
    assert module.stats.launches == 1


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "options"),
    [
        (3, 20, (7, 7), {"stride": 2, "padding": 3}),
        (16, 8, (3, 2), {"stride": (1, 2), "padding": (2, 0), "dilation": (2, 1)}),
        (32, 48, (3, 3), {"padding": 1, "groups": 2}),
        (24, 24, (3, 3), {"padding": 1, "stride": 2, "groups": 24}),
        (8, 16, (9, 9), {"padding": 4, "groups": 8}),
        (20, 5, (1, 1), {"stride": 2}),
        (1, 6, (5,), {"stride": 3}),
        (5, 4, (2, 3, 3), {"padding": 1}),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_conv_is_right_in_each_of_its_forms(channels, filters, taps, options, constant):
    w = torch.randn(filters, channels // options.get("groups", 1), *taps) / 5
    convolve = getattr(F, f"conv{len(taps)}d")
    check(
        lambda x, *given: nox.conv(x, *(given or [w]), **options),
        lambda x, *given: convolve(x, *(given or [w]), **options),
        (N, channels, *[M + axis for axis in range(len(taps))]),
        *[] if constant else [tuple(w.shape)],
        domain={N: (0, 3), M: (5, 24)},
        points=[{N: 1, M: 5}, {N: 3, M: 23}, {N: 0, M: 6}],
        backend="c",
        atol=1e-4,
    )


@pytest.mark.parametrize(("most", "outputs"), [(10, 2), (64, 4)])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_winograd_stays_near_the_direct_sum_at_every_size_and_thread_count(most, outputs, threads):
    w = torch.randn(80, 80, 3, 3) / 27
    graph = trace(
        lambda x: nox.conv2d(x, w, padding=1) + x, (N, 80, M, K), domain={N: (0, 9), M: (1, most), K: (1, most)}
    )
    module = nox.compile(graph, backend="c", threads=threads)
    assert f"OUTPUTS = {outputs}" in kernel_sources(module)
    for shape in [(1, 1, 1), (1, most, most - 1), (9, 9, 10), (2, 3, most), (0, 4, 4)]:
        x = torch.randn(shape[0], 80, *shape[1:])
        assert_results(module(x), (F.conv2d(x.double(), w.double(), padding=1) + x).float(), atol=2e-5)


def test_attention_handles_masks_rows_that_see_nothing_and_shared_heads():
    def model(attend):
        return lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True)

    specs = (2, 4, N, 20), (2, 2, M, 20), (2, 2, M, 9), ((2, 1, N, M), "bool")
    module = nox.compile(
        trace(model(nox.scaled_dot_product_attention), *specs, domain={N: (1, 99), M: (1, 300)}), backend="c"
    )
    for point in [{N: 1, M: 1}, {N: 70, M: 205}, {N: 5, M: 96}]:
        q, k, v, mask = (sample(spec, point) for spec in specs)
        mask[0, :, 0], mask[1, :, -1, :-1] = False, False
        assert_results(module(q, k, v, mask), model(F.scaled_dot_product_attention)(q, k, v, mask))
    assert module.stats.launches == 1


def test_attention_over_one_sequence_takes_a_bias():
    def model(x, bias):
        return (x @ x.transpose(2, 3) * 0.3 + bias).softmax(-1) @ x

    check(model, model, (1, 2, N, 8), (1, 1, 1, N), domain={N: (1, 50)}, points=[{N: 21}], backend="c")


def test_one_row_reads_run_time_weights_where_they_lie():
    module = check(lambda x, w: x @ w.T, lambda x, w: x @ w.T, (1, 40), (N, 40), domain={N: (1, 99)}, points=[{N: 77}])
    assert module.stats.launches == 1 and module.plan.arena_bytes["cpu"] == 0
