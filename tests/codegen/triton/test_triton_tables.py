"""Kernels that read their dims from memory, and that are given more programs than they need."""

import pytest
import torch

import nox
from bench import cubins
from tests.codegen.triton.ptx_machine import emulated
from tests.codegen.triton.tables import reading_tables
from tests.codegen.triton.test_triton_schedules import CASES, run, sources
from tests.interpreter import surplus_programs
from tests.runtime.test_cuda_waits import TABLE, counting
from tests.support import M, N, assert_results, trace


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case.points) > 1])
def test_results_match_and_surplus_programs_touch_nothing(name):
    with reading_tables(), surplus_programs():
        module, launches = run(CASES[name], CASES[name].points[:1])
    assert "tl.load(dims" in sources(module)
    assert [launch.raced_bytes() for launch in launches] == [0] * len(launches)


def test_the_built_kernels_of_a_loop_return_once_it_has_ended():
    with emulated():
        assert_results(nox.compile(counting(20), backend="triton")(3), (torch.tensor(3), TABLE[:3]))


def test_a_dim_from_the_table_is_still_known_to_be_a_multiple_of_16():
    graph = trace(lambda x: x.t() + 1, (N, M), domain={N: [64, 128], M: [256, 1024]})
    with reading_tables():
        _, checked = cubins.check([cubins.program_of(graph)], ["sm_90"])
    assert "tl.load(dims" in checked.printed.source
    assert cubins.WIDE_LOAD.search(checked.built.ptx) and cubins.WIDE_STORE.search(checked.built.ptx)
