"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import math

import numpy as np

import nox
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.functional.trees import Forest, Mode, combine_votes
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators import ml_common as ml
from nox.onnx.operators.common import choice
from nox.onnx.operators.ml_common import ML, array
from nox.ops.primitive import Array

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{mode.name}": mode for mode in Mode if mode is not Mode.MEMBER}


@operator("TreeEnsemble", domain=ML)
def tree_ensemble(node: ONNXNode, x: Tensor) -> Tensor:
    aggregate = list(_AGGREGATES)[choice(node, "aggregate_function", range(len(_AGGREGATES)))]
    transform = ml.TRANSFORMS[choice(node, "post_transform", range(len(ml.TRANSFORMS)))]
    rows = ml.samples(x).cast(x.dtype.compute)
    return ml.transformed(_aggregated(rows, _indexed_forest(node), aggregate).cast(rows.dtype), transform).cast(x.dtype)


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(node: ONNXNode, x: Tensor) -> Tensor:
    forest = _named_forest(node, "target", node.get("n_targets"))
    scores = _aggregated(_rows(node, x), forest, choice(node, "aggregate_function", list(_AGGREGATES)))
    if len(base := array(node, "base_values", np.float64, 0, 1, forest.target_count)):
        scores = scores + nox.constant(base, device=x.device)
    return ml.transformed(scores.cast("float32"), ml.post_transform(node))


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(node: ONNXNode, x: Tensor) -> tuple[Tensor | None, Tensor]:
    count, transform, rows = ml.class_count(node), ml.post_transform(node), _rows(node, x)
    base, voted = array(node, "base_values", np.float64, 0, 1, count), set(node.get("class_ids", []))
    # Converters give a binary classifier only the score of its second class, and list that under the first.
    has_one_score = count == 2 and voted == {0}
    forest = _named_forest(node, "class", 1 if has_one_score else count)
    scores, has_votes = combine_votes(rows, forest)
    if len(base):
        scores = scores + nox.constant(base[: forest.target_count], device=x.device)
    scores = scores.cast(rows.dtype)
    if count == 2 and len(voted) == 1:
        is_margin = bool((forest.weights < 0).any())
        classes = scores[:, -1] > (0 if is_margin else 0.5)
        if has_one_score:
            return ml.labels(node, classes), ml.two_classes(scores, transform, is_margin).cast("float32")
    else:
        classes = (scores if has_votes is None or len(base) else scores.masked_fill(~has_votes, -math.inf)).argmax(1)
    return ml.labels(node, classes), ml.transformed(scores, transform).cast("float32")


def _rows(node: ONNXNode, x: Tensor) -> Tensor:
    """The features as floats. As in ONNX Runtime, integers take the type of the thresholds."""
    thresholds = node.get("nodes_values_as_tensor")
    is_wide = not x.dtype.is_float and thresholds is not None and thresholds.itemsize == 8
    return ml.samples(x).cast("float64" if is_wide or x.dtype is DataType.FLOAT64 else "float32")


def _aggregated(rows: Tensor, forest: Forest, aggregate: str) -> Tensor:
    scores, _ = combine_votes(rows, forest, _AGGREGATES[aggregate])
    return scores / len(forest.roots) if aggregate == "AVERAGE" else scores


def _nan_is_true(node: ONNXNode, count: int) -> Array:
    given = array(node, "nodes_missing_value_tracks_true", bool, 0, count)
    return given if len(given) else np.zeros(count, bool)


def _indexed_forest(node: ONNXNode) -> Forest:
    """The trees of opset 5, whose tests and leaves are listed apart and named by their positions."""
    modes, targets = array(node, "nodes_modes", np.int64), array(node, "leaf_targetids", np.int64)
    count, members = len(modes), array(node, "membership_values", np.float64)

    def links(ids: Array, is_leaf: Array | bool = False) -> Array:
        if (ids < 0).any():
            raise ModelError(f"{node} names the node {ids.min()}; expected a position that is not negative")
        return np.where(is_leaf, ~ids, ids)

    if_true, if_false = (
        links(array(node, f"nodes_{way}nodeids", np.int64, count), array(node, f"nodes_{way}leafs", bool, count))
        for way in ("true", "false")
    )
    is_end, owners = np.isnan(members), np.flatnonzero(modes == Mode.MEMBER)
    if (found := is_end.sum() + (len(members) > 0 and not is_end[-1])) != len(owners):
        raise ModelError(f"{node} has {found} sets in 'membership_values', but {len(owners)} nodes that need one")
    return Forest(
        roots=links(array(node, "tree_roots", np.int64)),
        modes=modes,
        features=array(node, "nodes_featureids", np.int64, count),
        thresholds=array(node, "nodes_splits", np.float64, count),
        if_true=if_true,
        if_false=if_false,
        nan_is_true=_nan_is_true(node, count),
        leaves=np.arange(len(targets)),
        targets=targets,
        weights=array(node, "leaf_weights", np.float64, len(targets)),
        leaf_count=len(targets),
        target_count=node.get("n_targets", int(targets.max(initial=0)) + 1),
        sets=owners[is_end.cumsum()[~is_end]],
        members=members[~is_end],
    )


def _named_forest(node: ONNXNode, kind: str, target_count: int | None) -> Forest:
    """The trees of opsets 1 and 3, in which a tree's id and a node's id name a node. `kind` is class or target."""
    if unknown := set(node["nodes_modes"]) - _MODES.keys():
        raise ModelError(f"{node} has the node mode {min(unknown)!r}; expected one of {list(_MODES)}")
    modes = np.fromiter(map(_MODES.__getitem__, node["nodes_modes"]), np.int64)
    count, is_test = len(modes), modes != _LEAF
    trees, ids, features, true_ids, false_ids = (
        array(node, f"nodes_{name}ids", np.int64, count)
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    targets = array(node, f"{kind}_ids", np.int64)
    voters = (array(node, f"{kind}_{name}ids", np.int64, len(targets)) for name in ("tree", "node"))
    names = _Names(node, trees, ids)
    if_true, if_false = (names.find(trees[is_test], each[is_test]) for each in (true_ids, false_ids))
    links = np.where(is_test, is_test.cumsum() - 1, ~((~is_test).cumsum() - 1))
    leaves = ~links[names.find(*voters)]

    # A root is the first node of its tree that has no parent. A tree without one has a cycle, which is found later.
    has_parent = np.bincount(np.concatenate([if_true, if_false]), minlength=count) > 0
    order = np.argsort(has_parent, kind="stable")
    roots = order[np.unique(trees[order], return_index=True)[1]]
    is_vote = leaves >= 0  # some converters also give weights to tests, where no row ends
    return Forest(
        roots=links[roots],
        modes=modes[is_test],
        features=features[is_test],
        thresholds=array(node, "nodes_values", np.float64, count)[is_test],
        if_true=links[if_true],
        if_false=links[if_false],
        nan_is_true=_nan_is_true(node, count)[is_test],
        leaves=leaves[is_vote],
        targets=targets[is_vote],
        weights=array(node, f"{kind}_weights", np.float64, len(targets))[is_vote],
        leaf_count=count - len(if_true),
        target_count=int(targets.max(initial=0)) + 1 if target_count is None else target_count,
    )


class _Names:
    """Finds nodes by the id of their tree and their own."""

    def __init__(self, node: ONNXNode, trees: Array, ids: Array) -> None:
        self._node, self._trees, self._ids = node, trees, ids
        self._all_trees, self._all_ids = np.unique(trees), np.unique(ids)
        self._keys, self._positions = np.unique(self._key(trees, ids), return_index=True)
        if len(twice := np.flatnonzero(self.find(trees, ids) != np.arange(len(ids)))):
            raise ModelError(f"{node} lists node {ids[twice[0]]} of tree {trees[twice[0]]} twice")

    def find(self, trees: Array, ids: Array) -> Array:
        found = self._positions.take(self._keys.searchsorted(self._key(trees, ids)), mode="clip")
        if len(absent := np.flatnonzero((self._trees[found] != trees) | (self._ids[found] != ids))):
            raise ModelError(f"{self._node} names node {ids[absent[0]]} of tree {trees[absent[0]]}, which it lacks")
        return found

    def _key(self, trees: Array, ids: Array) -> Array:
        return self._all_trees.searchsorted(trees) * len(self._all_ids) + self._all_ids.searchsorted(ids)
