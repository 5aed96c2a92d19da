import numpy as np
import pytest
import sympy
import torch

import nox
from nox.graph.custom_op import Op
from nox.onnx import ONNXLoader
from tests.onnx.support import assert_matches_onnxruntime, assert_same, compiled, floats, parse, results

SUM = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { [plus] s = Add(a, b)  [minus] y = Neg(s) }"


def test_each_node_is_one_op_and_values_keep_their_names():
    graph = nox.load_onnx(parse(SUM), domain={"n": (1, 4)})
    assert [(op.name, op.type) for op in graph.ops] == [("plus", "Add"), ("minus", "Neg")]
    assert (graph.input_ids, graph.outputs.keys()) == (["a", "b"], ["y"])
    assert graph.tensors["s"].shape == (sympy.Symbol("n"), 2)


def test_the_device_places_inputs_and_weights():
    graph = nox.load_onnx(parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"), "cuda")
    assert {tensor.device for tensor in graph.tensors} == {graph.inputs[0].device} != {"cpu"}


def test_nodes_may_be_unsorted_unnamed_or_named_alike():
    model = parse("g (float[2] x) => (float[2] y) { [f] y = Neg(b)  [f] b = Exp(a)  a = Neg(x) }")
    assert_same(results(compiled(model), x=floats(2)), [-np.exp(-floats(2))])


def test_a_long_chain_in_reverse_order_needs_no_deep_stack():
    nodes = " ".join(f"x{i + 1} = Identity(x{i})" for i in reversed(range(3000)))
    assert len(nox.load_onnx(parse(f"g (float[2] x0) => (float[2] x3000) {{ {nodes} }}")).ops) == 3000


def test_an_output_may_be_an_input_an_initializer_or_another_output():
    model = parse("g (float[2] x) => (float[2] x, float[2] w, float[2] y, float[2] z) <float[2] w = {1, 2}> "
                  "{ y = Neg(x)  z = Identity(y) }")  # fmt: skip
    found = compiled(model)(floats(2))
    assert list(found) == ["x", "w", "y", "z"]
    assert_same([t.numpy() for t in found.values()], [floats(2), [1, 2], -floats(2), -floats(2)])


def test_declared_output_shapes_are_not_trusted():
    model = parse("g (float[n] x) => (float[7, 7] y) <float[9] s> { s = Neg(x)  y = Concat<axis=0>(s, x) }")
    assert compiled(model, domain={"n": (1, 4)})(floats(3))["y"].shape == (6,)


def test_an_initializer_that_is_listed_as_an_input_is_a_constant_unless_an_option_names_it():
    model = parse("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }")
    x = floats(2)
    assert_same(results(compiled(model), x=x), [x * [1, 2]])
    assert_same(results(compiled(model, constants={"w": [3, 4]}), x=x), [x * [3, 4]])
    assert_same(results(compiled(model, shapes={"w": (2,)}), x=x, w=x), [x * x])


@pytest.mark.parametrize("spelling", ["", "None", "?", "-1", -1, None])
def test_dims_with_no_real_name_are_not_taken_as_equal(spelling):
    model = parse("g (float[1] a, float[1] b) => (float[] y) { y = Concat<axis=0>(a, b) }")
    for each in model.graph.input:
        dim = each.type.tensor_type.shape.dim[0]
        dim.Clear()
        if spelling is not None:
            setattr(dim, "dim_param" if isinstance(spelling, str) else "dim_value", spelling)
    module = compiled(model, domain={"a_dim0": (1, 4), "b_dim0": (1, 4)})
    assert module(floats(2), floats(3))["y"].shape == (5,)


@pytest.mark.parametrize("name", ["N", "lambda", "batch size", "past + 1", "0", 'a"""\n*/ \\', "{x}%s", "\N{SNOWMAN}"])
def test_a_name_is_only_ever_text(target, name):
    model = parse("g (float[n] x) => (float[n] y) { y = Softmax(x) }")
    node, (source,), (result,) = model.graph.node[0], model.graph.input, model.graph.output
    model.graph.name = node.name = node.input[0] = source.name = source.type.tensor_type.shape.dim[0].dim_param = name
    node.output[0] = result.name = f"{name}'"
    module = compiled(model, target, domain={name: (1, 4)})
    assert_same([module.run({name: floats(3)})[f"{name}'"].cpu().numpy()], [torch.softmax(torch.tensor(floats(3)), 0)])
    with pytest.raises(nox.DomainError) as caught:
        module.run({name: floats(5)})
    assert name in str(caught.value) or repr(name) in str(caught.value)


def test_a_dim_that_may_be_1_broadcasts_against_another():
    model = parse("g (float[n] a, float[m] b) => (float[] y) { y = Add(a, b) }")
    module = compiled(model, domain={"n": (1, 4), "m": (1, 4)})
    for n, m in [(1, 3), (3, 1), (3, 3), (1, 1)]:
        assert_matches_onnxruntime(model, module, a=floats(n), b=floats(m))
    with pytest.raises(nox.ShapeError, match="broadcast"):
        module(floats(2), floats(3))


def test_bounds_hold_for_each_dim_and_not_for_the_element_count():
    module = compiled(parse("g (float[n, m] x) => (float[] y) { y = Neg(x) }"), domain={"n": (1, 4), "m": (1, 4)})
    with pytest.raises(nox.DomainError, match="n"):
        module(floats(5, 1))


def test_shape_arithmetic_launches_nothing():
    model = parse("""g (float[n, 6] x) => (float[] y) <float half = {0.5}, int64[1] rest = {-1}> {
        shape = Shape<start=1>(x)  f = Cast<to=1>(shape)  h = Mul(f, half)  k = Cast<to=7>(h)
        rows = Shape<end=1>(x)  r = Cast<to=1>(rows)  s = Mul(r, half)  t = Ceil(s)  u = Cast<to=7>(t)
        zero = Sub(u, u)  top = Slice(x, zero, u)  new = Concat<axis=0>(rest, k)
        v = Reshape(top, new)  y = Exp(v) }""")
    module = compiled(model, {"backend": "c"}, domain={"n": (1, 9)})
    assert_matches_onnxruntime(model, module, x=floats(5, 6))
    assert module.stats.launches == 1


def test_shapes_gives_a_rank_to_an_input_without_one():
    model = parse("g (float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(nox.ShapeError, match=r"'x' has no declared rank; give shapes="):
        nox.load_onnx(model)
    size = sympy.Symbol("size")
    graph = nox.load_onnx(model, domain={"batch": (1, 2), size: (1, 3)}, shapes={"x": ("batch", 2 * size, 5)})
    assert graph.outputs["y"].shape == (sympy.Symbol("batch"), 2 * size, 5)


def test_outputs_picks_inner_values_and_drops_what_follows():
    model = parse("g (float[2] x) => (float[2] y) { s = Neg(x)  y = NoSuchOp(s) }")
    assert_same(results(compiled(model, outputs=["s"]), x=floats(2)), [-floats(2)])


def test_state_joins_an_input_to_an_output(target):
    model = parse("g (float[2] x, float[2] p, float[2] q) => (float[2] y, float[2] p2, float[2] q2) "
                  "{ p2 = Add(q, x)  q2 = Identity(p)  y = Neg(p2) }")  # fmt: skip
    module, x = compiled(model, target, state={"p": "p2", "q": "q2"}), floats(2)
    for times in (1, 1, 2, 2, 3):
        assert_same(results(module, x=x), [-times * x])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"domain": {"batch": (1, 2)}}, nox.DomainError, r"\['batch'\], which the model lacks: its dims are \['n'\]"),
        ({"shapes": {"c": (1,)}}, nox.InputError, r"shapes= names \['c'\], but the model's inputs are \['a', 'b'\]"),
        ({"shapes": {"a": 3}}, nox.ShapeError, "give a tuple"),
        ({"constants": {"c": 1}}, nox.InputError, "constants= names"),
        ({"constants": {"a": [[1, 2, 3]]}}, nox.ShapeError, r"constants= gives \[1, 3\]"),
        ({"constants": {"a": "text"}}, nox.InputError, "give a number"),
        ({"state": {"c": "y"}}, nox.InputError, "state= names"),
        ({"state": {"a": "z"}}, nox.ModelError, r"computes the output 'z'; it declares \['y'\]"),
        ({"state": ["a"]}, nox.InputError, "takes a dict"),
        ({"outputs": ["z"]}, nox.ModelError, "computes the output 'z'"),
        ({"max_data_dim": "many"}, nox.DomainError, "give an int"),
    ],
)
def test_a_wrong_option_says_what_would_be_right(options, error, message):
    with pytest.raises(error, match=message):
        nox.load_onnx(parse(SUM), **options)


def test_a_pinned_integer_is_not_rounded():
    with pytest.raises(nox.InputError, match="int64, which cannot hold"):
        nox.load_onnx(parse("g (int64 k) => (int64 y) { y = Neg(k) }"), constants={"k": 2.5})


def test_unbounded_dims_are_an_error_at_planning():
    graph = nox.load_onnx(parse("g (float[batch, ?] x) => (float[] y) { y = Softmax(x) }"))
    with pytest.raises(nox.DomainError, match=r"(?s)batch.*x_dim1"):
        nox.plan(graph)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("[p] a = Add(x, y)  [q] y = Neg(a)", nox.ModelError, "cycle through the nodes 'p', 'q'"),
        ("[p] y = Add(x, ghost)", nox.ModelError, "Add node 'p' reads 'ghost'"),
        ("y = Neg(x)  [p] y = Abs(x)", nox.ModelError, "'p' defines 'y', which is already defined"),
        ("[p] y = Add(x)", nox.ModelError, "Add node 'p' lacks its input 1"),
        ("[p] y = Neg(x, x)", nox.ModelError, "'p' has 2 inputs, but takes at most 1"),
        ("[p] y = Concat(x, x)", nox.ModelError, "'p' lacks its attribute 'axis'"),
        ('[p] y = LeakyRelu<alpha="low">(x)', nox.ModelError, "LeakyRelu node 'p'"),
        ("[p] y = Softmax<axis=5>(x)", nox.ShapeError, "p: axis 5 is out of range"),
        ("[p] y = Cast<to=8>(x)", nox.UnsupportedError, "(?i)p: .*string"),
    ],
)
def test_a_malformed_node_is_named(nodes, error, message):
    with pytest.raises(error, match=message):
        nox.load_onnx(parse(f"g (float[2] x) => (float[] y) {{ {nodes} }}"))


def test_all_unsupported_operators_are_listed_at_once():
    text = """g (float[2] x, bool c) => (float[] y) {
        [one] a = Foo(x)  [two] b = Foo(a)  d = my.Wrap(b)
        y = If(c) <then_branch = t () => (float[] u) { [deep] u = my.Bar(d) }, else_branch = e () => (float[] d) {}> }
        <domain: "my", opset_import: ["": 18]> Wrap (v) => (r) { [inner] r = Baz(v) }"""
    with pytest.raises(nox.UnsupportedError) as caught:
        nox.load_onnx(parse(text, domains=', "my": 1'))
    for line in ("Foo: 2 nodes, such as 'one'", "my.Bar: 1 node, such as 'deep'", "Baz: 1 node, such as 'inner'"):
        assert line in str(caught.value)


def test_the_models_own_functions_take_attributes_and_call_each_other():
    text = """g (float[n] x) => (float[] y, float[] z) { y = my.Twice<slope=0.5>(x)  z = my.Leak(x) }
        <domain: "my", opset_import: ["": 18]> Leak <a: float = 0.25> (x, floor) => (y)
            { t = LeakyRelu<alpha: float = @a>(x)  y = Clip(t, floor) }
        <domain: "my", opset_import: ["my": 1]> Twice <slope> (x) => (y)
            { t = my.Leak<a: float = @slope>(x)  y = my.Leak(t) }"""
    module = compiled(parse(text, domains=', "my": 1'), domain={"n": (1, 4)})
    assert_same(results(module, x=np.float32([-8, 2])), [[-1, 2], [-2, 2]])


def test_a_function_that_calls_itself_is_refused():
    text = (
        'g (float x) => (float y) { y = my.F(x) } <domain: "my", opset_import: ["my": 1]> F (x) => (y) { y = my.F(x) }'
    )
    with pytest.raises(nox.ModelError, match="'F' calls itself"):
        nox.load_onnx(parse(text, domains=', "my": 1'))


class Doubling(Op):
    def execute_(self, input_tensors, output_tensors):
        torch.mul(input_tensors[0], 2, out=output_tensors[0])


class ExtendedLoader(ONNXLoader):
    def __init__(self, model_path, device, domain):
        super().__init__(model_path, device, domain)
        self.op_map["Scale"] = self.scale
        self.op_map["my.Double"] = lambda node: self.graph.add_op(Doubling([self.tensor(node.input[0])])).outputs

    def scale(self, node):
        x = self.tensor(node.input[0])
        return x * self.attributes(node)["by"], nox.relu(x)


def test_op_map_adds_operators_at_any_depth(target):
    text = """g (float[n] x, bool c) => (float[] y) { a, b = my.Scale<by=3.0>(x)
        y = If(c) <then_branch = t () => (float[] u) { s = Add(a, b)  u = my.Double(s) },
                   else_branch = e () => (float[] a) {}> }"""
    graph = ExtendedLoader(parse(text, domains=', "my": 1'), "cpu", {"n": (1, 4)}).load()
    assert_same(results(nox.compile(graph, **target), x=np.float32([-1, 2]), c=True), [[-6, 16]])


def test_an_imported_graph_can_be_extended():
    graph = nox.load_onnx(parse(SUM), domain={"n": (1, 4)})
    with graph:
        graph.add_output(nox.relu(graph.outputs["y"]), "positive")
    a = floats(3, 2)
    assert_same(results(nox.compile(graph, backend="reference"), a=a, b=a), [-2 * a, np.maximum(-2 * a, 0)])
