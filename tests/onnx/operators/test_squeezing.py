"""Squeeze with no axes, on extents that are 1 in only some calls."""

import itertools

import numpy as np
import pytest

import nox
from tests.onnx.support import assert_matches_onnxruntime, assert_same, compiled, floats, onnx_runtime, parse, results

DOMAIN = {"a": (1, 3), "b": (1, 3)}
POINTS = list(itertools.product((1, 3), repeat=2))
START = "m (float[a, 1, b, 4] x) => (y) <int64[1] flat = {-1}, int64 two = {2}, float zero = {0}>"


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_later_nodes_see_the_rank_that_the_call_gives(backend):
    model = parse(START + "{ s = Squeeze(x)  p = Softmax<axis = 0>(s)  y = Reshape(p, flat) }")
    module = compiled(model, {"backend": backend}, domain=DOMAIN)
    for a, b in POINTS:
        assert_matches_onnxruntime(model, module, x=floats(a, 1, b, 4))


def test_it_works_in_a_loop():
    body = """body (int64 i, bool go, float sum) => (on, next) {
        s = Squeeze(x)  r = Shape(s)  n = Size(r)  f = Cast<to = 1>(n)  next = Add(sum, f)  on = Identity(go)
    }"""
    model = parse(f'{START} {{ y = Loop(two, "", zero) <body = {body}> }}')
    module = compiled(model, domain=DOMAIN)
    for a, b in POINTS:
        assert_matches_onnxruntime(model, module, x=floats(a, 1, b, 4))


def test_it_works_on_a_length_that_data_decides():
    nodes = "at = NonZero(x)  s = Squeeze(at)  picked = Gather(x, s)  y = ReduceSum<keepdims = 0>(picked)"
    model = parse(f"m (float[3] x) => (y) {{ {nodes} }}")
    module = compiled(model, {"backend": "c"})
    for x in ([0, 0, 0], [0, 2, 0], [1, 0, 3]):
        assert_matches_onnxruntime(model, module, x=np.float32(x))


def test_an_output_keeps_the_axis_with_a_warning_and_has_the_right_elements():
    model = parse(START + "{ s = Squeeze(x)  y = Softmax<axis = 0>(s) }")
    with pytest.warns(UserWarning, match="keeps that axis"):
        module = compiled(model, {"backend": "c"}, domain=DOMAIN)
    assert "y: float32[a, b, 4]" in repr(module)
    for a, b in POINTS:
        (expected,) = onnx_runtime(model)({"x": floats(a, 1, b, 4)})
        assert_same(results(module, x=floats(a, 1, b, 4)), [expected.reshape(a, b, 4)])


def test_a_call_whose_rank_does_not_fit_the_later_nodes_fails():
    model = parse("m (float[a, 1, 4] x) => (y) { s = Squeeze(x)  y = Transpose<perm = [1, 0]>(s) }")
    module = compiled(model, domain={"a": (1, 3)})
    assert_matches_onnxruntime(model, module, x=floats(2, 1, 4))
    with pytest.raises(nox.ShapeError, match="give it a rank that does not fit"):
        module(floats(1, 1, 4))


def test_outputs_that_differ_in_more_than_that_axis_are_refused():
    model = parse("m (float[a, 4] x) => (y) { s = Squeeze(x)  r = Shape(s)  t = Add(r, r)  y = ConstantOfShape(t) }")
    with pytest.raises(nox.UnsupportedError, match="whether a is 1; narrow the domain"):
        nox.load_onnx(model, domain={"a": (1, 3)})
