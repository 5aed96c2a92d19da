"""Ensembles of decision trees: checks them, and packs them into the tables of `WalkTrees`."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace

import numpy as np

from nox import limits
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError, ShapeError
from nox.functional.creation import constant
from nox.functional.reductions import amax, amin, sum
from nox.functional.support import builder, value
from nox.graph.tensor import Tensor
from nox.ir.scalar_ops import SCALAR_OPS, identity
from nox.ops.primitive import Array
from nox.ops.trees import FEATURE, IF_ABOVE, IF_AT_MOST, IF_NAN, INTERLEAVED, THRESHOLD, WalkTrees

# A large ensemble is cut into parts, so that threads can share a single row.
_TREES_PER_PART, _MOST_GROUPS = 256, 16


class Mode(enum.IntEnum):
    """How a test compares a feature with its threshold, or for MEMBER with its set."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


@dataclass(frozen=True)
class Forest:
    """Trees, which may share nodes. A link is the position of a test, or `~i` for leaf i."""

    roots: Array

    # For each test.
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array  # otherwise a NaN compares as usual, so that only NEQ holds

    # For each vote: a leaf gives a weight to a target. It may have any number of votes.
    leaves: Array
    targets: Array
    weights: Array

    leaf_count: int
    target_count: int

    # For each member of a set: its test, and its value.
    sets: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    members: Array = field(default_factory=lambda: np.zeros(0))


def combine_votes(x: Tensor, forest: Forest, op: str = "add") -> tuple[Tensor, Tensor | None]:
    """The sum, min or max of the votes for each target, as float64 `[rows, targets]`, which is 0 where there is none.

    Also returns where there is a vote, or None if there always is.
    """
    _check(forest)
    if len(forest.features):
        needed, error = int(forest.features.max()), ModelError if isinstance(x.dims[1], int) else ShapeError
        builder().require(S.lt(needed, x.dims[1]), f"a tree reads feature {needed}, of only ", x.dims[1], error=error)
    lowest, highest = _targets_below(forest)
    is_voting = lowest <= highest
    forest, lowest, highest = replace(forest, roots=forest.roots[is_voting]), lowest[is_voting], highest[is_voting]
    # Boosting gives each tree one target. The leaves then need only one value, whatever the number of targets.
    is_grouped = bool((lowest == highest).all())
    groups, width = (forest.target_count, 1) if is_grouped else (1, forest.target_count)
    limits.require_computed(8 * (forest.leaf_count + 1) * width, forest.weights.nbytes, builder().where)
    roots = _grouped(forest, lowest if is_grouped else np.zeros_like(lowest), groups)
    places, shape = (forest.leaves, forest.targets % width), (forest.leaf_count + 1, width)  # the last leaf is padding

    values = np.full(shape, identity(op, DataType.FLOAT64), np.float64)
    SCALAR_OPS[op].reference.at(values, places, forest.weights)  # type: ignore[attr-defined]
    result = _walked(x, forest, roots, values, op)
    votes = np.zeros(shape)
    votes[places] = 1
    if votes[:-1].all() and (roots[:, 0] != ~forest.leaf_count).all():
        return result, None
    has_votes = _walked(x, forest, roots, votes, "add") > 0
    return result if op == "add" else result.masked_fill(~has_votes, 0), has_votes


def _check(forest: Forest) -> None:
    if forest.target_count < 1:
        raise ModelError(f"{builder().where}the trees have {forest.target_count} targets; expected at least 1")
    limits.require_computed(8 * forest.target_count, forest.weights.nbytes, builder().where)
    links = np.concatenate([forest.roots, forest.if_true, forest.if_false])
    for what, found, count in [
        ("node", links[links >= 0], len(forest.modes)),
        ("leaf", ~links[links < 0], forest.leaf_count),
        ("target", forest.targets, forest.target_count),
        ("mode", forest.modes, len(Mode)),
        ("feature", forest.features, 2**31),
    ]:
        if len(bad := found[(found < 0) | (found >= count)]):
            raise ModelError(f"{builder().where}a tree names the {what} {bad[0]}; expected one from 0 to {count - 1}")


def _levels(links: Array) -> list[Array]:
    """The tests in sets, each of which links only to later ones and to leaves. `links` has a row for each test."""
    parents = np.bincount(links[links >= 0], minlength=len(links))
    levels, level = [], np.flatnonzero(parents == 0)
    while len(level):
        levels.append(level)
        children, counts = np.unique(links[level][links[level] >= 0], return_counts=True)
        parents[children] -= counts
        level = children[parents[children] == 0]
    if parents.any():
        raise ModelError(f"{builder().where}the nodes of a tree form a cycle, so a row might never reach a leaf")
    return levels


def _targets_below(forest: Forest) -> tuple[Array, Array]:
    """The lowest and the highest target of each tree. The first is the greater for a tree without votes."""
    links = np.stack([forest.if_true, forest.if_false], 1)
    # The leaves lie backwards behind the tests, so that any link is an index.
    lowest, highest = (np.full(len(links) + forest.leaf_count, start) for start in (forest.target_count, -1))
    np.minimum.at(lowest, ~forest.leaves, forest.targets)
    np.maximum.at(highest, ~forest.leaves, forest.targets)
    for level in reversed(_levels(links)):
        lowest[level], highest[level] = lowest[links[level]].min(1), highest[links[level]].max(1)
    return lowest[forest.roots], highest[forest.roots]


def _grouped(forest: Forest, groups: Array, count: int) -> Array:
    """The roots as `[count, trees]`, padded with a further leaf."""
    sizes, order = np.bincount(groups, minlength=count), np.argsort(groups, kind="stable")
    limits.require_computed(8 * count * int(sizes.max()), forest.weights.nbytes, builder().where)
    roots = np.full((count, max(sizes.max(), 1)), ~forest.leaf_count)
    roots[groups[order], np.arange(len(order)) - (sizes.cumsum() - sizes)[groups[order]]] = forest.roots[order]
    return roots


def _walked(x: Tensor, forest: Forest, roots: Array, values: Array, op: str) -> Tensor:
    (groups, trees), width = roots.shape, values.shape[1]
    parts = max(min(trees // max(_TREES_PER_PART, width), _MOST_GROUPS // groups), 1)
    rounds = math.ceil(trees / parts / INTERLEAVED) * parts
    roots = np.pad(roots, [(0, 0), (0, -trees % rounds)], constant_values=~forest.leaf_count)

    features, thresholds, links, entries = _plain_tests(forest, np.dtype(x.dtype.value))
    if (links[:, -1] == links[:, -2]).all():
        links = links[:, :-1]
    values, leaves = _distinct_rows(values)
    tests, fields = len(links), IF_AT_MOST + links.shape[1]
    offsets = np.concatenate([np.arange(-tests, 0), leaves[::-1]]) * fields  # by link
    nodes = np.zeros((tests + len(values), fields), f"int{8 * x.dtype.itemsize}")
    limits.require(nodes.size, 2**31 - 1, "the trees' nodes hold {} numbers", "split the ensemble")
    nodes[:tests, FEATURE], nodes[:tests, THRESHOLD] = features, thresholds.view(nodes.dtype)
    nodes[:tests, IF_AT_MOST:], nodes[tests:, IF_AT_MOST:] = offsets[links], np.arange(len(values))[:, None] * fields

    tables = nodes, offsets[entries[roots]].reshape(groups * parts, -1).astype(nodes.dtype), values
    operands = x, *(constant(table, device=x.device) for table in tables)
    result = Tensor.of(builder().emit(WalkTrees(op, len(_levels(links))), *map(value, operands)))
    if parts > 1:
        result = {"add": sum, "min": amin, "max": amax}[op](result.unflatten(1, (groups, parts)), 2)
    return result.reshape(x.dims[0], groups * width)


def _distinct_rows(values: Array) -> tuple[Array, Array]:
    """The rows that differ, as float32 if that is exact, and the place of each row among them.

    Most leaves of a classifier are pure, so it has few.
    """
    with np.errstate(over="ignore"):
        values = narrow if np.array_equal(narrow := values.astype(np.float32), values, equal_nan=True) else values
    _, first, places = np.unique(values.view(f"V{values[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
    return values[first], places


def _plain_tests(forest: Forest, dtype: np.dtype[np.floating]) -> tuple[Array, Array, Array, Array]:
    """Rewrites every test in terms of `feature <= threshold`, exactly for features of this type.

    A test cuts the numbers into ranges that are by turns true and false, and becomes a binary search of its cuts.
    Returns the new tests' features, thresholds and three links, and the new link for each old one.
    """
    owners, cuts = _cuts(forest, dtype)
    counts = np.bincount(owners, minlength=len(forest.modes))
    firsts = counts.cumsum() - counts
    is_true_at_first = np.isin(forest.modes, (Mode.LEQ, Mode.LT, Mode.NEQ))
    entries = np.concatenate([firsts + counts // 2, np.arange(-forest.leaf_count - 1, 0)])
    if_true, if_false = entries[forest.if_true], entries[forest.if_false]

    links = np.empty((len(cuts), IF_NAN + 1 - IF_AT_MOST), np.int64)
    begins, ends = firsts, firsts + counts
    while len(begins):
        middles = (begins + ends) // 2
        own, sides = owners[middles], [(begins, middles), (middles + 1, ends)]
        for way, (begin, end) in zip((IF_AT_MOST, IF_ABOVE), sides):
            decided = np.where(((begin - firsts[own]) % 2 == 0) == is_true_at_first[own], if_true[own], if_false[own])
            links[middles, way - IF_AT_MOST] = np.where(begin < end, (begin + end) // 2, decided)
        begins, ends = map(np.concatenate, zip(*sides))
        begins, ends = begins[begins < ends], ends[begins < ends]
    links[:, -1] = np.where(forest.nan_is_true | (forest.modes == Mode.NEQ), if_true, if_false)[owners]
    return forest.features[owners], cuts, links, entries


def _cuts(forest: Forest, dtype: np.dtype[np.floating]) -> tuple[Array, Array]:
    """The test of each cut, and the greatest number below it, in order. NaN stands for a cut below all numbers."""
    modes, tests = forest.modes, np.arange(len(forest.modes))
    # A set gets NaN as a further member, which equals nothing, if it would otherwise have no cut.
    is_own = (modes != Mode.MEMBER) | ~np.isin(tests, forest.sets)
    owners = np.concatenate([tests[is_own], forest.sets])
    points = np.concatenate([np.where(modes == Mode.MEMBER, np.nan, forest.thresholds)[is_own], forest.members])
    order = np.lexsort((points, owners))
    owners, points = owners[order], points[order].astype(np.float64)
    is_new = (owners != np.roll(owners, 1)) | (points != np.roll(points, 1)) | (np.arange(len(owners)) == 0)
    owners, points, modes = owners[is_new], points[is_new], modes[owners[is_new]]

    with np.errstate(over="ignore"):
        nearest = points.astype(dtype)
        before = np.where(nearest == -np.inf, np.nan, np.nextafter(nearest, dtype.type(-np.inf)))
    cuts = np.stack([np.where(nearest < points, nearest, before), np.where(nearest <= points, nearest, before)], 1)
    cuts[np.isnan(points) & np.isin(modes, (Mode.GTE, Mode.GT))] = np.inf
    is_used = np.stack([~np.isin(modes, (Mode.LEQ, Mode.GT)), ~np.isin(modes, (Mode.LT, Mode.GTE))], 1)
    return owners.repeat(is_used.sum(1)), cuts[is_used]
