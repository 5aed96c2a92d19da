import numpy as np
import pytest
import torch

import nox
from tests.graph.flow import INT, cond, lists, repeat
from tests.support import N, trace


def test_a_carry_grows_with_no_declaration(target):
    def step(loop, y):
        loop.collect(y.mean())
        loop.continue_if(y.sum() < 20)
        return nox.cat([y, y[-1:] * 2 + loop.iteration])

    module = nox.compile(trace(lambda x: repeat(3, [x], step), (N,), domain={N: (1, 4)}), **target)
    assert lists(module(torch.tensor([3.0]))) == [[3, 6, 13, 28], [3, 4.5, pytest.approx(22 / 3)]]
    assert lists(module(torch.tensor([0.0, 0, 0, 20]))) == [[0, 0, 0, 20, 40], [5]]


def test_state_and_a_carry_that_follows_another_grow_too():
    with nox.Graph(domain={"n": (0, 8), N: (0, 2)}, state_tensors={"s": nox.Tensor("s", ("n",))}) as graph:
        x = nox.Tensor("x", (N,))

        def step(_, count, a, b):
            graph.set_state("s", nox.cat([graph.get_state("s"), x]))
            return count, nox.cat([a, x]), a

        graph.add_output(repeat(None, [3, x, x], step)[2])
    module = nox.compile(graph, backend="reference")
    assert lists(module(torch.tensor([1.0, 2]))) == [[1, 2] * 3]
    assert module.state["s"].tolist() == [1, 2] * 3


def test_arguments_count_as_they_were_when_they_were_passed():
    def step(_, y):
        array = np.ones(1, np.float32)
        parts = [y, array]
        result = nox.cat(parts)
        parts.append(y)
        array[0] = 7
        return result

    assert lists(nox.compile(trace(lambda x: repeat(2, [x], step), (1,)), backend="reference")(torch.zeros(1))) == [
        [0, 1, 1]
    ]


@pytest.mark.parametrize(
    "step",
    [
        lambda _, y: nox.cat([y, y[:1] / y.shape[0]]),
        lambda _, y: nox.cat([y, y[:1] / (y + 1).numel()]),
        lambda _, y: nox.cat([y, nox.stack(list(y))[:1]]),
        lambda _, y: nox.cat([y, cond(y.sum() > 0, lambda: y[:1], lambda: y[-1:])[0]]),
    ],
)
def test_a_body_that_was_built_for_one_extent_must_declare_its_growth(step):
    with pytest.raises(nox.ShapeError, match=r"Loop\.grow"):
        trace(lambda x: repeat(2, [x], step), (2,))


def test_growth_that_nothing_bounds_is_refused():
    with pytest.raises(nox.DomainError, match="nothing bounds it"):
        trace(lambda x, n: repeat(n, [x], lambda _, y: nox.cat([y, x])), (2,), INT)


def test_a_carry_that_is_replaced_by_another_shape_is_still_a_mistake():
    with pytest.raises(nox.ShapeError, match=r"found \[2, 4\], expected \[2, 3\]"):
        trace(lambda x: repeat(2, [x], lambda _, y: y @ torch.ones(3, 4)), (2, 3))


def test_a_body_that_stores_or_collects_a_dim_can_be_built_again():
    with nox.Graph(domain={N: (1, 4)}, state_tensors={"n": nox.Tensor("n", *INT)}) as graph:
        x = nox.Tensor("x", (N,))

        def step(loop, y):
            graph.set_state("n", N)
            loop.collect(N + 1)
            return nox.cat([y, x])

        for result in repeat(2, [x], step):
            graph.add_output(result)
    module = nox.compile(graph, backend="reference")
    assert (lists(module(torch.ones(2))), module.state["n"]) == ([[1] * 6, [3, 3]], 2)


def test_extents_with_long_formulas_grow_and_are_collected():
    def trimmed(x):
        for _ in range(6):
            x = x[-20:19][1:-1]
        return x

    def function(x):
        def step(loop):
            loop.collect(cond(loop.iteration > 0, lambda: trimmed(x.repeat(2)), lambda: trimmed(-x.repeat(2)))[0])
            return ()

        return [*repeat(2, [x], lambda _, y: trimmed(nox.cat([y, x]))), *repeat(2, [], step)]

    graph, x = trace(function, (N,), domain={N: (1, 30)}), torch.arange(10.0)
    assert graph.builder.context.abbreviations
    last = trimmed(torch.cat([trimmed(torch.cat([x, x])), x]))
    stack = torch.stack([trimmed(-x.repeat(2)), trimmed(x.repeat(2))])
    assert lists(nox.compile(graph, backend="reference")(x)) == [last.tolist(), stack.tolist()]


def test_a_body_given_as_a_function_may_read_the_shape_that_grows():
    def function(x):
        loop = nox.Loop(3)
        loop.init_inputs = [x]

        def fill(body):
            (y,) = body.inputs
            body.add_output(nox.cat([y, y[:1] * y.shape[0]]))
            return loop.collect(y.sum())

        sums = loop.build(fill)
        return loop.output, sums

    assert lists(nox.compile(trace(function, (1,)), backend="reference")(torch.ones(1))) == [[1, 1, 2, 3], [1, 2, 4]]


def test_a_carry_that_is_joined_from_slices_of_itself_gets_a_close_bound():
    def model(x):
        loop = nox.Loop(3)
        loop.init_inputs = [x]
        loop.build(lambda body: body.add_output(nox.cat([body.inputs[0][:-1], body.inputs[0][:2]])))
        return loop.outputs

    module = nox.compile(trace(model, (N, 8), domain={N: (0, 9)}), backend="c")
    assert module.plan.arena_bytes["cpu"] < 4096
    for rows in (0, 1, 2, 9):
        expected = x = torch.randn(rows, 8)
        for _ in range(3):
            expected = torch.cat([expected[:-1], expected[:2]])
        assert torch.equal(module(x)["y0"], expected)
