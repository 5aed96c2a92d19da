"""A quick seeded slice of `python -m tests.fuzz --ranks 2`. With `--planted` that shows that it catches faults."""

from dataclasses import replace

import pytest

from tests.fuzz import generator, meshes
from tests.sharding.team import on_ranks


def compare_until_reached(wanted, moves, graphs, backend, first_seed=0):
    """Which seed reaches what depends on the rules, so a new rule only makes this take another case or two."""
    missing = set(wanted)
    for seed in range(first_seed, first_seed + 20):
        case = replace(generator.generate(seed, graphs, large=0, only=[moves], steps=(3, 5)), options={})
        for message, counts in on_ranks(2, meshes.tally, case, backend):
            assert message is None, f"\n{case}\n{message}"
            missing -= set(+counts)
        if not missing:
            return
    pytest.fail(f"no case reached {missing}")


@pytest.mark.parametrize(
    ("moves", "wanted"),
    [
        ("permute reshape slice_axis concatenate arithmetic", ["all_to_alls", "outer factors", "symbolic shares"]),
        ("matmul gather scatter reduce", ["partial Gather", "partial Matmul", "partial Scatter"]),
        ("loop branch state arithmetic reduce", ["collectives in If", "collectives in Loop", "split carry"]),
    ],
    ids=["views", "sums", "control"],
)
def test_the_reference_agrees_with_torch_on_every_rank(moves, wanted):
    compare_until_reached(wanted, moves, 4, "reference")


def test_generated_c_agrees_with_torch_on_every_rank():
    compare_until_reached(["collectives in a commit", "split state"], "state arithmetic reduce", 2, "c", first_seed=4)
