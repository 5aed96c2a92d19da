import functools
import random

import pytest
import torch

import nox
from tests.graph.flow import BOOL, INT, cond, lists, repeat
from tests.support import N, check, trace

DOMAIN = {N: (1, 8)}
POINTS = [{N: 1}, {N: 5}]


def test_branches_differ_in_length_and_may_return_an_outer_tensor(target):
    graph = trace(lambda x, c: cond(c, lambda: x, lambda: nox.cat([x, -x]))[0] + 1, (N,), INT, domain=DOMAIN)
    module = nox.compile(graph, **target)
    assert [lists(module(torch.ones(2), c)) for c in (-3, 0)] == [[[2, 2]], [[2, 2, 0, 0]]]


def test_a_decided_condition_is_folded_even_if_the_other_branch_is_ill_shaped(target):
    def program(x):
        return cond(N < 9, lambda: x * 2, lambda: x @ torch.ones(7, 7))

    module = check(program, lambda x: x * 2, (N, 3), domain=DOMAIN, points=POINTS, **target)
    assert module.source == nox.compile(trace(lambda x: x * 2, (N, 3), domain=DOMAIN), **target).source


def test_iteration_counts_come_from_a_constant_a_dim_a_tensor_or_the_first_carry(target):
    def program(x, n):
        doubled = [repeat(iterations, [x], lambda _, y: y * 2)[0] for iterations in (0, 3, N, n)]
        return *doubled, repeat(None, [n, x], lambda _, count, y: (count, y * 2))[1]

    module = nox.compile(trace(program, (N,), INT, domain=DOMAIN), **target)
    for n, factor in ((4, 16), (0, 1), (-2, 1)):
        assert lists(module(torch.ones(2), n)) == [[k, k] for k in (1, 8, 4, factor, factor)]


def test_carries_swap_and_trailing_ones_pass_through(target):
    def program(a, b, c, n):
        return repeat(n, [a, b, a, c], lambda _, p, q, total, step: (q, p, total + step))

    module = nox.compile(trace(program, INT, INT, INT, INT), **target)
    assert [lists(module(1, 2, 10, n)) for n in (0, 1, 4)] == [[1, 2, 1, 10], [2, 1, 11, 10], [1, 2, 41, 10]]


def test_data_ends_a_loop_that_collects_up_to_a_bound(target):
    def halve(loop, y):
        loop.collect(y + loop.iteration, max_length=4)
        loop.continue_if(y > 1)
        return y // 2

    module = nox.compile(trace(lambda x: repeat(None, [x], halve), INT), **target)
    with pytest.raises(nox.DomainError, match="collects more than 4"):
        module(16)
    assert [lists(module(n)) for n in (8, 1)] == [[0, [8, 5, 4, 4]], [0, [1]]]


def test_a_carry_grows_up_to_a_bound(target):
    def program(x, n):
        return repeat(n, [x], lambda _, y: nox.cat([y, y[-1:] * 2]), grow=(0, 0, 4))

    module = nox.compile(trace(program, (1,), INT), **target)
    with pytest.raises(nox.DomainError, match="reaches 5, past its bound of 4"):
        module(torch.ones(1), 4)
    assert [lists(module(torch.ones(1), n)) for n in (3, 0)] == [[[1, 2, 4, 8]], [[1]]]


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_invariant_work_is_hoisted_and_counters_stay_on_the_host(backend):
    def program(x, w, by_hand):
        before = (w @ w.tanh()).softmax(-1) if by_hand else None

        def step(loop, y):
            change = before if by_hand else (w @ w.tanh()).softmax(-1)
            return cond((loop.iteration + N) % 2 == 0, lambda: y + change, lambda: y - change)

        return repeat(N, [w], step)

    launches, w = [], torch.randn(4, 4)
    for by_hand in (True, False):
        graph = trace(functools.partial(program, by_hand=by_hand), (N,), (4, 4), domain=DOMAIN)
        module = nox.compile(graph, backend=backend)
        torch.testing.assert_close(module(torch.ones(7), w)["y0"], w - (w @ w.tanh()).softmax(-1))
        launches.append(module.stats.launches)
        assert "storage.integers" not in module.source  # which is how the host reads from the device
    assert launches[0] == launches[1]


def test_branches_share_workspace_and_a_loop_reuses_its_own():
    def arena(program):
        return nox.plan(trace(program, (64, 64), BOOL)).arena_bytes["cpu"]

    def work(x):
        return (x @ x @ x @ x).tanh()

    one = arena(lambda x, c: cond(c, lambda: work(x), lambda: x))
    assert arena(lambda x, c: cond(c, lambda: work(x), lambda: work(x.T))) < 2 * one
    assert arena(lambda x, c: cond(c, lambda: work(x), lambda: work(x) * 2)) == one > 0
    assert len({arena(lambda x, c, n=n: repeat(n, [x], lambda _, y: work(y))) for n in (2, 1000)}) == 1


def leak(x, c):
    inner = []
    cond(c, lambda: inner.append(x * 2) or x, lambda: x)
    return inner[0] + 1


def unfinished(x, c):
    with nox.If(c).then():
        return x


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, c: cond(c, lambda: (x, x), lambda: x), "2 outputs but the else branch 1"),
        (lambda x, c: cond(c, lambda: x, lambda: x.sum()), "not in rank, type or device"),
        (lambda x, c: cond(x, lambda: x, lambda: x), "one bool or integer element"),
        (lambda x, c: repeat(2, [x], lambda _, y: y > 0), "must keep its rank, type and device"),
        (lambda x, c: repeat(2, [x], lambda _, y: nox.cat([y, y / y.shape[0]])), "Loop.grow"),
        (lambda x, c: repeat(2, [x], lambda _, y: (y, y)), "2 outputs for 1 carries"),
        (lambda x, c: repeat(None, [], lambda _: ()), "never ends"),
        (leak, "cannot be used outside it.*add_output"),
        (unfinished, "is unfinished"),
    ],
)
def test_malformed_control_flow_is_refused_with_the_way_out(program, message):
    with pytest.raises(nox.NoxError, match=message):
        nox.plan(trace(program, (3,), BOOL))


class Python:
    """Runs at once what `Traced` builds."""

    def __init__(self):
        self.state = torch.zeros(3, dtype=torch.int64)

    def cond(self, condition, then, otherwise):
        return then() if condition else otherwise()

    def loop(self, iterations, starts, step):
        for i in range(iterations):
            *starts, proceed = step(i, *starts)
            if not proceed:
                break
        return starts


class Traced:
    def __init__(self, graph):
        self.graph = graph

    state = property(lambda self: self.graph.get_state("s"), lambda self, value: self.graph.set_state("s", value))
    cond = staticmethod(cond)

    def loop(self, iterations, starts, step):
        def body(loop, *carries):
            *nexts, proceed = step(loop.iteration, *carries)
            loop.continue_if(proceed)
            return nexts

        return repeat(iterations, starts, body)


def random_block(seed, depth, run, a, b, counter):
    """The seed alone decides the program, so both runners meet the same one whichever paths they take."""
    rng = random.Random(seed)
    for _ in range(2):
        kind = rng.choice(["if", "loop", "loop", "state"] if depth else ["state", "mix", "swap"])
        first, second, k, choice = rng.random(), rng.random(), rng.randrange(2, 9), rng.randrange(3)

        def inner(seed, p=a, q=b, i=counter):
            return random_block(seed, depth - 1, run, p, q, i)

        def step(i, p, q, seed=first, exits=second < 0.5, k=k, inner=inner):
            return *inner(seed, p, q, i), (p.sum() % k != 0 if exits else True)

        if kind == "if":
            condition = (counter % 2 == 0) if choice == 0 else (a + run.state).sum() % 2 == 0
            a, b = run.cond(condition, lambda s=first, f=inner: f(s), lambda s=second, f=inner: f(s))
        elif kind == "loop":
            a, b = run.loop([2, counter % 3, b.sum() % 3][choice], [a, b], step)
        elif kind == "state":
            a, run.state = (a + run.state) % 101, (run.state * k + b) % 101
        else:
            a, b = (b, a) if kind == "swap" else ((a * k + b.flip(0) + counter) % 101, b)
    return a, b


@pytest.mark.parametrize("seed", range(8))
def test_random_nests_of_if_loop_and_state_agree_with_python(seed, target):
    with nox.Graph(state_tensors={"s": nox.Tensor("s", (3,), "int64")}) as graph:
        inputs = [nox.Tensor(name, shape, "int64") for name, shape in (("a", (3,)), ("b", (3,)), ("n", ()))]
        for i, result in enumerate(random_block(seed, 3 - seed % 2, Traced(graph), *inputs)):
            graph.add_output(result, f"y{i}")
    module, python = nox.compile(graph, **target), Python()
    for n in (1, 2, 5):
        a, b = torch.randint(0, 101, (2, 3))
        assert lists(module(a, b, n)) == [x.tolist() for x in random_block(seed, 3 - seed % 2, python, a, b, n)]
        assert module.state["s"].tolist() == python.state.tolist()
