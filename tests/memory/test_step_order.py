import torch

import nox
from tests.support import N, check, trace

DOMAIN = {N: (1, 64)}


def test_each_wide_branch_is_finished_before_the_next_begins():
    up, down = torch.randn(4, 8, 256) / 4, torch.randn(4, 256, 8) / 16

    def function(x):
        wide = [x.roll(i, 0).cumsum(0) @ up[i] for i in range(4)]
        a, b, c, d = (wide[i] @ down[i] for i in range(4))
        return (a + b) * (c + d)

    module = check(function, function, (N, 8), domain=DOMAIN, points=[{N: 5}, {N: 64}], atol=1e-2, backend="c")
    assert module.plan.arena_bytes["cpu"] < 2 * 64 * 256 * 4


def test_the_given_order_stays_when_no_other_is_better():
    def function(x):
        first, second = nox.cumsum(x, 1, name="first"), nox.cumprod(x, 1, name="second")
        return second.flip(0) + first.flip(1) + first + second

    plan = nox.plan(trace(function, (N, 8), domain=DOMAIN), backend="c")
    assert [buffer.name for buffer in sorted(plan.buffers, key=lambda buffer: buffer.first_step)] == ["first", "second"]
