import pytest
import torch

import nox
from nox.graph.custom_op import Op
from tests.graph.flow import BOOL, INT, cond, lists, repeat
from tests.support import N


class Twice(Op):
    def infer_shape(self):
        self.outputs[0].set_shape((2 * self.inputs[0].shape[0],))
        self.outputs[1].set_shape(())

    def infer_dtype(self):
        self.outputs[0].set_dtype(self.inputs[0].dtype)
        self.outputs[1].set_dtype(nox.DataType.INT64)

    def execute_(self, input_tensors, output_tensors):
        output_tensors[0].copy_(input_tensors[0].repeat(2))
        output_tensors[1].fill_(len(input_tensors[0]))


class Note(Op):
    def __init__(self, inputs, name, log):
        super().__init__(inputs, name, num_outputs=0)
        self.log = log

    def execute_(self, input_tensors, output_tensors):
        self.log.append((self.name, input_tensors[0].item()))


def test_a_custom_op_runs_between_kernels_at_symbolic_shapes(target):
    with nox.Graph(domain={N: (1, 8)}) as graph:
        op = graph.add_op(Twice([nox.Tensor("x", (N,)).flip(0) + 1], name="twice", num_outputs=2))
        graph.add_output(op.outputs[0] * op.outputs[1])
    assert (op.type, op.outputs[0].name, op.outputs[0].shape) == ("Twice", "twice_out", (2 * N,))
    module = nox.compile(graph, **target)
    assert [lists(module(torch.arange(float(n)))) for n in (2, 1)] == [[[4, 2, 4, 2]], [[1, 1]]]


def test_effects_run_on_every_iteration_and_in_the_order_of_control_edges(target):
    log = []
    with nox.Graph() as graph:
        x = nox.Tensor("x", ())
        repeat(2, [], lambda loop: graph.add_op(Note([x + loop.iteration], "iteration", log)).outputs)
        first, second = (graph.add_op(Note([x * k], name, log)) for k, name in ((2, "first"), (3, "second")))
        graph.add_control_edge(second, first)
    nox.compile(graph, **target)(5.0)
    assert log == [("iteration", 5), ("iteration", 6), ("second", 15), ("first", 10)]


def test_a_control_edge_leaves_ops_of_the_same_names_in_other_graphs_alone():
    log = []
    with nox.Graph() as graph:
        x, branch = nox.Tensor("x", (1,)), nox.If(nox.Tensor("holds", (), "bool"))
        for opened in (branch.else_, branch.then):
            with opened() as inner:
                a, b, c = (inner.add_op(Note([x], name, log)) for name in "abc")
        graph.add_control_edge(c, a)
        a, b = (graph.add_op(Note([x], name, log)) for name in "ab")
        graph.add_control_edge(b, a)
    module = nox.compile(graph, backend="reference")
    for holds, order in [(True, "bcaba"), (False, "abcba")]:
        log.clear()
        module(torch.ones(1), holds)
        assert "".join(name for name, _ in log) == order


def test_a_control_edge_against_the_flow_of_data_is_refused():
    with nox.Graph() as graph:
        graph.add_output(nox.Tensor("x", (3,)).exp(name="early").sin(name="late"))
        graph.add_control_edge("late", "early")
    with pytest.raises(nox.ModelError, match=r"'late' before 'early'.*cycle"):
        nox.plan(graph)


def test_a_control_edge_holds_through_an_op_that_leaves_no_node():
    log = []
    with nox.Graph() as graph:
        x = nox.Tensor("x", ())
        graph.add_output(x + 1)
        idle, repeated, link = x.clone(), x + 1, x.reshape(())
        graph.add_op(Note([idle], "idle", log))
        graph.add_op(Note([repeated * 2], "repeated", log))
        graph.add_control_edge(link, graph.add_op(Note([x], "linked", log)))
        with nox.If(True, "decided") as branch, branch.then():
            graph.add_op(Note([x], "inlined", log))
        first = graph.add_op(Note([x], "first", log))
        for after in (idle, repeated, link, branch):
            graph.add_control_edge(first, after)
    nox.compile(graph, backend="reference")(0.0)
    assert [name for name, _ in log] == ["first", "idle", "repeated", "linked", "inlined"]


def test_a_custom_op_runs_although_what_follows_it_fails():
    log = []
    with nox.Graph(domain={N: (1, 4)}) as graph:
        x, i, flag = nox.Tensor("x", (N,)), nox.Tensor("i", (1,), "int64"), nox.Tensor("flag", *BOOL)

        def noted(name, result):
            graph.add_op(Note([x[0]], name, log))
            return result()

        (y,) = cond(flag, lambda: noted("branch", lambda: x[2]), lambda: x[0])
        (y,) = repeat(nox.Tensor("iterations", *INT), [y], lambda _, a: noted("maybe", lambda: a + x[3]))
        (y,) = repeat(2, [y], lambda _, a: noted("surely", lambda: a + x[1] + x[i].exp().sum()))
        graph.add_output(y)
    module = nox.compile(graph, backend="c", gears=[{N: 2}])
    for n, index, taken, iterations, name in [
        (1, 0, False, 0, "surely"),  # a check that no iteration changes
        (3, 7, False, 0, "surely"),  # and such an index
        (2, 0, True, 0, "branch"),  # the gear knows that these two fail
        (2, 0, False, 1, "maybe"),
    ]:
        log.clear()
        with pytest.raises(nox.InputError):
            module(torch.ones(n), torch.tensor([index]), taken, iterations)
        assert log[:1] == [(name, 1)]
