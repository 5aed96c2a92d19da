"""Gradients through If and Loop."""

import pytest
import torch

import nox
from nox.runtime import program as P
from tests.autodiff.support import check_gradients, gradient_graph
from tests.support import M, N

DOMAIN, POINTS = {N: (0, 6), M: (1, 4)}, [{N: 5, M: 3}, {N: 1, M: 1}, {N: 0, M: 4}, {N: 6, M: 2}]


def branch(condition, then, otherwise):
    if isinstance(condition, torch.Tensor):
        return then() if condition else otherwise()
    op = nox.If(condition)
    for opened, function in ((op.then, then), (op.else_, otherwise)):
        with opened() as graph:
            graph.add_output(function())
    return op.outputs[0]


def repeat(count, starts, step, until=None):
    """The last carries. `step` takes the iteration and the carries."""
    if isinstance(starts[0], torch.Tensor):
        for i in range(count):
            starts = step(i, *starts)
            if until and until(*starts):
                break
        return starts
    loop = nox.Loop(count)
    loop.init_inputs = starts
    with loop.body() as body:
        nexts = step(loop.iteration, *body.inputs)
        for each in nexts:
            body.add_output(each)
        if until:
            loop.continue_if(~until(*nexts))
    return loop.outputs


def lib(x):
    return torch if isinstance(x, torch.Tensor) else nox


def recurrence(x, w, h):
    return repeat(x.shape[0], [h], lambda i, h: [(x[i] + h @ w.T).tanh()])[0]


def backwards(x, w, h):
    return repeat(x.shape[0], [h], lambda i, h: [(x[-i + (x.shape[0] - 1)] * (h @ w)).sin()])[0]


def swapped(x, w, h):
    return repeat(x.shape[0], [h, h * 0 + 1, h.detach()], lambda i, a, b, c: [b * w[0], c + x[0], a.sin()])[0]


def stops_by_data(x, w, h):
    return repeat(9, [h], lambda i, h: [h * 1.3 + w[1].sin()], until=lambda h: h.abs().sum() > 20)[0]


def grows(x, w, h):
    return repeat(x.shape[0], [h], lambda i, h: [lib(h).cat([h * w[0], (x[i] * h.mean(0)).tanh()])])[0]


def prefixes(x, w, h):
    return repeat(x.shape[0], [h], lambda i, h: [(h + x[: i + 1].exp().sum(0)).sin()])[0]


def nested(x, w, h):
    def step(i, h):
        inner = repeat(i, [h], lambda j, g: [(g @ w / 8).sin() + x[j]])[0]
        return [branch(inner.sum() > 0, lambda: inner * x[i], lambda: inner[inner > 0].exp().sum() * h.cos())]

    return repeat(x.shape[0], [h], step)[0]


def looks_up(x, w, h):
    return repeat(x.shape[0], [h], lambda i, h: [(w[h.argmax(1)] + h * x[i]).sin()])[0]


def branches(x, w, h):
    return branch(h.sum() > 0, lambda: (x @ w).softmax(-1).sum(0) * h, lambda: lib(h).cat([h, w]).exp()).sin()


def selects_in_a_branch(x, w, h):
    return branch(h.sum() > 0, lambda: x[x > 0].log() * w.sum(), lambda: h.reshape(-1)).square()


def loop_in_a_branch(x, w, h):
    return branch(h.sum() > 0, lambda: recurrence(x, w, h), lambda: stops_by_data(x, w, h))


FUNCTIONS = [
    recurrence,
    backwards,
    swapped,
    stops_by_data,
    grows,
    prefixes,
    nested,
    looks_up,
    branches,
    selects_in_a_branch,
    loop_in_a_branch,
]
SHAPES = (N, M, 8), (8, 8), (M, 8)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_control_flow_has_torchs_gradient(function, target):
    points = [point for point in POINTS if function is not swapped or point[N]] * (
        1 if target["backend"] == "triton" else 2
    )
    check_gradients(function, *SHAPES, domain=DOMAIN, points=points, **target)


@pytest.mark.parametrize("function", [recurrence, grows, branches, stops_by_data])
def test_control_flow_has_a_second_gradient(function):
    check_gradients(function, *SHAPES, domain=DOMAIN, points=POINTS, order=2, backend="reference")


def test_collected_values_have_a_gradient(target):
    def collects(x, w, h):
        loop = nox.Loop(N)
        loop.init_inputs = [h]
        with loop.body() as body:
            body.add_output(h := (x[loop.iteration] + body.inputs[0] @ w).tanh())
            stack = loop.collect(h * 2)
        return stack

    def expected(x, w, h):
        return torch.cat([x[:0], *[2 * (h := (row + h @ w).tanh())[None] for row in x]])

    check_gradients(collects, *SHAPES, expected=expected, domain=DOMAIN, points=POINTS, **target)


def test_a_gradient_is_taken_inside_a_loop(target):
    def descent(x, w, h):
        def step(i, h):
            loss = (h @ w).sin().sum()
            grad = torch.autograd.grad(loss, [h], create_graph=True) if lib(h) is torch else nox.grad(loss, [h])
            return [h - 0.1 * grad[0]]

        return repeat(x.shape[0], [h], step)[0]

    check_gradients(descent, *SHAPES, domain=DOMAIN, points=POINTS, **target)


def test_an_iteration_of_a_recurrence_writes_nothing_as_large_as_its_weights_or_its_sequence():
    module = nox.compile(gradient_graph(recurrence, (50, 4, 64), (64, 64), (4, 64)), backend="c")
    loops = [step for step in module.compiled.program.versions[0].steps if isinstance(step, P.Repeat)]
    moved = [each.moved_bytes for loop in loops for run in loop.body for each in run.steps]
    assert len(loops) == 2 and max(moved) < 1.5 * 64 * 64 * 4


def test_a_loop_with_no_bound_is_refused():
    def endless(h):
        return repeat(None, [h], lambda i, h: [h.exp()], until=lambda h: h.sum() > 9)[0]

    with pytest.raises(nox.UnsupportedError, match="nothing bounds this loop"):
        gradient_graph(endless, (3,))
    module = nox.compile(gradient_graph(endless, (1,), max_data_dim=2))
    assert module(torch.ones(1))["y1"].item() == pytest.approx(
        torch.tensor(1 + torch.e).exp() * torch.tensor(0.5).cos()
    )
    with pytest.raises(nox.DomainError, match="more than 2 iterations"):
        module(torch.zeros(1))


def test_the_gradient_of_a_loop_that_never_runs_reads_nothing_that_its_body_would_check(target):
    def reads_a_row(x, w, h):
        return repeat(h.shape[0] - 1, [h], lambda i, h: [(h * w[x.shape[0] * 2**30].sum()).sin()])[0]

    points = [{N: 6, M: 1}, {N: 0, M: 3}]  # at the first, that row lies far outside the process
    check_gradients(reads_a_row, *SHAPES, domain=DOMAIN, points=points, **target)


def test_a_gear_compiles_though_the_gradient_of_a_branch_does_not_fit_it():
    def reads_a_row(x, w, h):
        return branch(h.sum() > 1e9, lambda: (h * x[3]).sin(), lambda: h * h)

    points = [{N: 0, M: 1}]
    check_gradients(reads_a_row, *SHAPES, domain=DOMAIN, points=points, gears=points, backend="c")


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_gear_compiles_though_a_loop_in_a_branch_does_not_fit_it(is_nested, order):
    def reads_a_row(x, w, h):
        def looped():
            return repeat(x.shape[0], [w @ w], lambda i, v: [v + x[3]])[0].relu()

        def inner():
            return branch(h.sum() > 1e9, looped, lambda: (w * w)[:1])

        return branch(h.sum() < 1e9, inner, lambda: w) if is_nested else inner()

    points = [{N: 2, M: 3}]
    check_gradients(reads_a_row, *SHAPES, domain=DOMAIN, points=points, gears=points, order=order, backend="c")
