import numpy as np
import pytest
from onnx import TensorProto, helper

import nox
from tests.onnx.operators.one_node import check, f32, fed, floats, load, model_of

COUNT = 20_000


def run(op, inputs, feeds, **options):
    module = nox.compile(load(model_of(op, inputs, **options), [{"n": 1}, {"n": COUNT}]))
    return [y.numpy() for y in module(*feeds).values()]


def test_uniform_numbers_fill_their_range():
    (y,) = run("RandomUniform", [], [], shape=[COUNT], low=2.0, high=6.0, seed=1.0)
    assert y.dtype == np.float32
    np.testing.assert_allclose(np.histogram(y, 4, (2, 6))[0] / COUNT, 0.25, atol=0.01)


def test_normal_numbers_take_their_shape_and_type_from_a_tensor():
    (y,) = run("RandomNormalLike", [floats("n", dtype=np.float64)], [np.zeros(COUNT)], mean=3.0, scale=2.0)
    assert (y.shape, y.dtype) == ((COUNT,), np.float64)
    np.testing.assert_allclose([y.mean(), y.std()], [3, 2], atol=0.05)


def test_bernoulli_keeps_to_each_probability():
    (y,) = run("Bernoulli", [floats("n", 3)], [np.tile(f32([0, 0.3, 1]), (COUNT, 1))], dtype=TensorProto.INT32)
    assert y.dtype == np.int32
    np.testing.assert_allclose(y.mean(0), [0, 0.3, 1], atol=0.01)


def test_multinomial_takes_log_probabilities():
    (y,) = run("Multinomial", [floats(1, 4)], [f32([[0, -np.inf, np.log(3), -np.inf]])], sample_size=COUNT)
    np.testing.assert_allclose(np.bincount(y[0], minlength=4) / COUNT, [0.25, 0, 0.75, 0], atol=0.01)


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_dropout_outside_training_changes_nothing(opset):
    check("Dropout", [floats("n")], [{"n": 1}, {"n": 9}], opset=opset)


def test_dropout_follows_a_flag_that_data_sets():
    inputs, x = [floats("n"), f32(0.25), fed(True, bool)], np.ones(COUNT, np.float32)
    y, mask = run("Dropout", inputs, [x, True], outputs=2)
    np.testing.assert_allclose(y, mask / 0.75, rtol=1e-6)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    y, mask = run("Dropout", inputs, [x, False], outputs=2)
    assert mask.all() and (y == x).all()


def test_each_iteration_of_a_loop_draws_new_numbers():
    flag = helper.make_tensor_value_info("go", TensorProto.BOOL, [])
    carried = [helper.make_tensor_value_info("i", TensorProto.INT64, []), flag]
    draw = helper.make_node("RandomUniform", [], ["noise"], shape=[3], seed=5.0)
    body = helper.make_graph([draw], "body", carried, [flag, helper.make_empty_tensor_value_info("noise")])
    module = nox.compile(load(model_of("Loop", [np.array(4), np.array(True)], body=body)))
    assert len(np.unique([module()["y0"], module()["y0"]])) == 2 * 4 * 3
