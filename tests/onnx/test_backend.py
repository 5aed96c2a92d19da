import numpy as np
import onnx
import pytest

import nox
from nox.onnx import backend
from tests.onnx.support import assert_same, floats, parse

RESHAPE = """g (float[n] x, int64[1] rows, int64[1] index, float[m] like) => (float[] y) {
    columns = Shape(like)  shape = Concat<axis=0>(rows, columns)  r = Reshape(x, shape)  y = Gather(r, index) }"""


def test_only_inputs_that_decide_a_shape_are_pinned():
    assert backend.prepare(parse(RESHAPE)).pinned == {"rows"}


def test_a_prepared_model_follows_changes_of_shapes_and_pinned_values():
    prepared = backend.prepare(parse(RESHAPE), "CPU", backend="reference")
    for rows, columns, index in [(2, 3, 1), (3, 2, 1), (3, 2, 2), (2, 2, 0)]:
        x = floats(rows * columns)
        found = prepared.run([x, np.int64([rows]), np.int64([index]), floats(columns)])
        assert_same([found[0], found["y"]], [x.reshape(rows, columns)[[index]]] * 2)


def test_wrong_inputs_are_refused():
    prepared = backend.prepare(parse(RESHAPE), backend="reference")
    for inputs in ([floats(2)], {"x": floats(2)}):
        with pytest.raises(nox.InputError, match="takes the inputs"):
            prepared.run(inputs)


def test_one_node_runs_on_its_own():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    assert_same(backend.run_node(node, [floats(2, 3), floats(3)], backend="reference"), [floats(2, 3) - floats(3)])
    assert backend.supports_device("CPU")


def test_a_model_that_takes_a_sequence_is_refused_when_it_is_prepared():
    with pytest.raises(nox.UnsupportedError, match="takes only tensors"):
        backend.prepare(parse("g (seq(float[]) s) => (int64 y) { y = SequenceLength(s) }"))
