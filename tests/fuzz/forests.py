"""Random decision trees as nested tuples: what they mean, and how nox is given them."""

import math
import operator
import random
from typing import NamedTuple

import numpy as np
import torch

from nox.functional.trees import Forest, Mode, combine_votes

COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
    "MEMBER": lambda x, members: any(x == each for each in members),
}
THRESHOLDS = (-2, -1, -0.5, 0, 0, 0.5, 1, 1, 2, 3, math.inf, -math.inf, math.nan)


class Split(NamedTuple):
    """A child is a split, or a leaf: a list of (target, weight)."""

    mode: str
    feature: int
    threshold: float | list
    nan_is_true: bool
    if_true: object
    if_false: object


def grow(seed, count, features, targets, depth, votes="all", modes=tuple(COMPARISONS), thresholds=THRESHOLDS):
    """A leaf votes for "all" targets, for "some", for any "one", or for its "tree's"."""
    rng = random.Random(seed)
    tracks_nan = rng.random() < 0.6

    def tree(own, levels):
        if not levels or rng.random() < 0.1:
            some = rng.sample(range(targets), rng.randint(0, targets))
            chosen = {"all": range(targets), "some": some, "one": [rng.randrange(targets)], "tree's": [own]}[votes]
            return [(target, rng.randint(-8, 8) / 4) for target in chosen]
        mode, children = rng.choice(modes), [tree(own, levels - 1), tree(own, min(levels - 1, 2))]
        members = [each for each in rng.choices(thresholds, k=rng.randint(0, 6)) if not math.isnan(each)]
        threshold = members if mode == "MEMBER" else rng.choice(thresholds)
        rng.shuffle(children)
        return Split(mode, rng.randrange(features), threshold, tracks_nan and rng.random() < 0.5, *children)

    return [tree(rng.randrange(targets), depth) for _ in range(count)]


def walk(x, trees, targets, op):
    """The definition, one row and one tree at a time."""
    combine, results = {"add": sum, "min": min, "max": max}[op], []
    for row in x.tolist():
        votes = []
        for node in trees:
            while isinstance(node, Split):
                value = row[node.feature]
                holds = COMPARISONS[node.mode](value, node.threshold) or (node.nan_is_true and math.isnan(value))
                node = node.if_true if holds else node.if_false
            votes += node
        results.append([combine([w for each, w in votes if each == target] or [0]) for target in range(targets)])
    return torch.tensor(results, dtype=torch.float64).reshape(len(x), targets)


def as_forest(trees, targets):
    splits, leaves = [], []

    def link(node):
        if not isinstance(node, Split):
            leaves.append(node)
            return -len(leaves)
        splits.append(node._replace(if_true=link(node.if_true), if_false=link(node.if_false)))
        return len(splits) - 1

    def columns(rows, *dtypes):
        return [np.array([row[i] for row in rows], dtype) for i, dtype in enumerate(dtypes)]

    roots = np.array([link(tree) for tree in trees], int)
    tests = [(Mode[s.mode], s[1], 0 if s.mode == "MEMBER" else s[2], *s[4:], s.nan_is_true) for s in splits]
    votes = [(i, *vote) for i, leaf in enumerate(leaves) for vote in leaf]
    members = [(i, each) for i, split in enumerate(splits) if split.mode == "MEMBER" for each in split.threshold]
    tests, votes = columns(tests, int, int, float, int, int, bool), columns(votes, int, int, float)
    return Forest(roots, *tests, *votes, len(leaves), targets, *columns(members, int, float))


def build(x, trees, targets, op):
    """`walk` in a graph."""
    return combine_votes(x, as_forest(trees, targets), op)[0]
