"""How long rows are shared among programs. test_triton_schedules.py checks the results of each way."""

import math

import pytest
import torch

import nox
from bench import cubins
from nox import symbolic as S
from nox.codegen.triton import frame, printer
from nox.codegen.triton.spec import GPU_SPECS, Settings
from nox.functional.reductions import position_of_extreme
from nox.runtime.program import Launch
from tests.codegen.triton.long_row_cases import LONG_ROWS
from tests.support import K, M, N, assert_results, check, trace

VOCABULARY = 128256


def grids(function, *specs, domain=None, value=None):
    """The programs of each launch that has any, where every dim has the value."""
    program = cubins.program_of(trace(function, *specs, domain=domain))
    settings, counts = Settings(program.function.domain, (GPU_SPECS["sm_90"],)), []
    for launch in (step for step in program.steps if isinstance(step, Launch) and step.label != "set_dims"):
        (grid,) = printer.print_kernel(launch, "kernel", settings).grid
        grid = S.substitute(grid, dict(zip(launch.kernel.dims, launch.dims)))
        counts.append(S.evaluate(grid, dict.fromkeys(S.symbols(grid), value)))
    return [count for count in counts if count]


def test_top_k_of_a_vocabulary_takes_three_launches_whose_work_follows_k():
    def best(k):
        specs = (1, VOCABULARY), (K,)
        return grids(lambda x, k: x.topk(k.dims[0])[1], *specs, domain={K: (1, VOCABULARY)}, value=k)

    few, whole = best(50), best(VOCABULARY)
    assert len(few) == len(whole) == 3 and min(whole) > 132 and few[-1] < whole[-1] / 50


@pytest.mark.parametrize("function", [nox.cumsum, nox.amax, nox.sum, nox.argmax, nox.argmin])
def test_one_long_row_fills_the_gpu_and_a_short_one_takes_one_launch(function):
    def along(length):
        return grids(lambda x: function(x, 1), (1, N), domain={N: (1, VOCABULARY)}, value=length)

    assert len(along(VOCABULARY)) == 2 and along(VOCABULARY)[0] > 99 and along(50) == [1]


@pytest.mark.parametrize("function", [nox.cumsum, nox.argsort, nox.amax])
def test_rows_that_fill_the_gpu_stay_whole(function):
    assert len(grids(lambda x: function(x, 1), (512, 20000))) == 1


def test_a_long_product_does_not_overflow_after_a_zero():
    x = torch.full((6000,), 1.5, dtype=torch.float64).index_fill(0, torch.tensor(0), 0)
    module = nox.compile(trace(lambda x: x.cumprod(0), ((6000,), "float64")), backend="triton")
    assert_results(module(x), torch.zeros_like(x))


def test_the_best_of_several_groups_meet_in_the_last_pass():
    x = torch.zeros(4400).index_fill(0, torch.tensor([5, 1030, 4399]), 1).index_fill(0, torch.tensor(3000), math.nan)
    module = nox.compile(trace(lambda x: x.topk(6)[1], (4400,)), backend="triton")
    assert module(x)["y0"].tolist() == [3000, 5, 1030, 4399, 0, 1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int8", "int32", "uint32", "bool"])
def test_a_long_argmax_finds_the_first_or_last_of_equal_extremes(dtype):
    def positions(x):
        return tuple(position_of_extreme(op, x, 1, last=last) for op in ("min", "max") for last in (False, True))

    kind = nox.DataType.of(dtype)
    if kind.is_float:
        odd = [[0.0, -0.0], [-math.inf], [-1, -2, math.inf], [math.nan, -math.nan, math.inf, -math.inf], [1e-40, 0]]
    else:
        odd = [kind.limits, kind.limits[:1], kind.limits[1:], [0, 1], [0]]
    x = torch.stack([torch.tensor(row, dtype=torch.float64)[torch.randint(len(row), (1030,))] for row in odd])
    graph, x = trace(positions, ((5, M), dtype), domain={M: (1, 20000)}), x.to(kind.torch)
    assert_results(nox.compile(graph, backend="triton")(x), list(nox.compile(graph, backend="reference")(x).values()))


def test_a_search_that_only_resembles_argmax_is_left_alone():
    def first_at_peak(x, y):
        return nox.where(x == y.amax(), nox.arange(M), 7).amin()

    module = nox.compile(trace(first_at_peak, (M,), (M,), domain={M: (1, 20000)}), backend="triton")
    assert module(torch.arange(9.0), torch.full((9,), 2.0))["y0"] == 2


def test_a_gear_may_make_long_rows_short():
    def ordered(x):
        return x.sort(1)[0].cumsum(1), x.amax(1)

    points = [{M: 1}, {M: 130}]
    check(ordered, ordered, (2, M), domain={M: (1, 9000)}, points=points, gears=points, atol=1e-4, backend="triton")


@pytest.mark.parametrize("name", ["merged top-k", "chunked scan"])
def test_wide_indices_give_the_same_results_and_stay_in_bounds(name, monkeypatch):
    monkeypatch.setattr(frame, "NARROW_LIMIT", 0)
    LONG_ROWS[name].check(LONG_ROWS[name].points[:1], backend="triton", debug=True)
