"""`make test` and `make test-slow` divide the suite between them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

def test_plain(): ...

@pytest.mark.slow
def test_large(): ...

@pytest.mark.parametrize("n", [*range(9), pytest.param(9, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_cases(backend, n): ...
"""


@pytest.fixture
def collect(tmp_path, monkeypatch):
    monkeypatch.delenv("NOX_SLOW_ONE_IN", raising=False)
    (tmp_path / "test_suite.py").write_text(SUITE)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def collect(*arguments, **settings):
        command = [sys.executable, "-m", "pytest", "-p", "tests.sampling", "--collect-only", "-q", *arguments]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment | settings, text=True)
        return [line.removeprefix("test_suite.py::") for line in printed.splitlines() if "::" in line]

    return collect


def test_each_test_is_in_one_part_and_the_quick_part_has_a_case_for_each_back_end(collect):
    quick, slow = collect("-m", "not slow"), collect("-m", "slow")
    assert sorted(quick + slow) == sorted(collect())
    assert sorted(name.partition("-")[0] for name in quick) == ["test_cases[c", "test_cases[triton", "test_plain"]


def test_a_share_of_the_slow_tests_leaves_the_quick_ones_whole(collect):
    quick, everything, some = collect("-m", "not slow"), collect(), collect(NOX_SLOW_ONE_IN="4")
    assert {*quick} < {*some} < {*everything}


def test_picked_tests_are_not_sampled(collect):
    assert len(collect("-m", "not slow", "-k", "cases")) == 2 * 9
    assert len(collect("-m", "not slow", "test_suite.py")) == 2 * 9 + 1
