import numpy as np
import pytest

import nox
from tests.onnx.operators.one_node import check, ints, load, model_of

POINTS = [{"n": 1, "m": 1}, {"n": 12, "m": 2}, {"n": 3, "m": 9}]
GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "ngram_counts": [0, 2, 6],
    "pool_int64s": [0, 2, 0, 1, 1, 1, 0, 1, 2],
    "ngram_indexes": [4, 0, 3, 1, 2],
    "weights": [0.5, 1.5, 2.5, 3.5, 4.5],
}


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique_elements_and_slices(axis, ascending):
    check(
        "Unique", [ints("n", "m", high=2, dtype=np.float32)], POINTS, outputs=4, opset=11, axis=axis, sorted=ascending
    )


def test_unique_of_nothing_is_nothing():
    def oracle(x):
        return np.unique(x, return_index=True, return_inverse=True, return_counts=True)

    check("Unique", [ints("n", high=3)], [{"n": 0}, {"n": 9}], oracle=oracle, outputs=4)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_grams_with_skips_in_rows_of_any_length(mode):
    check("TfIdfVectorizer", [ints("m", "n", high=2)], POINTS, opset=9, mode=mode, **GRAMS)


def test_a_pool_of_strings_is_refused():
    model = model_of(
        "TfIdfVectorizer", [ints(3, high=2)], mode="TF", **GRAMS | {"pool_int64s": None, "pool_strings": ["a"]}
    )
    with pytest.raises(nox.UnsupportedError, match="strings"):
        load(model)
