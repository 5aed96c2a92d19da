import pytest

import nox
from tests.onnx.support import assert_matches_onnxruntime, compiled, floats, parse


def model_of(nodes):
    return parse(f"""g (float[n, 6] x, int64 k) => (float[] y)
        <int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}},
         int64[1] axes = {{1}}, int64 back = {{-1}}, int64[3] sizes = {{1, 2, 3}}> {{ {nodes} }}""")


CASES = {
    "construct": "e = Exp(x)  s = SequenceConstruct(x, e)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    "sizes": "s = SplitToSequence<axis=1>(x, sizes)  t = SequenceErase(s, one)  y = ConcatFromSequence<axis=1>(t)",
    "uneven parts": "s = SplitToSequence<axis=1>(x, four)  y = SequenceAt(s, back)",
    "a part for each row": "s = SplitToSequence(x)  y = SequenceAt(s, k)",
    "rows without their axis": "s = SplitToSequence<keepdims=0>(x)  y = ConcatFromSequence<axis=1, new_axis=1>(s)",
    "length": "s = SplitToSequence(x)  t = SequenceErase(s)  m = SequenceLength(t)  y = Cast<to=1>(m)",
    "position from data": "e = Exp(x)  s = SequenceConstruct(x, e)  t = SequenceInsert(s, e, k)  y = SequenceAt(t, k)",
    "insert another shape": """s = SplitToSequence<axis=1>(x)  t = SequenceInsert(s, x, one)
        y = ConcatFromSequence<axis=1>(t)""",
    "uneven rows": "s = SplitToSequence(x, two)  y = SequenceAt(s, back)",
    "uneven parts by position": "s = SplitToSequence<axis=1>(x, sizes)  y = SequenceAt(s, k)",
    "erase among uneven parts": """s = SplitToSequence<axis=1>(x, sizes)  t = SequenceErase(s, k)
        u = SequenceInsert(t, x, k)  v = SequenceAt(u, one)  w = SequenceInsert(u, v)
        y = ConcatFromSequence<axis=1>(w)""",
    "parts that turn out alike": """s = SplitToSequence<axis=1>(x, sizes)  p = SequenceAt(s, k)
        t = SequenceConstruct(x, p)  u = SequenceErase(t, k)  y = ConcatFromSequence<axis=0, new_axis=1>(u)""",
    "sizes from data": """top = ReduceMax<keepdims=0>(x, axes)  e = Equal(top, top)  ones = Cast<to=7>(e)
        s = SplitToSequence(x, ones)  y = SequenceAt(s, k)""",
    "map": """s = SplitToSequence<axis=1>(x, sizes)
        t = SequenceMap(s) <body = b (float[] a) => (float[] r) { r = Softmax(a) }>
        y = ConcatFromSequence<axis=1>(t)""",
    "map over rows": """s = SplitToSequence(x)
        t = SequenceMap(s) <body = b (float[] a) => (float[] r) { r = Softmax(a) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "optional": "o = Optional(x)  v = OptionalGetElement(o)  h = OptionalHasElement(o)  y = Where(h, v, v)",
    "optional by data": """c = Less(k, one)
        o = If(c) <then_branch = t () => (optional(float[]) a) { a = Optional(x) },
                   else_branch = e () => (optional(float[]) b) { b = Optional<type: type_proto = float[]>() }>
        h = OptionalHasElement(o)
        y = If(h) <then_branch = p () => (float[] u) { u = OptionalGetElement(o) },
                   else_branch = q () => (float[] v) { v = Neg(x) }>""",
}


@pytest.mark.parametrize("case", CASES)
def test_sequences_and_optionals_match_onnxruntime(case, target):
    model = model_of(CASES[case])
    module = compiled(model, target, domain={"n": (1, 5)})
    for n, k in [(1, 0), (3, 1), (5, -2)]:
        assert_matches_onnxruntime(model, module, x=floats(n, 6), k=k)


def test_a_position_out_of_range_is_an_error_of_the_call():
    module = compiled(model_of(CASES["a part for each row"]), domain={"n": (1, 5)})
    with pytest.raises(nox.InputError, match="position 3 is out of range for a sequence of length 3"):
        module(x=floats(3, 6), k=3)


def test_a_position_from_data_needs_elements_that_differ_on_one_axis_at_most():
    with pytest.raises(nox.UnsupportedError, match="may differ on one axis only"):
        nox.load_onnx(model_of("t = Transpose(x)  s = SequenceConstruct(x, t)  y = SequenceAt(s, k)"))


def test_uneven_parts_cannot_be_stacked():
    nodes = "s = SplitToSequence(x, two)  y = ConcatFromSequence<axis=0, new_axis=1>(s)"
    module = compiled(model_of(nodes), domain={"n": (1, 5)})
    assert module(x=floats(4, 6), k=0)["y"].shape == (2, 2, 6)
    with pytest.raises(nox.ShapeError, match="differ on axis 0"):
        module(x=floats(5, 6), k=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (seq(float[]) s) => (int64 y) { y = SequenceLength(s) }", "input 's' is of the kind 'sequence'"),
        ("g (float[2] x) => (seq(float[]) y) { y = SequenceConstruct(x) }", "output 'y' is a sequence"),
    ],
)
def test_only_tensors_enter_and_leave_a_model(text, message):
    with pytest.raises(nox.UnsupportedError, match=message):
        nox.load_onnx(parse(text))
