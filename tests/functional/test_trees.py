"""Ensembles of trees, against their definition."""

import math

import pytest
import torch

import nox
from tests.fuzz import forests
from tests.support import N, trace

BACKENDS = ("reference", "c", "triton")
# (trees, targets, depth, votes, op)
ENSEMBLES = {
    "one deep tree": (1, 1, 30, "all", "add"),
    "one stump": (1, 1, 1, "all", "add"),
    "three trees of sparse leaves": (3, 5, 6, "some", "min"),
    "a forest of many classes": (11, 37, 10, "all", "add"),
    "boosted trees": (50, 4, 3, "tree's", "max"),
    "so many that they are cut into parts": (600, 1, 2, "all", "add"),
    "only leaves": (9, 2, 0, "one", "max"),
    "no trees": (0, 2, 0, "all", "min"),
}


def compiled(trees, targets, op, dtype, **options):
    graph = trace(lambda x: forests.build(x, trees, targets, op), ((N, 4), dtype), domain={N: (0, 3000)})
    return nox.compile(graph, **options)


def rows(count, choices, dtype):
    picks = torch.randint(len(choices), (count, 4), generator=torch.Generator().manual_seed(count))
    return torch.tensor(choices, dtype=torch.float64)[picks].to(getattr(torch, dtype))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ENSEMBLES)
def test_every_row_reaches_its_leaves(name, backend):
    count, targets, depth, votes, op = ENSEMBLES[name]
    trees = forests.grow(3, count, 4, targets, depth, votes)
    module = compiled(trees, targets, op, "float32", backend=backend)
    for x in (rows(n, forests.THRESHOLDS, "float32") for n in (0, 1, 37)):
        assert torch.equal(module(x)["y0"], forests.walk(x, trees, targets, op))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_threshold_is_not_rounded_to_the_type_of_the_features(dtype, backend):
    thresholds = (0.1, -0.1, 0.7, 1e-60, -1e-60, 0.0, 1e300, -1e300, math.inf, -math.inf, math.nan)
    trees = forests.grow(1, 40, 4, 1, 4, thresholds=thresholds)
    x = rows(60, thresholds, dtype)
    x = torch.cat([x, x.nextafter(x + math.inf), x.nextafter(x - math.inf), x.nan_to_num()])
    assert torch.equal(compiled(trees, 1, "add", dtype, backend=backend)(x)["y0"], forests.walk(x, trees, 1, "add"))


def test_zero_is_not_below_zero_where_subnormal_numbers_are_flushed():
    trees, x = forests.grow(0, 9, 4, 1, 3, thresholds=[0.0]), rows(20, (-1, 0, 1), "float32")
    module = compiled(trees, 1, "add", "float32", backend="c")
    is_flushing = torch.set_flush_denormal(True)
    try:
        assert torch.equal(module(x)["y0"], forests.walk(x, trees, 1, "add"))
        assert (torch.tensor(1e-40) * 2 == 0) == is_flushing
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("count", [1, 2000])
def test_threads_share_blocks_of_rows_and_parts_of_the_trees(count):
    trees = forests.grow(0, count, 4, 1, 8)
    modules = [compiled(trees, 1, "add", "float32", backend=backend, threads=3) for backend in ("reference", "c")]
    for x in (rows(n, forests.THRESHOLDS, "float32") for n in ((2999, 1025) if count == 1 else (1, 2, 5))):
        assert torch.equal(*(module(x)["y0"] for module in modules))


def test_a_boosted_tree_stores_one_value_a_leaf_however_many_classes_there_are():
    trees = forests.grow(0, 400, 4, 200, 3, "tree's", ["LEQ"])
    splits = len(forests.as_forest(trees, 200).modes)
    assert compiled(trees, 200, "add", "float32", backend="c").plan.weight_bytes["cpu"] < 40 * splits
