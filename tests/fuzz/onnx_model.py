"""Writes as an ONNX model those results of a case that ONNX can express, and runs it in ONNX Runtime."""

import copy
import itertools
from contextlib import contextmanager
from dataclasses import replace

import onnxruntime
import sympy
import torch
from onnx import TensorProto, helper

import nox
from tests.fuzz import oracle, subject
from tests.fuzz.case import MAX_LENGTH, Unfit, variables
from tests.fuzz.case import run as run_block
from tests.fuzz.onnx_functions import TYPES, Functions, Inexpressible, Value, widest


def widened(case):
    """The case with the inputs that its model has."""
    return replace(case, inputs=tuple(replace(x, dtype=widest(x.dtype)) for x in case.inputs if x.role != "state"))


def differentiable(case):
    """The part of a case with gradients that ONNX can express. Its gradients follow the results as outputs."""
    wish = replace(case.gradients, shows_results=True, intermediates=(), has_float64=False)
    try:
        written = {each.name for each in write(case).graph.output}
    except KeyError as error:  # the shrinker has dropped a variable
        raise Unfit from error
    results = tuple(name for i, name in enumerate(case.body.results) if f"y{i}" in written)
    return replace(case, body=replace(case.body, results=results), gradients=wish)


def write(case):
    writer, scope, inputs = _Writer(), {}, []
    for x in case.inputs:
        dtype = widest(x.dtype)
        if x.role == "input":
            scope[x.name] = Value(writer.F, x.name, dtype, len(x.shape))
            inputs.append(helper.make_tensor_value_info(x.name, TYPES[dtype], x.shape))
        elif x.role == "constant":
            scope[x.name] = writer.F.lift(oracle.sample(x, case.seed, {}).numpy(), dtype)
    dims = {name: scope[anchor.name].shape[0] for name, anchor in zip(case.ranges, case.inputs)}
    results = zip((f"y{i}" for i in itertools.count()), run_block(case.body, scope | dims, writer))
    outputs = [writer.output(value, name) for name, value in results if value]
    graph = helper.make_graph(writer.F.nodes, "fuzz", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)


def load(model, case):
    """To ONNX an extent such as "M + 1" is only a name, so nox is told what it means."""
    dims = {name: sympy.Symbol(name) for name in case.ranges}
    shapes = {x.name: oracle.extents(x, dims) for x in case.inputs if x.role == "input"}
    return nox.load_onnx(model, domain=subject.domain(case), shapes=shapes, max_data_dim=MAX_LENGTH)


def run(model, case):
    """For each call, the results on which ONNX Runtime can be trusted."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for call in oracle.expected(case, _Wary):
        written = {each.name for each in model.graph.output}
        results = zip(subject.output_names(case), call.results)
        names = [name for name, tensor in results if name in written and not _is_awkward(tensor)]
        if not names:
            yield {}
            continue
        inputs = (x for x in widened(case).inputs if x.role == "input")
        feeds = {x.name: call.given[x.name].numpy().astype(x.dtype) for x in inputs}
        session = onnxruntime.InferenceSession(_only(model, names).SerializeToString(), settings)
        yield dict(zip(names, map(torch.from_numpy, session.run(names, feeds))))


def _only(model, names):
    """The model without the nodes that these outputs do not need. ONNX Runtime would run them, and fail."""

    def prune(graph, outputs):
        needed, nodes = {each.name for each in outputs}, []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                bodies = {each.name: prune(each.g, each.g.output) for each in node.attribute if each.HasField("g")}
                graphs = {name: body for name, (body, _) in bodies.items()}
                nodes.append(helper.make_node(node.op_type, node.input, node.output, **graphs) if bodies else node)
                needed.update(node.input, *(used for _, used in bodies.values()))
        return helper.make_graph(nodes[::-1], graph.name, graph.input, outputs), needed

    graph, _ = prune(model.graph, [each for each in model.graph.output if each.name in names])
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _is_awkward(tensor):
    """ONNX Runtime refuses many empty tensors, drops NaN in a maximum, and passes large integers through floats."""
    if not hasattr(tensor, "awkward"):
        tensor.awkward = not tensor.numel() or not tensor.double().abs().max() < 2**24
    return tensor.awkward


class _Wary(oracle.Oracle):
    """Marks what depends on an awkward tensor. ONNX Runtime runs all of a block, or none of it."""

    met = 0

    def let(self, statement, scope):
        return self._marked(super().let, statement, scope)

    def branch(self, statement, scope):
        return self._marked(super().branch, statement, scope)

    def loop(self, statement, scope):
        return self._marked(super().loop, statement, scope)

    def _marked(self, step, statement, scope):
        before, results = self.met, step(statement, scope)
        operands = [scope[name] for name in variables("\n".join(statement.lines())) if name in scope]
        if self.met > before or any(map(_is_awkward, [*operands, *results])):
            self.met += 1
            results = [copy.copy(tensor) for tensor in results]
            for tensor in results:
                tensor.awkward = True
        return results


class _Writer:
    """A variable that cannot be expressed is None."""

    def __init__(self):
        self.F = Functions()

    def output(self, value, name=None):
        name = name or self.F.fresh(None, None).name
        self.F.nodes.append(helper.make_node("Identity", [value.name], [name]))
        return helper.make_tensor_value_info(name, TYPES[value.dtype], None)

    def evaluate(self, text, scope):
        try:
            if all(scope[name] for name in variables(text)):
                result = eval(text, {"F": self.F}, scope)
                return result if isinstance(result, Value) else self.F.lift(result)
        except Inexpressible:
            pass
        return None

    def let(self, statement, scope):
        result = self.evaluate(statement.text, scope)
        if result and statement.dtype.endswith(("int8", "int16", "int32")):  # wraps round
            result = self.F.node("Cast", result, dtype="narrow", to=getattr(TensorProto, statement.dtype.upper()))
        return [result and self.F.cast(result, statement.dtype)]

    @contextmanager
    def _nested(self):
        outer, self.F.nodes = self.F.nodes, []
        yield self.F.nodes
        self.F.nodes = outer

    def branch(self, statement, scope):
        condition, graphs = self.evaluate(statement.condition, scope), {}
        for role, block in (("then_branch", statement.then), ("else_branch", statement.otherwise)):
            with self._nested() as nodes:
                results = run_block(block, scope, self)
                graphs[role] = all(results) and helper.make_graph(nodes, role, [], list(map(self.output, results)))
        if not condition or not all(graphs.values()):
            return [None] * len(results)
        return self._control("If", [condition], [(x.dtype, x.rank) for x in results], **graphs)

    def loop(self, statement, scope):
        iterations, starts = self.evaluate(statement.iterations, scope), [scope[name] for name in statement.starts]
        if not iterations or not all(starts):
            return [None] * len(statement.names)
        with self._nested() as nodes:
            params = [
                self.F.fresh("int64", 0),
                self.F.fresh("bool", 0),
                *(self.F.fresh(x.dtype, x.rank) for x in starts),
            ]
            inner = {**scope, statement.counter: params[0], **dict(zip(statement.carries, params[2:]))}
            results = run_block(statement.body, inner, self)
            going_on = results.pop() if statement.ends_by_data else params[1]
            outputs = all([going_on, *results]) and [self.output(x) for x in (going_on, *results)]
        if not outputs:
            return [None] * len(results)
        inputs = [helper.make_tensor_value_info(x.name, TYPES[x.dtype], [None] * x.rank) for x in params]
        kinds = [(x.dtype, x.rank + (i >= len(starts))) for i, x in enumerate(results)]
        body = helper.make_graph(nodes, "body", inputs, outputs)
        return self._control("Loop", [iterations, self.F.lift(True, "bool"), *starts], kinds, body=body)

    def _control(self, op, inputs, kinds, **graphs):
        outputs = [self.F.fresh(*kind) for kind in kinds]
        self.F.nodes.append(helper.make_node(op, [x.name for x in inputs], [x.name for x in outputs], **graphs))
        return outputs
