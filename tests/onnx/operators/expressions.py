"""Builds a model with dynamic dims from an expression such as `Reshape(x, [0, -1])`, and checks nox's results.

The inputs are those of the factories' tests. A dim's name is a vector that holds it. Numbers and lists are constants.
A case is `(opset, expression)`, which ONNX Runtime judges, or has a third part: the result as a torch expression.
"""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import nox
from tests.functional import twins
from tests.onnx.support import onnx_runtime


class _Model(dict):
    """The names of an expression: an operator adds a node, and an input is declared when it is first used."""

    def __init__(self):
        super().__init__(
            W=twins.weights, np=np, inf=np.inf, MAX=2**63 - 1, MIN=-(2**63), **dict(TensorProto.DataType.items())
        )
        self.nodes, self.constants = [], []
        self.inputs = [helper.make_tensor_value_info(f"{dim}_long", TensorProto.FLOAT, [dim]) for dim in twins.DOMAIN]

    def __missing__(self, name):
        if name in twins.DOMAIN:
            return self.setdefault(name, self.node("Shape", f"{name}_long"))
        if name[0].isupper():
            return lambda *inputs, **attributes: self.node(name, *inputs, **attributes)
        dtype = helper.np_dtype_to_tensor_dtype(twins.sample(twins.POINTS[1], name).numpy().dtype)
        self.inputs.append(helper.make_tensor_value_info(name, dtype, twins.INPUTS[name][0]))
        return self.setdefault(name, name)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"{op_type}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, list(map(self.operand, inputs)), names, **attributes))
        return names[0] if outputs == 1 else names

    def operand(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x) if isinstance(x, np.ndarray | np.generic) else torch.as_tensor(x).numpy()
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def model_of(opset, expression):
    names = _Model()
    results = [helper.make_empty_tensor_value_info(name) for name in twins.flat(eval(f"({expression})", {}, names))]
    graph = helper.make_graph(names.nodes, "case", names.inputs, results, names.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def load(opset, expression, **options):
    return nox.load_onnx(model_of(opset, expression), domain=twins.DOMAIN, **options)


def _from_onnxruntime(model, point):
    feed = twins.feed([each.name for each in model.graph.input], point)
    return onnx_runtime(model)({name: x.numpy() for name, x in feed.items()})


def assert_right(case, backend="reference"):
    opset, expression, *in_torch = case
    model = model_of(opset, expression)
    module = nox.compile(nox.load_onnx(model, domain=twins.DOMAIN, max_data_dim=16), backend=backend)
    for point in twins.POINTS:
        expected = twins.in_torch(*in_torch, point) if in_torch else _from_onnxruntime(model, point)
        for i, (found, wanted) in enumerate(zip(twins.run(module, point).values(), expected, strict=True)):
            twins.assert_close(found, wanted, f"result {i} at {point}")


def assert_refused(opset, expression, error, message):
    with pytest.raises(error, match=message):
        twins.run(nox.compile(load(opset, expression, max_data_dim=16), backend="reference"), twins.POINTS[-1])


def each(cases):
    """Runs a test once for each case of a table."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case[0]}-{case[1]}")


def table_tests(cases, refusals):
    """The tests of a family of operators. A refusal is `(opset, expression, error, message)`."""

    class Tests:
        @each(cases)
        def test_follows_the_models_own_opset(self, case):
            assert_right(case)

        @each(refusals)
        def test_bad_nodes_are_refused(self, case):
            assert_refused(*case)

    return Tests
