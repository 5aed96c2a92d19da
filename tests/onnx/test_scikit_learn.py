"""Files that skl2onnx makes of fitted models, against ONNX Runtime."""

import numpy as np
import pytest
import skl2onnx
from sklearn import (
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import nox
from nox import cli
from tests.onnx.support import onnx_runtime, results

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((300, 5)).astype(np.float32)
NUMBER = X[:, 0] + X[:, 1] * X[:, 2] + RNG.standard_normal(300).astype(np.float32) / 4
BINARY, CLASSES = np.where(NUMBER > 0, 7, 3), np.digitize(NUMBER, [-1, 0, 1]) * 2
GAPPY = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
CODES = (X * 1.5).clip(-2, 2).astype(np.int64)

COLUMNS = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 3]),
    (preprocessing.OrdinalEncoder(), [4]),
    (preprocessing.MinMaxScaler(), [1, 2]),
)
MODELS = {
    "a tree": (tree.DecisionTreeClassifier(), X, CLASSES),
    "a tree of two targets": (tree.DecisionTreeRegressor(), X, X[:, :2]),
    "a binary forest": (ensemble.RandomForestClassifier(11), X, BINARY),
    "a forest of integers": (ensemble.ExtraTreesClassifier(9, min_samples_leaf=3), CODES, CLASSES),
    "a forest with gaps": (ensemble.RandomForestRegressor(10), GAPPY, NUMBER),
    "binary boosting": (ensemble.GradientBoostingClassifier(n_estimators=20), X, BINARY),
    "boosting of classes": (ensemble.GradientBoostingClassifier(n_estimators=10), X, CLASSES),
    "an isolation forest": (ensemble.IsolationForest(n_estimators=2, max_samples=16), X, None),
    "logistic regression": (
        make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        X,
        BINARY,
    ),
    "ridge": (make_pipeline(impute.SimpleImputer(), decomposition.PCA(3), linear_model.Ridge()), GAPPY, NUMBER),
    "columns": (make_pipeline(COLUMNS, preprocessing.Normalizer(), linear_model.LogisticRegression()), CODES, CLASSES),
    "naive Bayes": (make_pipeline(preprocessing.Binarizer(), naive_bayes.BernoulliNB()), X, CLASSES),
    "a linear SVC": (svm.LinearSVC(), X, CLASSES),
    "a binary SVC": (svm.SVC(kernel="poly"), X, BINARY),
    "a binary SVC's probabilities": (svm.SVC(kernel="linear", probability=True), X, BINARY),
    "an SVC's probabilities": (svm.SVC(probability=True), X, CLASSES),
    "an SVR": (svm.SVR(), X, NUMBER),
}


def converted(estimator, x, y):
    estimator.set_params(**{name: 0 for name in estimator.get_params() if name.endswith("random_state")})
    return skl2onnx.to_onnx(
        estimator.fit(x[:200], y if y is None else y[:200]), x[:1], target_opset={"": 18, "ai.onnx.ml": 3}
    )


def as_array(result):
    return np.float32([list(row.values()) for row in result]) if isinstance(result, list) else result


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_onnx_runtime_at_any_batch(name, backend):
    _, x, _ = MODELS[name]
    model = converted(*MODELS[name])
    module = nox.compile(nox.load_onnx(model, domain={"X_dim0": (1, 100)}), backend=backend)
    for rows in x[200:201], x[200:237]:
        for got, wanted in zip(results(module, X=rows), map(as_array, onnx_runtime(model)({"X": rows})), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


def test_string_labels_are_refused_but_their_probabilities_are_not():
    forest = ensemble.RandomForestClassifier(3)
    model, domain = converted(forest, X, np.array(["b", "c", "a"])[CLASSES % 3]), {"X_dim0": (1, 300)}
    with pytest.raises(nox.UnsupportedError, match="train the model on integer labels, or return only its scores"):
        nox.load_onnx(model, domain=domain)
    module = nox.compile(nox.load_onnx(model, domain=domain, outputs=["output_probability"]))
    np.testing.assert_allclose(results(module, X=X)[0], forest.predict_proba(X), atol=1e-6)


def test_a_tied_vote_goes_to_the_first_class_as_in_scikit_learn():
    for labels in BINARY, CLASSES:
        forest = ensemble.RandomForestClassifier(10)
        module = nox.compile(nox.load_onnx(converted(forest, X, labels), domain={"X_dim0": (1, 300)}))
        best = np.sort(forest.predict_proba(X))[:, -2:]
        assert (best[:, 0] == best[:, 1]).any()
        np.testing.assert_array_equal(results(module, X=X)[0], forest.predict(X))


def test_neighbours_within_a_radius_match_scikit_learn():
    regressor = neighbors.RadiusNeighborsRegressor(2.5)
    module = nox.compile(nox.load_onnx(converted(regressor, X, NUMBER), domain={"X_dim0": (1, 9)}), backend="reference")
    np.testing.assert_allclose(results(module, X=X[:9])[0][:, 0], regressor.predict(X[:9]), atol=1e-5)


def test_noxc_verifies_a_model_that_ends_in_maps(tmp_path):
    path = tmp_path / "forest.onnx"
    path.write_bytes(converted(*MODELS["a binary forest"]).SerializeToString())
    assert cli.main(["verify", str(path), "--dim", "X_dim0=1:50"]) == 0
