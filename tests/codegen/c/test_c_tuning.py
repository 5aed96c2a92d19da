import pytest
import torch
import torch.nn.functional as F

import nox
from nox.codegen.c import tuning
from tests.support import N, assert_results, trace

WEIGHTS = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)) / 14


def graph(most):
    def layer(x):
        heads = (x @ WEIGHTS).reshape([-1, 4, 64]).transpose(0, 1)
        return nox.scaled_dot_product_attention(heads, heads, heads)

    return trace(layer, (N, 200), domain={N: (1, most)})


def assert_right(module, rows):
    x = torch.randn(rows, 200)
    heads = (x @ WEIGHTS).reshape(-1, 4, 64).transpose(0, 1)
    assert_results(module(x), F.scaled_dot_product_attention(heads, heads, heads), atol=1e-4)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path))


def test_the_fastest_variant_is_kept_and_is_not_timed_again(monkeypatch):
    winners, timed = [], tuning.timed

    def last_is_fastest(contests, *rest):
        seconds = timed(contests, *rest)
        assert all(min(each) > 0 for each in seconds) and len(contests) == 2
        winners.extend(printed[-1].lines for printed in contests.values())
        return [[*each[:-1], 0] for each in seconds]

    monkeypatch.setattr(tuning, "timed", last_is_fastest)
    module = nox.compile(graph(900), backend="c", tune=True)
    sources = "".join(kernel.source for kernel in module.kernels)
    assert len(winners) == 2 and all(line in sources for lines in winners for line in lines)
    assert module.plan.thread_scratch_bytes == nox.plan(graph(900), backend="c", tune=True).thread_scratch_bytes
    for rows in (1, 77, 900):
        assert_right(module, rows)
    again = nox.compile(graph(900), backend="c", tune=True)
    assert len(winners) == 2 and "".join(kernel.source for kernel in again.kernels) == sources


def test_a_module_for_debugging_is_not_tuned_and_says_so():
    with pytest.warns(UserWarning, match="default schedules"):
        assert_right(nox.compile(graph(9), backend="c", tune=True, debug=True), 9)
