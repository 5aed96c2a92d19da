"""Models give one process's results on several ranks, and get the usual splits."""

import pytest
import torch

import nox
from tests.sharding.models import assert_as_one_process, conv_graph, kinds, transformer_graph
from tests.sharding.team import on_ranks


def run_transformer(mesh, **options):
    calls = [(torch.randint(501, shape),) for shape in [(1, 1), (3, 7), (4, 32)]]
    return assert_as_one_process(mesh, transformer_graph(), calls, 1e-4, **options).plan


def run_conv_net(mesh):
    return assert_as_one_process(mesh, conv_graph(), [(torch.randn(n, 3, 24, 24),) for n in (1, 5, 8)]).plan


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_transformer_is_split_by_columns_and_then_by_rows(ranks):
    plans, whole = on_ranks(ranks, run_transformer), nox.plan(transformer_graph())
    assert all(kinds(plan) == ["all_reduce"] * 5 + ["all_gather"] for plan in plans)
    assert sum(plan.weight_bytes["cpu"] for plan in plans) < 1.2 * whole.weight_bytes["cpu"]
    assert plans[0].collectives == nox.plan(transformer_graph(), mesh=ranks).collectives


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_conv_net_is_split_by_its_batch(ranks):
    for plan in on_ranks(ranks, run_conv_net):
        assert kinds(plan) == ["all_gather"]
        assert [(x.kind, x.axis) for x in plan.splits if x.role == "input"] == [("split", 0)]


@pytest.mark.parametrize(
    "options",
    [
        {"shard": {"ids": 0}},
        {"shard": {"ids": 1}},
        {"shard": {"blocks.0.up.weight": 1, "blocks.1.q.weight": None, "table.weight": 1}},
        {"backend": "reference"},
        {"backend": "triton", "gears": [{"batch": 3, "length": 7}]},
    ],
)
def test_pins_and_back_ends_change_no_result(options):
    assert on_ranks(2, run_transformer, **options)[0].collectives
