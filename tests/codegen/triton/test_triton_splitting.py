"""Sums that several programs share."""

import pytest
import torch

import nox
from nox.codegen.triton import splitting
from nox.errors import InputError
from nox.runtime import triton_math
from tests.codegen.triton.ptx_machine import emulated
from tests.codegen.triton.races import watched
from tests.support import N, assert_results, trace

WEIGHTS = torch.randn(1000, 24, generator=torch.Generator().manual_seed(0)) / 30


def layer(x, weights=WEIGHTS):
    return (x @ weights).tanh() + x[:, :24]


def compiled(function=layer, *specs, **options):
    return nox.compile(trace(function, (N, 1000), *specs, domain={N: (9, 300)}), backend="triton", **options)


@pytest.mark.parametrize("debug", [False, True])
def test_programs_share_a_sum_without_a_race_call_after_call(debug):
    module = compiled(debug=debug)
    for rows in (9, 300, 40, 9):
        x = torch.randn(rows, 1000)
        with watched() as launches:
            assert_results(module(x), layer(x), 2e-5, 2e-5)
        assert [launch.raced_bytes() for launch in launches] == [0]
    assert len(launches[0].order) > 1


def test_the_result_does_not_depend_on_which_program_is_last():
    module, x = compiled(), torch.randn(9, 1000)
    with watched():
        shuffled = module(x)["y0"]
    assert torch.equal(module(x)["y0"], shuffled)


@pytest.mark.parametrize("fault", ["no barrier", "relaxed", "too early"])
def test_the_watch_sees_partial_sums_that_are_read_out_of_order(fault, monkeypatch):
    def is_last(counter, parts):
        if fault != "no barrier":
            triton_math.tl.debug_barrier()
        before = triton_math.tl.atomic_add(counter, 1, sem="relaxed" if fault == "relaxed" else "acq_rel")
        return before == parts - (2 if fault == "too early" else 1)

    monkeypatch.setattr(triton_math, "is_last", is_last)
    with watched() as launches:
        compiled()(torch.randn(9, 1000))
    assert launches[0].raced_bytes() > 0


def test_counters_are_cleared_in_a_shared_arena():
    arena, x = torch.empty(2**22, dtype=torch.uint8), torch.randn(9, 1000)
    module = compiled(arena=arena)
    arena.fill_(1)
    assert_results(module(x), layer(x), 2e-5, 2e-5)


def test_counters_are_cleared_after_a_call_that_ended_within_a_launch(monkeypatch):
    module, x, real = compiled(), torch.randn(9, 1000), triton_math.is_last

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(triton_math, "is_last", interrupted)
        module(x)
    assert_results(module(x), layer(x), 2e-5, 2e-5)


def test_a_saved_module_keeps_its_counters_apart_from_its_fault_words(tmp_path):
    compiled(lambda x, i: layer(x)[i], ((2,), "int64")).save(tmp_path / "module")
    module, x = nox.load(tmp_path / "module"), torch.randn(9, 1000)
    with pytest.raises(InputError, match="index 9 "):
        module(x, torch.tensor([0, 9]))
    assert_results(module(x, torch.tensor([0, 8])), layer(x)[[0, 8]], 2e-5, 2e-5)


def test_the_built_kernel_orders_its_warps_around_the_counter():
    x = torch.randn(9, 1000).half()
    with emulated():
        module = nox.compile(trace(lambda x: layer(x, WEIGHTS.half()), ((9, 1000), "float16")), backend="triton")
        for _ in range(2):
            assert_results(module(x), layer(x.float(), WEIGHTS.half().float()).half(), 2e-3, 2e-3)
    assert any(buffer.name == splitting.counters_of("cpu").name for buffer in module.plan.buffers)
