"""Top-k keeps a few candidates in place of sorting the row, and must give the same positions as the stable sort."""

import pytest
import torch

import nox
from tests.support import trace


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(largest):
    def both(x, k):
        return x.topk(k, largest=largest).indices, x.cast("int64").topk(3, largest=largest).indices

    module = nox.compile(trace(both, (5, "length"), ((), "int64"), domain={"length": (3, 2000)}), debug=True)
    for length in (3, 70, 2000):
        ramp, ties = torch.arange(length) * 1.0, torch.randint(-2, 3, (length,)) * 1.0
        x = torch.stack([torch.randn(length) * 99, ramp, -ramp, ties, ties / ties.roll(1)])
        for k in {0, 1, min(40, length), length // 2, length}:
            found = module(x, k)
            assert torch.equal(found["y0"], x.argsort(dim=1, descending=largest, stable=True)[:, :k])
            assert torch.equal(found["y1"][:4], x[:4].long().argsort(dim=1, descending=largest, stable=True)[:, :3])
