"""Where the fusions that save launches apply, and where not. test_triton_schedules.py checks their results."""

import pytest
import torch

import nox
from bench import cubins
from nox.codegen.triton import frame
from nox.ir.kernel import strides_of
from nox.runtime import program as P
from tests.codegen.triton.fused_cases import FUSED, gated, projected, random, rms_norm
from tests.support import N, assert_results, trace


def launches_of(graph):
    steps = P.walk(cubins.program_of(graph).steps)
    return [step for step in steps if isinstance(step, P.Launch) and step.label != "set_dims"]


def count(function, *specs, rows=8):
    return len(launches_of(trace(function, *specs, domain={N: (1, rows)})))


@pytest.mark.parametrize(("rows", "launches"), [(8, 1), (9, 2)])
def test_a_norm_is_a_prologue_only_where_rows_are_few(rows, launches):
    assert count(lambda x: gated(rms_norm(x), 64), (N, 64), rows=rows) == launches


def test_a_gear_of_few_rows_gets_the_prologue():
    graph = trace(lambda x: projected(rms_norm(x), 64), (N, 64), domain={N: (1, 99)})
    module = nox.compile(graph, backend="triton", gears=[{N: 2}])
    for rows, launches in ((2, 1), (3, 2)):
        module(torch.randn(rows, 64))
        assert module.stats.launches == launches


def test_c_keeps_the_norm_in_a_kernel_of_its_own():
    assert len(nox.compile(trace(lambda x: projected(rms_norm(x), 64), (1, 64)), backend="c").kernels) == 2


@pytest.mark.parametrize(
    "before",
    [lambda x: x - x.sum(0, keepdim=True), nox.softmax, lambda x: rms_norm(x.reshape(16, 4)).reshape(8, 8)],
    ids=["down the columns", "costly", "in groups"],
)
def test_other_reductions_stay_before_the_matmul(before):
    graph, x = trace(lambda x: projected(before(x), 16), (8, 8)), torch.randn(8, 8)
    assert len(launches_of(graph)) == 2
    assert_results(nox.compile(graph, backend="triton")(x), nox.compile(graph, backend="reference")(x)["y0"])


def test_a_prologue_rounds_its_result_as_a_kernel_that_stores_it():
    def net(x):
        return (x - x.amax(-1, keepdim=True)) @ torch.ones(16, 8).half()

    x = torch.full((3, 16), 1.0).half().index_fill(1, torch.tensor([0]), 4096)  # -4095 rounds to -4096
    graph = trace(lambda x: net(x).cast("float32"), ((3, 16), "float16"))
    assert len(launches_of(graph)) == 1
    assert_results(nox.compile(graph, backend="triton")(x), torch.full((3, 8), -15 * 4096.0), 0, 0)


def test_columns_alternate_only_if_neither_result_is_needed_alone():
    gate, up = (each.clone() for each in random(2, 64, 32))

    def net(x, keeps):
        return [(opened := x @ gate).relu() * (x @ up), *([opened] if keeps else [])]

    assert count(lambda x: net(x, False), (N, 64), rows=2**20) == 1
    for kernel in (each.kernel for each in launches_of(trace(lambda x: net(x, True), (2**20, 64)))[1:]):
        assert {strides_of(dim, kernel.rows)[-1] for dim in kernel.index_expressions() if dim != 1} == {1}


@pytest.mark.parametrize(("rows", "launches"), [(8, 1), (2**20, 2)])
def test_only_small_kernels_share_a_launch(rows, launches):
    assert count(lambda x, y: (x.exp(), y + 1), (N, 64), (N, 3), rows=rows) == launches


def test_a_kernel_does_not_join_one_whose_operand_it_overwrites():
    def net(x):
        first = x.flip(0).exp().cumsum(0)
        return first.flip(0) * 2, (first + 1).cumsum(0)

    graph, x = trace(net, (3000,)), torch.randn(3000) / 8
    assert_results(nox.compile(graph, backend="triton")(x), net(x), 1e-4, 1e-4)


def test_a_bad_index_of_a_merged_kernel_is_reported_and_its_idle_lanes_report_none():
    graph = trace(lambda x, i: (x.exp(), x[i]), (40, 8), ((2,), "int64"))
    module, x = nox.compile(graph, backend="triton"), torch.randn(40, 8)
    assert len(module.kernels) == 1
    with pytest.raises(nox.InputError, match="index 40 "):
        module(x, torch.tensor([3, 40]))
    assert_results(module(x, torch.tensor([3, -1])), [x.exp(), x[[3, -1]]])


@pytest.mark.parametrize(
    "name", ["float16 pairs after a norm", "prologue of int4 weights", "norms and a copy side by side"]
)
def test_wide_indices_stay_in_bounds(name, monkeypatch):
    monkeypatch.setattr(frame, "NARROW_LIMIT", 0)
    FUSED[name].check(backend="triton", debug=True)


@pytest.mark.slow
def test_a_long_prologue_of_several_rows_builds_without_spills():
    graph = trace(lambda x: gated(rms_norm(x), 512), (N, 2048), domain={N: (1, 8)})
    assert [each.problems for each in cubins.check([cubins.program_of(graph)]) if each.problems] == []
