"""Builds a case with nox's public API."""

import sympy

import nox
from nox.functional.support import emit
from nox.graph.custom_op import Op
from nox.graph.scope import current
from nox.ops.linear import Matmul
from tests.fuzz import forests, oracle
from tests.fuzz.case import MAX_LENGTH, run


def lengths(case):
    """The names of the dims that only state has."""
    return [dim for each in case.inputs for dim in each.lengths.values()]


def domain(case):
    limits = [] if case.joint_limit is None else [sympy.Symbol("N") * sympy.Symbol("M") <= case.joint_limit]
    return nox.Domain({**case.ranges, **dict.fromkeys(lengths(case), (0, MAX_LENGTH))}, limits)


def build(case):
    dims = {name: sympy.Symbol(name) for name in (*case.ranges, *lengths(case))}

    def tensor(declared):
        return nox.Tensor(declared.name, oracle.extents(declared, dims), declared.dtype)

    state = {each.name: tensor(each) for each in case.inputs if each.role == "state"}
    with nox.Graph("fuzz", domain=domain(case), state_tensors=state, max_data_dim=MAX_LENGTH) as graph:
        scope = {each.name: graph.add_input(tensor(each)) for each in case.inputs if each.role == "input"}
        for each in case.inputs:
            if each.role == "constant":
                scope[each.name] = nox.constant(oracle.sample(each, case.seed, {}).to(nox.DataType(each.dtype).torch))
        for name, result in zip(output_names(case), run(case.body, {**scope, **dims}, _Machine())):
            graph.add_output(result, name)
    return graph


def output_names(case):
    return [f"y{i}" for i in range(len(case.body.results))]


class ReverseAxes(Op):
    def infer_shape(self):
        self.outputs[0].set_shape(self.inputs[0].shape[::-1])

    def execute_(self, input_tensors, output_tensors):
        (x,) = input_tensors
        output_tensors[0].copy_(x.permute(list(reversed(range(x.ndim)))))


class _Functions:
    def __getattr__(self, name):
        return getattr(nox, name)

    def get_state(self, key):
        return current().get_state(key)

    def set_state(self, key, value, growing=None):
        current().set_state(key, value)
        return value

    def walk_trees(self, x, trees, targets, op):
        return forests.build(x, forests.grow(*trees), targets, op)

    def matmul_by_blocks(self, x, w):
        return emit(lambda b, *operands: b.emit(Matmul(quantises_rows=True), *operands), x, w)

    def reverse_axes(self, x):
        current().add_op(op := ReverseAxes([x]))
        return op.outputs[0]


class _Machine:
    def evaluate(self, text, scope):
        return eval(text, {"F": _Functions()}, scope)

    def let(self, statement, scope):
        result = self.evaluate(statement.text, scope)
        assert str(result.dtype) == statement.dtype, f"{statement.text} is {result.dtype}, not {statement.dtype}"
        return [result]

    def branch(self, statement, scope):
        branch = nox.If(self.evaluate(statement.condition, scope))
        with branch:
            for opened, block in ((branch.then, statement.then), (branch.else_, statement.otherwise)):
                with opened() as graph:
                    for i, result in enumerate(run(block, scope, self)):
                        graph.add_output(result, f"{graph.name}{i}")
        return branch.outputs

    def loop(self, statement, scope):
        loop = nox.Loop(self.evaluate(statement.iterations, scope))
        loop.init_inputs = [scope[name] for name in statement.starts]
        for carry, axis in statement.growth * statement.declares_growth:
            loop.grow(carry, axis, MAX_LENGTH)
        with loop, loop.body() as body:
            inner = {**scope, **dict(zip(statement.carries, body.inputs)), statement.counter: loop.iteration}
            results = run(statement.body, inner, self)
            if statement.ends_by_data:
                loop.continue_if(results.pop())
            for i, result in enumerate(results[: len(statement.starts)]):
                body.add_output(result, f"{body.name}{i}")
            for result in results[len(statement.starts) :]:
                loop.collect(result)
        return loop.outputs
