import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, check, trace

DOMAIN = {N: (1, 9), M: (1, 40)}
POINTS = [{N: 9, M: 40}, {N: 1, M: 1}, {N: 3, M: 17}]


def run(function, expected, *specs, backend="c", domain=DOMAIN, points=POINTS, **options):
    return check(function, expected, *specs, domain=domain, points=points, backend=backend, atol=1e-4, **options)


def both(function, *specs, **options):
    """For a function that takes nox's and torch's tensors alike."""
    return run(function, function, *specs, **options)


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_is_one_kernel_with_its_producer_and_consumer(axis, backend):
    module = both(lambda x, y: (x * 2 + y).softmax(axis) * y, (N, M), (N, M), backend=backend)
    assert module.stats.launches == 1
    assert module.plan.arena_bytes["cpu"] == 0


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_total_stored", [False, True])
def test_a_statistic_that_a_later_kernel_reads_too_is_stored_on_the_way(axis, is_total_stored, backend):
    def function(x, y):
        total = (x * x).sum(axis, keepdim=True)
        scale = total + 1
        return x / scale, y * scale, *[total] * is_total_stored

    points = [{N: 9, M: 40}, {N: 1, M: 1}, {N: 3, M: 0}, {N: 0, M: 3}]
    specs = (N, M), ((N, 2) if axis else (2, M))
    module = both(function, *specs, backend=backend, domain={N: (0, 9), M: (0, 40)}, points=points)
    assert sum(each.name != "set_dims_kernel" for each in module.kernels) == 2 + is_total_stored


def test_layer_norm_is_one_kernel_which_also_stores_the_sum_before_it():
    def function(norm):
        return lambda x, y, weight: (norm(x + y, (24,), weight), x + y)

    assert run(function(nox.layer_norm), function(F.layer_norm), (N, M, 24), (N, M, 24), (24,)).stats.launches <= 2
    alone = run(lambda x: nox.layer_norm(x, (24,)), lambda x: F.layer_norm(x, (24,)), (N, M, 24))
    assert alone.stats.launches == 1


def test_views_cost_no_launch_and_no_memory():
    def function(x):
        y = (x + 1).reshape(x.shape[0], x.shape[1], 2, 6).permute(2, 0, 3, 1)[:, :, 1::2].flip(1)
        return y.reshape(6, -1).unsqueeze(0).expand(1, 6, -1) * 2

    module = both(function, (N, M, 12))
    assert (module.stats.launches, module.plan.arena_bytes["cpu"]) == (1, 0)


def test_reshapes_there_and_back_leave_no_index_arithmetic():
    def function(x):
        return (x.reshape(-1, 4).abs().reshape(x.shape[1], -1) + 1).reshape(x.shape)

    (kernel,) = both(function, (N, M, 12)).kernels
    assert " % " not in kernel.source


def test_a_matmul_takes_its_epilogue_through_a_transpose():
    weight = torch.randn(16, 24)
    module = both(lambda x, bias, y: (x @ weight + bias).relu().transpose(0, 1) + y, (N, M, 16), (24,), (M, N, 24))
    assert (module.stats.launches, module.plan.arena_bytes["cpu"]) == (1, 0)


def test_a_conv_takes_its_bias_residual_and_activation():
    weight, bias = torch.randn(8, 8, 1, 1), torch.randn(8)

    def function(conv):
        return lambda x: (conv(x, weight, bias) + x).relu()

    module = run(function(nox.conv2d), function(F.conv2d), (N, 8, M, 5))
    assert len([kernel for kernel in module.kernels if len(kernel.ops) >= 3]) == 1


def test_attention_scores_never_reach_the_arena():
    def function(q, k, v, bias):
        return (q @ k.transpose(-1, -2) * 0.25 + bias).softmax(-1) @ v

    domain, points = {N: (1, 2), M: (1, 4096)}, [{N: 2, M: 70}, {N: 1, M: 1}]
    module = both(function, *[(N, 2, M, 16)] * 3, (N, 1, 1, M), domain=domain, points=points)
    assert module.stats.launches == 1
    assert module.plan.arena_bytes["cpu"] < 4096 * 4096


def test_attention_takes_in_the_scales_of_its_operands_and_lists_its_softmax():
    module = both(lambda q, k: ((q * 0.3) @ (0.5 * k).transpose(-1, -2)).softmax(-1) @ k, (N, M, 16), (N, M, 16))
    (kernel,) = module.kernels
    assert any("softmax" in name for name in kernel.ops)


def test_a_static_causal_mask_stays_a_formula():
    def function(attend):
        return lambda q: attend(q, q, q, is_causal=True)

    functions = map(function, (nox.scaled_dot_product_attention, F.scaled_dot_product_attention))
    assert run(*functions, (100, 16), domain=None, points=[{}]).plan.weight_bytes["cpu"] == 0


def test_the_parts_of_a_concat_are_written_in_place():
    weights = torch.randn(2, 16, 8)

    def function(cat):
        return lambda x: cat([x @ weights[0], x.tanh() @ weights[1]], 1)

    module = run(function(nox.cat), function(torch.cat), (M, 16))
    assert [buffer.max_bytes for buffer in module.plan.buffers] == [40 * 16 * 4]  # only the tanh


def test_an_expensive_value_is_not_recomputed_for_each_element_that_it_is_broadcast_to():
    module = both(lambda x, y: x.exp() * y, (M,), (N, M))
    assert module.stats.launches == 2


def test_an_elementwise_result_overwrites_an_operand_that_dies_there():
    def function(x):
        return (x.cumsum(1).softmax(1).cumsum(1)).sum(0)

    assert both(function, (N, M)).plan.arena_bytes["cpu"] <= 2 * 1536


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_an_empty_sweep_loads_nothing(backend):
    """With `K` at most 1 the index into `x` is a plain 0, so the load does not depend on the sweep."""
    points = [{N: 3, K: 0}, {N: 0, K: 0}, {N: 1, K: 1}, {N: 0, K: 1}]
    domain = {N: (0, 9), K: (0, 1)}
    both(lambda x, y: (x * y[:, None]).sum(1), (K,), (N,), domain=domain, points=points, backend=backend, debug=True)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_nor_does_one_that_is_split_in_two_or_the_epilogue_of_an_empty_row(backend):
    def function(x, one, table):
        spread = (table[(table > 0).long()] + x.sum(1).repeat(3)[:, None, None]).flatten()
        library = nox if isinstance(x, nox.Tensor) else torch
        return (spread * library.arange(spread.shape[0])).sum(), x.cumsum(1) + one, x.argsort(dim=1, stable=True) + one

    points, domain = [{K: 1, M: 5}, {K: 0, M: 0}], {K: (0, 1), M: [0, 5]}
    both(function, (2, M), (K,), (6, K), domain=domain, points=points, backend=backend, debug=True)


def test_rows_whose_length_data_decides_are_normalised():
    def function(x, keep):
        rows = x[keep].t()
        return rows.roll(1, 0).reshape(-1) + 1

    both(function, (M, N), ((M,), "bool"))


def test_a_repeat_count_from_data_is_split_off_once():
    graph = trace(lambda x, n: x.repeat_interleave(n), (M,), ((), "int64"), domain=DOMAIN, max_data_dim=64)
    assert nox.compile(graph, backend="c")(torch.arange(3.0), 2)["y0"].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_kernel_that_is_left_with_an_unused_operand_copies_the_right_one():
    def function(where):
        return lambda x, y: where(x.cumsum(0) > 0, y, y)

    run(function(nox.where), function(torch.where), (M,), (M,))


def chain(length):
    def function(x):
        for i in range(length // 4):
            x = (x + 1).flip(0).abs() if i % 8 else x - x.amax(0, keepdim=True).abs()
            x = x * 0.5
        return x

    return trace(function, (N, 8), domain=DOMAIN)


def test_the_work_of_planning_is_proportional_to_the_length():
    def calls(length):
        graph = chain(length)
        with cProfile.Profile() as profile:
            assert nox.plan(graph, backend="c").arena_bytes["cpu"] <= 4 * 512
        return pstats.Stats(profile).total_calls

    calls(160)  # fills the caches
    assert calls(1280) < 4.4 * calls(320)


def test_positions_that_the_host_computes_from_a_table_can_index_a_tensor(target):
    table = torch.randint(-99, 99, (64,))

    def model(lib):
        return lambda x: x[(lib.constant(table) if lib is nox else table) % x.shape[0]]

    check(model(nox), model(torch), (N,), domain={N: (1, 300)}, points=[{N: 1}, {N: 37}], **target)


def test_a_decision_sees_a_16_bit_float_as_it_would_be_stored(target):
    def function(a, b, c):
        last = (a * b)[:, -1]  # computed by each of its users, while its maximum is stored
        return last.amax(-1), last.argmax(-1), (c * 100).floor(), (c * 90).to(torch.int32)

    check(function, function, *[((4, 3, 50), "float16")] * 3, rtol=0, atol=0, **target)
