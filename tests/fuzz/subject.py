"""Builds a case with nox's public API."""

import functools
from unittest import mock

import sympy

import nox
from nox.autodiff import add_gradients
from nox.functional.support import emit
from nox.graph.custom_op import Op
from nox.graph.scope import current
from nox.ops.dropout import DropoutFactors
from nox.ops.linear import Matmul
from tests.fuzz import autograd, forests, oracle
from tests.fuzz.case import MAX_LENGTH, Block, run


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
        scope |= {key: graph.get_state(key) for key in state if case.gradients}
        block = Block(case.body.statements, (*case.body.results, *(case.wanted if case.gradients else ())))
        found = dict(zip(block.results, run(block, {**scope, **dims}, _Machine())))
        if case.gradients:
            found |= gradients(case, found)
        for name, label in zip(output_names(case), case.outputs):
            if label in found:
                graph.add_output(found[label], name)
    return graph


def add_gradients_to_imported(graph, case):
    """The case is one from `onnx_model.differentiable`. Its model has no state, and so no gradients for any."""
    found = dict(zip(case.body.results, graph.outputs)) | {each.name: each for each in graph.inputs}
    with graph:
        grads = gradients(case, found)
        for name, label in zip(output_names(case), case.outputs):
            if label in grads:
                graph.add_output(grads[label], name)


def gradients(case, found):
    """By their names in `case.outputs`. nox may refuse an intermediate that it cannot tell from another tensor."""

    def loss(terms):
        total = nox.constant(0.0).cast("float64")
        for name, y in terms.items():
            if y.dtype.is_float:
                flat, table = y.flatten(), autograd.weights(case.seed, name)
                weights = nox.constant(table)[nox.arange(flat.shape[0]) % len(table)].cast(y.dtype)
                total = total + (flat * weights).sum().cast("float64")
        return total

    def of(output, names, prefix):
        names = [name for name in names if name in found]
        return dict(zip((f"{prefix} {name}" for name in names), nox.grad(output, [found[name] for name in names])))

    under_pressure = functools.partial(add_gradients, pressure=case.gradients.pressure)
    with mock.patch("nox.functional.gradients.add_gradients", under_pressure):
        total = loss({name: found[name] for name in case.body.results})
        grads = of(total, case.float_inputs, "d")
        if case.gradients.order == 2:
            grads |= of(loss(grads), case.float_inputs, "dd")
        for name in case.wanted[len(case.float_inputs) :]:
            try:
                grads |= of(total, [name], "d")
            except nox.UnsupportedError as error:
                if "nox.watch" not in str(error):
                    raise
    return grads


def output_names(case):
    return [f"y{i}" for i in range(len(case.outputs))]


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

    def dropped(self, x, key, p):
        operands = nox.full((), key, "uint64"), nox.full((), p, x.dtype)
        return x * emit(lambda b, *values: b.emit(DropoutFactors(x.dims), *values), *operands)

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
