"""Trees as converters other than skl2onnx write them, and malformed ones."""

import itertools
import math

import numpy as np
import pytest
from onnx import numpy_helper

import nox
from tests.fuzz import forests
from tests.onnx.operators.one_node import Feed, check, fed, floats, load, model_of

POINTS = [{"n": 1}, {"n": 40}]
PLAIN_MODES = [mode for mode in forests.COMPARISONS if mode != "MEMBER"]
THRESHOLDS = (-2, -1, -0.5, 0, 0.1, 1, 2)


def features(dtype=np.float32):
    choices = [*THRESHOLDS, 0.7, *([math.nan, math.inf, -math.inf] if np.dtype(dtype).kind == "f" else [])]
    return Feed(("n", 3), dtype, lambda rng, shape, sizes: rng.choice(choices, shape))


def grown(targets, votes, count=6):
    return forests.grow(5, count, 3, targets, 4, votes, PLAIN_MODES, THRESHOLDS)


def named(trees, kind, weight=float):
    """The attributes of opset 1."""
    nodes, votes = [], []

    def add(tree, node, ids):
        own, at = next(ids), len(nodes)
        nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
        if isinstance(node, forests.Split):
            false, true = add(tree, node.if_false, ids), add(tree, node.if_true, ids)
            nodes[at] = tree, own, f"BRANCH_{node.mode}", node[1], float(node[2]), int(node.nan_is_true), true, false
        else:
            votes.extend((tree, own, target, weight(each)) for target, each in node)
        return own

    for i, tree in enumerate(trees):
        add(i, tree, itertools.count())
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attributes = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))}
    return attributes | {f"{kind}_{n}": each for n, each in zip(("treeids", "nodeids", "ids", "weights"), zip(*votes))}


def indexed(trees, targets, dtype):
    """The attributes of opset 5."""
    forest = forests.as_forest(trees, targets)
    members = [x for i in np.flatnonzero(forest.modes == 6) for x in (*forest.members[forest.sets == i], math.nan)]
    floats = {"nodes_splits": forest.thresholds, "leaf_weights": forest.weights, "membership_values": members}
    attributes = {name: numpy_helper.from_array(np.array(each, dtype)) for name, each in floats.items()}
    for way, links in ("true", forest.if_true), ("false", forest.if_false):
        attributes |= {f"nodes_{way}nodeids": np.maximum(links, ~links), f"nodes_{way}leafs": (links < 0).astype(int)}
    return attributes | {
        "tree_roots": forest.roots,
        "nodes_modes": numpy_helper.from_array(forest.modes.astype(np.uint8)),
        "nodes_featureids": forest.features,
        "nodes_missing_value_tracks_true": forest.nan_is_true.astype(int),
        "leaf_targetids": forest.targets,
        "n_targets": targets,
    }


def check_ml(op, x, ml_opset=3, **attributes):
    check(op, [x], POINTS, domain="ai.onnx.ml", ml_opset=ml_opset, **attributes)


@pytest.mark.parametrize("votes", ["some", "tree's"])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_a_regressor_aggregates_only_the_votes_that_there_are(aggregate, votes):
    attributes = named(grown(4, votes, 3), "target") | {"n_targets": 4}
    check_ml("TreeEnsembleRegressor", features(), 1, aggregate_function=aggregate, **attributes)


def test_a_base_value_needs_no_vote_and_one_target_is_transformed_too():
    attributes = named([forests.Split("LEQ", 0, 0, False, [(0, 2)], [])], "target") | {"base_values": [-2.0]}
    attributes["oracle"] = lambda x: [np.float32([[0.5], [1 / (1 + math.e**2)]])]
    check_ml("TreeEnsembleRegressor", fed([[-1], [1]]), post_transform="LOGISTIC", **attributes)


@pytest.mark.parametrize("transform", ["SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC", "PROBIT"])
def test_a_classifier_transforms_its_scores(transform):
    attributes = named(grown(3, "one"), "class", lambda weight: (weight + 2.25) / 32)
    labels = {"classlabels_int64s": [7, -1, 3], "base_values": [0.01 * (transform == "PROBIT")] * 3}
    check_ml("TreeEnsembleClassifier", features(), outputs=2, post_transform=transform, **attributes, **labels)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_a_class_without_a_vote_does_not_win(dtype):
    attributes = named(grown(5, "one", 2), "class", lambda weight: weight - 3.0)
    check_ml("TreeEnsembleClassifier", features(dtype), outputs=2, classlabels_int64s=range(5), **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.125]}])
@pytest.mark.parametrize("weight", [float, lambda weight: abs(weight) / 16])
def test_a_binary_classifier_with_one_score_gets_two(weight, base, transform):
    attributes = named(grown(1, "all"), "class", weight) | base | {"post_transform": transform}
    check_ml("TreeEnsembleClassifier", features(), outputs=2, classlabels_int64s=[4, 9], **attributes)


def test_a_binary_classifier_with_two_scores_picks_the_greater():
    tree = forests.Split("LEQ", 0, 0, False, [(0, 0.75), (1, 0.25)], [(0, 0.25), (1, 0.75)])
    expected = np.array([4, 9]), np.array([[0.75, 0.25], [0.25, 0.75]], np.float32)
    attributes = named([tree], "class") | {"classlabels_int64s": [4, 9], "oracle": lambda x: expected}
    check_ml("TreeEnsembleClassifier", fed([[-1], [1]]), outputs=2, **attributes)


def test_thresholds_and_weights_may_be_float64():
    attributes = named(grown(2, "all"), "target") | {"base_values": [0.1, 0.2]}
    for name in ("nodes_values", "target_weights", "base_values"):
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name)))
    check_ml("TreeEnsembleRegressor", features(np.float64), n_targets=2, **attributes)


@pytest.mark.parametrize("aggregate, dtype", [(0, np.float32), (1, np.float64), (2, np.float32), (3, np.float64)])
def test_opset_5_tests_membership_of_sets(aggregate, dtype):
    trees = forests.grow(5, 12, 3, 3, 4, "one", ["MEMBER", "MEMBER", "LT", "EQ"], np.array(THRESHOLDS, dtype).tolist())
    trees = [tree for tree in trees if isinstance(tree, forests.Split)]
    attributes, op = indexed(trees, 3, dtype), ["add", "add", "min", "max"][aggregate]

    def oracle(x):
        return [(forests.walk(x, trees, 3, op).numpy() / (1 if aggregate else len(trees))).astype(dtype)]

    check_ml("TreeEnsemble", features(dtype), 5, aggregate_function=aggregate, oracle=oracle, **attributes)


STUMP = named([forests.Split("LEQ", 1, 0, False, [(0, 1)], [(0, 2)])], "target") | {"n_targets": 1}


def test_ids_may_be_any_numbers_in_any_order():
    big = 2**62
    changes = {"nodes_nodeids": [5, -3, big], "nodes_treeids": [big] * 3, "target_treeids": [big] * 2}
    changes |= {"nodes_truenodeids": [big, 0, 0], "nodes_falsenodeids": [-3, 0, 0], "target_nodeids": [-3, big]}
    attributes = {name: each[::-1] if name.startswith("nodes") else each for name, each in (STUMP | changes).items()}
    check_ml("TreeEnsembleRegressor", floats("n", 2), oracle=lambda x: [(x[:, 1:] > 0) + np.float32(1)], **attributes)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_modes": ["BRANCH_LT"] * 3}, "form a cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "node 3 of tree 0, which it lacks"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "node -1 of tree 0, which it lacks"),
        ({"target_treeids": [0, 1]}, "of tree 1, which it lacks"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 of tree 0 twice"),
        ({"nodes_featureids": [2, 0, 0]}, "reads feature 2, of only 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "the feature -1"),
        ({"target_ids": [0, 1]}, "the target 1"),
        ({"n_targets": 0}, "0 targets"),
        ({"nodes_values": [0.0]}, "1 values in 'nodes_values'"),
        ({"base_values": [0.0, 1.0]}, "2 values in 'base_values'"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode 'BRANCH'"),
    ],
)
def test_a_malformed_tree_is_refused(changes, message):
    with pytest.raises(nox.ModelError, match=message):
        load(model_of("TreeEnsembleRegressor", [floats(4, 2)], domain="ai.onnx.ml", **STUMP | changes))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"nodes_trueleafs": [0]}, "form a cycle"),
        ({"tree_roots": [1]}, "the node 1"),
        ({"tree_roots": [-1]}, "the node -1"),
        ({"nodes_truenodeids": [2]}, "the leaf 2"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([7]))}, "the mode 7"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([6]))}, "0 sets"),
    ],
)
def test_a_malformed_tree_of_opset_5_is_refused(changes, message):
    attributes = indexed([forests.Split("LEQ", 1, 0, False, [(0, 1)], [(0, 2)])], 1, np.float32) | changes
    with pytest.raises(nox.ModelError, match=message):
        load(model_of("TreeEnsemble", [floats(4, 2)], domain="ai.onnx.ml", ml_opset=5, **attributes))


def test_a_call_with_too_few_features_fails():
    model = model_of("TreeEnsembleRegressor", [floats(1, "f")], domain="ai.onnx.ml", **STUMP)
    module = nox.compile(load(model, [{"f": 1}, {"f": 3}]))
    assert module(np.float32([[0, 1, 0]]))["y0"].tolist() == [[2]]
    with pytest.raises(nox.ShapeError, match="reads feature 1, of only 1"):
        module(np.float32([[0]]))
