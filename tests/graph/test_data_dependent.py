import itertools

import pytest
import torch

import nox
from tests.graph.flow import INT, lists
from tests.support import N, assert_results, trace


def test_kernels_run_behind_nonzero_compress_and_topk(target):
    def program(x, k):
        return (x > 0).nonzero() * 2, (nox.compress(x, x > 0) * 2 + 1).sum(), x.topk(k)[0].exp()

    module = nox.compile(trace(program, (N,), INT, domain={N: (1, 9)}), **target)
    with pytest.raises(nox.ShapeError, match="k is 4"):
        module(torch.ones(3), 4)
    for x, k in ((torch.randn(9), 3), (-torch.ones(2), 0), (torch.ones(1), 1)):
        assert_results(module(x, k), [(x > 0).nonzero() * 2, (x[x > 0] * 2 + 1).sum(), x.topk(k)[0].exp()])


def test_a_range_from_data_needs_a_bound_and_keeps_to_it(target):
    with pytest.raises(nox.DomainError, match="max_data_dim"):
        nox.plan(trace(lambda n: nox.arange(n).cumsum(0) * 2, INT))
    module = nox.compile(trace(lambda n: nox.arange(n).cumsum(0) * 2, INT, max_data_dim=4), **target)
    with pytest.raises(nox.DomainError, match="5, but max_data_dim is 4"):
        module(5)
    assert [lists(module(n)) for n in (4, 0)] == [[[0, 2, 6, 12]], [[]]]


@pytest.mark.parametrize("fixed", [None, 1, -(2**62)])
def test_a_range_from_data_is_right_or_refused_at_the_ends_of_int64(fixed):
    module = nox.compile(trace(lambda a, b, c: nox.arange(a, b, fixed or c), INT, INT, INT, max_data_dim=50))
    ends, steps = [-(2**63), -(2**62), -3, 7, 10, 2**62, 2**63 - 1], [-(2**63), -2, 1, 2**62, 2**63 - 1]
    for start, end, step in itertools.product(ends, ends, [fixed] if fixed else steps):
        if abs(end - start) > 2**62:
            with pytest.raises(nox.ShapeError, match=r"2\*\*62 apart"):
                module(start, end, step)
        elif not range(start, end, step)[50:]:
            assert lists(module(start, end, step)) == [list(range(start, end, step))]


def test_nms_keeps_boxes_by_falling_score(target):
    def program(boxes, scores, classes):
        kept = nox.nms(boxes, scores, 0.5)
        options = ({"score_threshold": 2.5}, {"max_output": 1}, {"classes": classes})
        return kept, scores[kept] * 2, *(nox.nms(boxes, scores, 0.5, **each) for each in options)

    module = nox.compile(trace(program, (N, 4), (N,), ((N,), "int64"), domain={N: (1, 8)}), **target)
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    found = module(boxes, torch.tensor([1.0, 2, 3]), torch.tensor([0, 1, 0]))
    assert lists(found) == [[2, 1], [6, 4], [2], [2], [2, 1, 0]]
