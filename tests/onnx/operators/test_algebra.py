import numpy as np
import pytest

import nox
from tests.onnx.operators.one_node import check, fed, floats, ints, load, model_of

POINTS = [{"b": 1, "n": 1}, {"b": 3, "n": 7}, {"b": 2, "n": 2}]


def test_einsum_of_attention_scores():
    check("Einsum", [floats("b", "n", 2, 4), floats("b", 3, 2, 4)], POINTS, opset=12, equation="bqhd,bkhd->bhqk")


def test_einsum_keeps_the_type_of_integers():
    check("Einsum", [ints("b", "n", "n", high=9, dtype=np.int32)], POINTS, equation="...ii")


def test_det_of_stacks_of_any_order():
    check("Det", [floats("b", "n", "n")], POINTS, opset=11)


def test_det_pivots_and_survives_singular_matrices():
    matrices = [[[0, 1, 0], [0, 0, 2], [3, 0, 0]], [[1, 2, 3], [2, 4, 6], [0, 0, 1]], np.zeros((3, 3))]
    check("Det", [fed(matrices)], oracle=lambda _: [np.float32([6, 0, 0])])


def test_det_refuses_oblong_matrices():
    with pytest.raises(nox.ShapeError, match="not square"):
        load(model_of("Det", [floats(2, 3)]))
