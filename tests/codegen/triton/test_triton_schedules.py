"""Every schedule and template against the reference, in the interpreter, with programs in shuffled order."""

from dataclasses import replace

import pytest
import torch

import nox
from nox.codegen.triton import frame, printer
from nox.codegen.triton.tile import Side
from nox.errors import CompileError, InputError
from tests.codegen.triton import cases
from tests.codegen.triton.attention_cases import ATTENTION
from tests.codegen.triton.cases import attend
from tests.codegen.triton.conv_cases import CONVS
from tests.codegen.triton.fused_cases import FUSED
from tests.codegen.triton.long_row_cases import LONG_ROWS
from tests.codegen.triton.mask_cases import MASKS
from tests.codegen.triton.matmul_cases import MATMULS
from tests.codegen.triton.quantised_cases import QUANTISED
from tests.codegen.triton.races import watched
from tests.support import N, assert_results, trace

CASES = cases.CASES | QUANTISED | MATMULS | FUSED | ATTENTION | LONG_ROWS | CONVS | MASKS


def run(case, points=None, **options):
    """Compares the case with the reference, and returns its module and its launches."""
    with watched() as launches:
        return case.check(points, backend="triton", **options), launches


def sources(module):
    return "\n".join(kernel.source for kernel in module.kernels)


@pytest.mark.parametrize("name", CASES)
def test_results_match_and_no_programs_race(name):
    module, launches = run(CASES[name])
    assert CASES[name].shows in sources(module)
    assert not module.library_calls
    assert [launch.raced_bytes() for launch in launches] == [0] * len(launches)
    if name not in ("scalar", "scatter product", "sort of integers"):  # each of these is one row
        assert max(len(launch.order) for launch in launches) > 1


@pytest.mark.parametrize(
    "name",
    [
        *cases.CASES,
        *ATTENTION,
        "int8 matmul of any size",
        "int8 conv",
        "int4 weights",
        "one row in parts",
        "int8 matmul in parts",
    ],
)
def test_wide_indices_give_the_same_results_and_stay_in_bounds(name, monkeypatch):
    monkeypatch.setattr(frame, "NARROW_LIMIT", 0)
    module, _ = run(CASES[name], CASES[name].points[:1], debug=True)
    assert "nm.checked" in sources(module)


@pytest.mark.parametrize(
    "name",
    [
        "map",
        "transpose",
        "softmax",
        "down columns",
        "matmul",
        "causal attention",
        "scan",
        "int8 matmul",
        "int4 weights",
    ],
)
@pytest.mark.parametrize("choice", [1, -1])
def test_other_variants_give_the_same_results(name, choice, monkeypatch):
    def only_the_chosen(launch, settings):
        options = printer.candidates(launch, replace(settings, interpreted=False))
        return [(1, options[choice % len(options)])]

    monkeypatch.setattr(printer, "schedules", only_the_chosen)
    run(CASES[name], CASES[name].points[:1])


def test_the_watch_sees_a_race():
    module = nox.compile(
        trace(lambda x, i, y: nox.index_copy(x, 0, i, y), (4,), ((2000,), "int64"), (2000,)), backend="triton"
    )
    with watched() as launches:
        module(torch.zeros(4), torch.zeros(2000, dtype=torch.int64), torch.ones(2000))
    assert launches[-1].raced_bytes() == 4


def test_debug_stops_an_access_outside_its_buffer(monkeypatch):
    real = Side.enter
    monkeypatch.setattr(
        Side, "enter", lambda *args: [(name, text.replace("< N", "<= N")) for name, text in real(*args)]
    )
    module = nox.compile(trace(lambda x: x + 1, (N,), domain={N: (1, 50)}), backend="triton", debug=True)
    with pytest.raises(CompileError, match="element 7 "):
        module(torch.zeros(7))


@pytest.mark.parametrize(
    "function", [lambda x, i: x[i], lambda x, i: x[i].sum(1), lambda x, i: x.t() @ x + x[i].sum(0)]
)
def test_a_bad_index_is_reported_and_the_next_call_works(function):
    module = nox.compile(trace(function, (10, 64), ((90,), "int64")), backend="triton")
    x, good = torch.randn(10, 64), torch.randint(-10, 10, (90,))
    for bad in (10, -11, 2**40):
        with pytest.raises(InputError, match=f"index {bad} "):
            module(x, good.index_fill(0, torch.tensor([77]), bad))
    assert_results(module(x, good), function(x, good), 1e-4, 1e-4)


def test_a_factor_beyond_32_bits_makes_indices_wide_even_where_it_multiplies_only_0():
    graph = trace(lambda x: nox.arange(x.nonzero().shape[0]) * (2**31 + 5), (N,), domain={N: (1, 2)})
    module = nox.compile(graph, backend="triton", gears=[{N: 1}])
    assert [module(torch.ones(n))["y0"].tolist() for n in (1, 2)] == [[0], [0, 2**31 + 5]]


def test_a_causal_mask_saves_the_loads_of_hidden_keys():
    def loaded_bytes(**options):
        graph = trace(lambda *qkv: attend(*qkv, **options), *[(N, 16)] * 3, domain={N: (1, 256)})
        module = nox.compile(graph, backend="triton")
        with watched() as launches:
            module(*torch.randn(3, 256, 16))
        return sum(part.size for parts in launches[-1].reads.values() for part in parts)

    assert loaded_bytes(is_causal=True) < 0.7 * loaded_bytes()


def test_a_finite_mask_hides_no_keys_because_a_row_may_have_nothing_else():
    def masked(q, k, v, bias):
        below = nox.full((70, 70), True).tril()
        return nox.softmax(nox.where(below, q @ k.t() + bias, -1e9)) @ v

    module = nox.compile(trace(masked, (70, 8), (70, 8), (70, 8), (70,)), backend="triton")
    q, k, v = torch.randn(3, 70, 8)
    result = module(q, k, v, torch.full((70,), -torch.inf))["y0"]
    torch.testing.assert_close(result[0], v[1:].mean(0))
