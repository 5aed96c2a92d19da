import numpy as np
import pytest

import nox
from tests.onnx.support import assert_matches_onnxruntime, assert_same, compiled, floats, parse, results


def branching(then, otherwise, after="y = Identity(r)"):
    """An If on the input `c`, whose branches compute `a` and `b`."""
    return parse(f"""
        g (bool c, float[n, 4] x) => (float[] y) <float[4] w = {{1, 2, 3, 4}}, int64[1] zero = {{0}}> {{
            r = If(c) <then_branch = t () => (float[] a) {{ {then} }},
                       else_branch = e () => (float[] b) {{ {otherwise} }}>
            {after}
        }}""")


def check_both_ways(model, target):
    module = compiled(model, target, domain={"n": (1, 8)})
    for c in (True, False):
        for n in (1, 3, 8):
            assert_matches_onnxruntime(model, module, c=c, x=floats(n, 4))


def test_branches_read_outer_inputs_and_initializers(target):
    check_both_ways(branching("a = Add(x, w)", "b = Mul(x, w)"), target)


def test_branches_may_differ_in_length(target):
    check_both_ways(branching("a = Concat<axis=0>(x, x)", "b = Relu(x)", "y = Exp(r)"), target)


def test_a_branch_may_return_an_outer_value_as_it_is(target):
    model = parse("""g (bool c, float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
        y = If(c) <then_branch = t () => (float[2] x) {}, else_branch = e () => (float[2] w) {}> }""")
    module, x = compiled(model, target), floats(2)
    assert_same(results(module, c=True, x=x), [x])
    assert_same(results(module, c=False, x=x), [[1, 2]])


def test_branches_may_differ_in_rank_if_the_outputs_do_not(target):
    after = "s = Exp(r)  y = Flatten<axis=0>(s)"
    check_both_ways(branching("a = ReduceSum<keepdims=0>(x, zero)", "b = Add(x, w)", after), target)


def test_ranks_may_stay_apart_beyond_the_enclosing_branch(target):
    inner = """top = ReduceMax<keepdims=0>(x)  one = Constant<value_float=1.0>()  big = Greater(top, one)
        i = If(big) <then_branch = p () => (float[] u) { u = Unsqueeze(x, zero) },
                     else_branch = q () => (float[] v) { v = ReduceSum<keepdims=0>(x, zero) }>
        a = Neg(i)"""
    check_both_ways(branching(inner, "b = Add(x, w)", "y = Flatten<axis=0>(r)"), target)


def test_outputs_that_differ_in_rank_are_refused():
    with pytest.raises(nox.UnsupportedError, match=r"rank 3 after the then branch but .* rank 2 after the else"):
        nox.load_onnx(branching("a = Unsqueeze(x, zero)", "b = Relu(x)"), domain={"n": (1, 8)})


def test_too_many_rank_changing_branches_are_refused_instead_of_taking_forever():
    nodes = "\n".join(
        f"""r{i} = If(c{i}) <then_branch = t () => (float[] a) {{ a = Unsqueeze(x{i}, zero) }},
                             else_branch = e () => (float[] b) {{ b = Relu(x{i}) }}>
            x{i + 1} = Flatten<axis=0>(r{i})"""
        for i in range(30)
    )
    conditions = ", ".join(f"bool c{i}" for i in range(30))
    model = parse(f"g (float[1, 4] x0, {conditions}) => (float[] x30) <int64[1] zero = {{0}}> {{ {nodes} }}")
    with pytest.raises(nox.UnsupportedError, match="too many branches"):
        nox.load_onnx(model)


@pytest.mark.parametrize("broken", [True, False])
def test_an_ill_shaped_branch_is_an_error_only_when_it_is_taken(target, broken):
    bad, good = "v = Constant<value_floats=[1.0, 2.0, 3.0]>()  {} = Add(x, v)", "{} = Relu(x)"
    then, otherwise = (bad, good) if broken else (good, bad)
    module, x = (
        compiled(branching(then.format("a"), otherwise.format("b")), target, domain={"n": (1, 8)}),
        floats(2, 4),
    )
    with pytest.raises(nox.ShapeError, match=f"{'then' if broken else 'else'} branch.*cannot broadcast"):
        module(c=broken, x=x)
    assert_same(results(module, c=not broken, x=x), [np.maximum(x, 0)])


def test_a_chain_of_branches_of_which_only_one_fits_what_follows_is_built_once():
    nodes = "\n".join(
        f"""r{i} = If(c{i}) <then_branch = t () => (float[] a) {{ a = Relu(x{i}) }},
                             else_branch = e () => (float[] b) {{ b = Unsqueeze(x{i}, zero) }}>
            x{i + 1} = Transpose<perm=[1, 0]>(r{i})"""
        for i in range(20)
    )
    conditions = {f"c{i}": True for i in range(20)}
    inputs = ", ".join(f"bool {name}" for name in conditions)
    model = parse(f"g (float[2, 3] x0, {inputs}) => (float[] x20) <int64[1] zero = {{0}}> {{ {nodes} }}")
    assert_matches_onnxruntime(model, compiled(model), x0=floats(2, 3), **conditions)


def test_two_ill_shaped_branches_fail_the_import():
    bad = "v = Constant<value_floats=[1.0, 2.0, 3.0]>()  {} = Add(x, v)"
    with pytest.raises(nox.ShapeError, match="cannot broadcast"):
        nox.load_onnx(branching(bad.format("a"), bad.format("b")), domain={"n": (1, 8)})


def test_a_branch_that_the_domain_rules_out_is_never_imported():
    model = parse("""g (float[n] x) => (float[] y) <int64 ten = {10}> {
        size = Size(x)  small = Less(size, ten)
        y = If(small) <then_branch = t () => (float[] a) { a = Neg(x) },
                       else_branch = e () => (float[] b) { b = NoSuchOp(x) }> }""")
    assert_same(results(compiled(model, domain={"n": (1, 9)}), x=floats(3)), [-floats(3)])
    with pytest.raises(nox.UnsupportedError, match="NoSuchOp"):
        nox.load_onnx(model, domain={"n": (1, 10)})


def test_each_node_of_a_branch_is_an_op_of_its_subgraph():
    graph = nox.load_onnx(branching("s = Add(x, w)  a = Neg(s)", "b = Relu(x)"), domain={"n": (1, 8)})
    assert [op.type for op in graph.ops] == ["If", "Identity"]
    assert [op.type for op in graph.ops[0].subgraphs["then"].ops] == ["Add", "Neg"]
    report = graph.validate_onnx_control_flow()
    assert report.ok and report.errors == []


def test_validation_finds_a_branch_that_was_changed_afterwards():
    graph = nox.load_onnx(branching("a = Add(x, w)", "b = Relu(x)"), domain={"n": (1, 8)})
    result = graph.ops[0].subgraphs["else"].output_values[0]
    result.type = result.type.with_dtype(nox.DataType.INT32)
    report = graph.validate_onnx_control_flow()
    assert not report.ok and "int32[n, 4] in the else branch" in report.errors[0]


NESTED = """g (bool c, bool d, float[2] x) => (float[] y) {{
    y = If(c) <else_branch = e () => (float[] b) {{ b = Neg(x) }}, then_branch = t () => (float[] a) {{
        a = If({}) <then_branch = p () => (float[] u) {{ u = Relu(x) }}, else_branch = q () => {}> }}> }}"""


@pytest.mark.parametrize(
    ("condition", "branch", "message"),
    [
        ("x", "(float[] v) { v = Abs(x) }", "its condition is float32, but must be bool"),
        ("d", "(float[] v, float[] z) { v = Abs(x)  z = Exp(x) }", "gives 1 outputs and the else branch 2"),
        ("d", "(int64[] v) { v = Cast<to=7>(x) }", "float32 in the then branch but int64 in the else"),
        ("d", "(float[] v) { v = Cast<to=7>(x) }", "float32 in the then branch but int64 in the else"),
        ("d", "(float[] v) { v = Abs(b) }", "reads 'b', which is no input"),
    ],
)
def test_malformed_control_flow_is_refused_at_any_depth(condition, branch, message):
    with pytest.raises(nox.ModelError, match=message):
        nox.load_onnx(parse(NESTED.format(condition, branch)))
