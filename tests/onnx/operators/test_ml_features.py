"""The operators of ai.onnx.ml that are not trees, in the forms that skl2onnx does not write."""

import math

import numpy as np
import pytest
from onnx import numpy_helper

import nox
from tests.onnx.operators.one_node import check, f32, fed, floats, i64, ints, load, model_of, weights

POINTS = [{"n": 1}, {"n": 9}]
X, CODES = floats("n", 3), ints("n", 3, low=-2, high=3)
ODD = fed([[1, math.nan, -0.0], [0, 0, 0], [-2.5, -1, -3], [7, math.inf, 1.5]])
SVM = {"support_vectors": weights(15), "kernel_params": [0.5, 0.25, 3.0]}
SVC = SVM | {"outputs": 2, "classlabels_ints": [5, 1, 8], "vectors_per_class": [2, 1, 2], "rho": weights(3)}
SVC |= {"coefficients": weights(10)}
BINARY = SVC | {"classlabels_ints": [5, 1], "vectors_per_class": [2, 3], "rho": [0.1], "coefficients": weights(5)}
ONE_ROW = {"outputs": 2, "classlabels_ints": [5, 1], "coefficients": weights(3), "intercepts": [0.1]}
CASES = {
    "Scaler of integers": ([CODES], {"offset": [0.5], "scale": [3.0]}),
    "Scaler of float64": ([floats("n", 3, dtype=np.float64)], {"offset": weights(3), "scale": [1.0, 2, 3]}),
    "Normalizer by the greatest": ([fed([[-3, 1], [-2, -1], [0, 0]])], {"norm": "MAX"}),
    "Normalizer of integers": ([CODES], {"norm": "L1"}),
    "Normalizer of a vector": ([floats("n")], {"norm": "L2"}),
    "Imputer of a number": ([ODD], {"imputed_value_floats": [9.0], "replaced_value_float": 0.0}),
    "Imputer of integers": ([CODES], {"imputed_value_int64s": [7, 8, 2**60 + 1], "replaced_value_int64": -1}),
    "OneHotEncoder of floats": ([ODD], {"cats_int64s": [7, 0, -2, 1]}),
    "LabelEncoder of integers": ([CODES], {"keys_int64s": [3, -2, 0], "values_floats": [0.5, 2, 3]}),
    "LabelEncoder of NaN": ([ODD], {"keys_floats": [math.nan, 0, 7], "values_int64s": [4, 5, 6], "ml_opset": 4}),
    "FeatureVectorizer": ([X, floats("n", 2, 2), floats("n", 1)], {"inputdimensions": [2, 4, 3]}),
    "ArrayFeatureExtractor of a vector": ([i64([4, 5, 6]), ints("n", high=2)], {}),
    "ArrayFeatureExtractor of rows": ([floats("n", 2, 3), i64([[2], [0]])], {}),
    "LinearRegressor": ([X], {"coefficients": weights(6), "targets": 2, "post_transform": "SOFTMAX"}),
    "LinearClassifier of one score": ([CODES], ONE_ROW),
    "LinearClassifier of one logit": ([floats(3)], ONE_ROW | {"post_transform": "LOGISTIC"}),
    "SVMRegressor without vectors": ([X], {"coefficients": weights(3), "rho": [0.5], "n_supports": 0} | SVM),
    "SVMRegressor of one class": (
        [X],
        SVM | {"coefficients": weights(5), "rho": [0.1], "n_supports": 5, "one_class": 1},
    ),
    "SVMClassifier without vectors": ([X], SVC | {"vectors_per_class": [0, 0, 0], "coefficients": weights(9)}),
    "SVMClassifier with a class of no vectors": ([X], SVC | {"vectors_per_class": [2, 0, 3], "kernel_type": "POLY"}),
    "SVMClassifier of margins": ([CODES], SVC | {"kernel_type": "SIGMOID", "post_transform": "SOFTMAX"}),
    "SVMClassifier of one logit": ([X], BINARY | {"post_transform": "LOGISTIC"}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_onnx_runtime(name):
    inputs, attributes = CASES[name]
    check(name.split()[0], inputs, POINTS, domain="ai.onnx.ml", **attributes)


def test_the_last_of_equal_keys_counts():
    tensors = {
        "keys_tensor": np.int32([2, 1, 2]),
        "values_tensor": np.int16([4, 5, 6]),
        "default_tensor": np.int16([9]),
    }
    attributes = {name: numpy_helper.from_array(each) for name, each in tensors.items()} | {"ml_opset": 4}
    check(
        "LabelEncoder",
        [fed([2, 1, 0], np.int32)],
        domain="ai.onnx.ml",
        oracle=lambda x: [np.int16([6, 5, 9])],
        **attributes,
    )


def test_integers_are_binarised_at_a_fraction():
    check("Binarizer", [CODES], POINTS, domain="ai.onnx.ml", threshold=-0.5, oracle=lambda x: [i64(x >= 0)])


@pytest.mark.parametrize(
    "op, inputs, attributes, given, message",
    [
        ("OneHotEncoder", [fed([0])], {"cats_int64s": [1], "zeros": 0}, f32([2]), "none of the categories"),
        ("ArrayFeatureExtractor", [f32([1, 2]), fed([0], np.int64)], {}, i64([2]), "out of range"),
    ],
)
def test_a_value_outside_the_table_fails_the_call(op, inputs, attributes, given, message):
    module = nox.compile(load(model_of(op, inputs, domain="ai.onnx.ml", **attributes)))
    with pytest.raises(nox.InputError, match=message):
        module(given)


@pytest.mark.parametrize(
    "op, attributes, error, message",
    [
        ("LabelEncoder", {"keys_floats": [1.0], "values_strings": ["a"]}, nox.UnsupportedError, "integer codes"),
        ("LabelEncoder", {"classes_strings": ["a"], "ml_opset": 1}, nox.UnsupportedError, "integer codes"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, nox.ModelError, "1 keys, but 2 values"),
        ("Scaler", {"scale": [1.0, 2.0]}, nox.ShapeError, "2 scales for 3 features"),
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, nox.ShapeError, "3 features; expected 2"),
        ("LinearRegressor", {"coefficients": weights(3), "targets": 2}, nox.ModelError, "do not make 2 rows"),
        ("SVMClassifier", SVC | {"rho": [1.0]}, nox.ModelError, "1 values in 'rho'"),
    ],
)
def test_strings_and_attributes_that_do_not_fit_are_refused(op, attributes, error, message):
    with pytest.raises(error, match=message):
        load(model_of(op, [floats(2, 3)], domain="ai.onnx.ml", **attributes))
