"""Operators that count what occurs in a tensor."""

from __future__ import annotations

import functools
import itertools

import torch

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.functional.distinct import groups
from nox.functional.support import as_axis, builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice


@operator("Unique")
def unique(node: ONNXNode, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if node.get("axis") is None else (x, as_axis(node["axis"], x.ndim))
    found = groups(x, axis) if node["sorted"] else groups(x, axis).by_first_occurrence()
    return x.index_select(axis, found.first), *found


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(node: ONNXNode, x: Tensor) -> Tensor:
    if node.get("pool_strings"):
        raise UnsupportedError(f"{node} works on strings; nox has only numbers")
    builder().require(int(x.ndim in (1, 2)), f"the tokens have rank 1 or 2, not {x.ndim}")
    pool, columns = torch.tensor(node["pool_int64s"]), torch.tensor(node["ngram_indexes"])
    mode = choice(node, "mode", ("TF", "IDF", "TFIDF"))
    weights = torch.tensor(node["weights"]) if mode != "TF" and node.get("weights") else torch.ones(len(columns))
    tokens = (x if x.ndim == 2 else x.unsqueeze(0)).cast("int64")
    counts, done = nox.zeros(tokens.dims[0], int(columns.max()) + 1, device=x.device), 0
    for length, (start, end) in enumerate(itertools.pairwise([*node["ngram_counts"], len(pool)]), 1):
        count, rest = divmod(end - start, length)
        own, done = slice(done, done + count), done + count
        if rest or count < 0 or done > min(len(columns), len(weights)):
            raise ModelError(f"{node} has a pool that does not fit its other attributes")
        if count and node["min_gram_length"] <= length <= node["max_gram_length"]:
            grams = pool[start:end].reshape(count, length)
            steps = range(1, node["max_skip_count"] + 2) if length > 1 else [1]
            found = functools.reduce(nox.add, (_occurrences(tokens, grams, step) for step in steps))
            scores = (found.minimum(1) if mode == "IDF" else found) * weights[own]
            counts = counts.index_put([None, nox.constant(columns[own], device=x.device)], scores, accumulate=True)
    return counts if x.ndim == 2 else counts.flatten()


def _occurrences(tokens: Tensor, grams: torch.Tensor, step: int) -> Tensor:
    """How often each of the n-grams occurs in each row, with its items `step` apart.

    Prefixes are numbered one item at a time, so each place in a row takes two binary searches for each item.
    """
    rows, places = tokens.dims[0], S.maximum(tokens.dims[1] - (grams.shape[1] - 1) * step, 0)
    found, numbers = nox.zeros(rows, places, dtype="int64", device=tokens.device), torch.zeros(len(grams)).long()
    for i, items in enumerate(grams.T):
        seen = tokens.narrow(1, S.minimum(i * step, tokens.dims[1] - places), places)
        words, ranks = items.unique(return_inverse=True)
        prefixes, numbers = (numbers * (len(words) + 1) + ranks).unique(return_inverse=True)
        found = place_in(prefixes, found * (len(words) + 1) + place_in(words, seen))
    counts = nox.zeros(rows, len(prefixes) + 1, device=tokens.device).scatter_add(1, found, 1.0)
    return counts.index_select(1, nox.constant(numbers, device=tokens.device))


def place_in(known: torch.Tensor, x: Tensor) -> Tensor:
    """The position of each element in a sorted vector, or the vector's length for one that is not in it."""
    table = nox.constant(known, device=x.device)
    place = nox.searchsorted(table, x).minimum(len(known) - 1)
    return nox.where(table[place] == x, place, len(known))
