"""A quick seeded slice of `python -m tests.fuzz --ranks 2`. With `--planted` that shows that it catches faults."""

from dataclasses import replace

import pytest

from tests.fuzz import generator, meshes
from tests.sharding.team import on_ranks


def reached(seed, moves, graphs, backend, gradients=False):
    case = generator.generate(seed, graphs, large=0, only=[moves], steps=(3, 5), gradients=gradients)
    outcomes = on_ranks(2, meshes.tally, replace(case, options={}), backend)
    for message, _ in outcomes:
        assert message is None, f"\n{case}\n{message}"
    return {kind for kind, count in outcomes[0][1].items() if count}


@pytest.mark.parametrize(
    ("seed", "moves", "wanted"),
    [
        (0, "permute reshape slice_axis concatenate arithmetic", {"all_to_alls", "outer factors", "symbolic shares"}),
        (0, "matmul gather scatter reduce", {"partial Gather", "partial Matmul", "partial Scatter"}),
        (0, "loop branch state arithmetic reduce", {"collectives in If", "collectives in Loop", "split carry"}),
    ],
    ids=["views", "sums", "control"],
)
def test_the_reference_agrees_with_torch_on_every_rank(seed, moves, wanted):
    assert wanted <= reached(seed, moves, 4, "reference")


def test_generated_c_agrees_with_torch_on_every_rank():
    assert {"collectives in a commit", "split state"} <= reached(0, "state arithmetic reduce", 2, "c")
