"""What the operators of `ai.onnx.ml` share: attributes that hold arrays, post transforms and class labels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode
from nox.onnx.operators.common import choice
from nox.ops.primitive import Array

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_ZERO = 1e-7  # SOFTMAX_ZERO leaves out the scores that are no larger
_WINITZKI = 0.147


def array(node: ONNXNode, name: str, dtype: Any = np.float32, *lengths: int) -> Array:
    """The attribute `name` or `name_as_tensor` as a vector, which has one of the `lengths` if any are given."""
    found = node.get(f"{name}_as_tensor", node.get(name, []))
    vector = np.asarray(found.numpy() if isinstance(found, torch.Tensor) else found, dtype).ravel()
    if lengths and len(vector) not in lengths:
        expected = " or ".join(map(str, sorted(set(lengths))))
        raise ModelError(f"{node} has {len(vector)} values in {name!r}; its other attributes need {expected}")
    return vector


def matrix(node: ONNXNode, name: str, rows: int) -> Array:
    """An attribute that holds so many rows of floats, one after another."""
    vector = array(node, name)
    if rows < 1 or not len(vector) or len(vector) % rows:
        raise ModelError(f"{node} has {len(vector)} values in {name!r}, which do not make {rows} rows")
    return vector.reshape(rows, -1)


def samples(x: Tensor, features: int | None = None) -> Tensor:
    """The input as `[rows, features]`. A vector is one row."""
    builder().require(int(x.ndim in (1, 2)), f"the input has rank 1 or 2, not {x.ndim}")
    if features is not None:
        builder().require(S.eq(x.dims[-1], features), "the input has ", x.dims[-1], f" features; expected {features}")
    x = x if x.ndim == 2 else x.unsqueeze(0)
    return x if features is None else x.reshape(x.dims[0], features)


def post_transform(node: ONNXNode) -> str:
    return str(choice(node, "post_transform", TRANSFORMS))


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Scores `[rows, classes]` after a post transform."""
    if transform == "SOFTMAX_ZERO":
        return scores.masked_fill(scores.abs() <= _ZERO, -math.inf).softmax(1)
    if transform == "PROBIT":
        return _probit(scores)
    return scores.softmax(1) if transform == "SOFTMAX" else scores.sigmoid() if transform == "LOGISTIC" else scores


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of erfinv, which both ONNX Runtime and onnx's reference use."""
    x = p * 2 - 1
    log = ((1 - x) * (1 + x)).log()
    middle = log / 2 + 2 / (math.pi * _WINITZKI)
    return (((middle * middle - log / _WINITZKI).sqrt() - middle) * 2).sqrt() * x.sign()


def two_classes(score: Tensor, transform: str, is_margin: bool) -> Tensor:
    """Both scores of a binary classifier that computes only the second, `[rows, 1]`, as ONNX Runtime makes them.

    The first is the opposite of a margin, and what a probability lacks of 1. There is no softmax of a single score.
    """
    both = nox.cat([-score if is_margin or transform == "LOGISTIC" else 1 - score, score], 1)
    return both if transform.startswith("SOFTMAX") else transformed(both, transform)


def class_count(node: ONNXNode) -> int:
    if not (count := len(node.get("classlabels_strings") or _integer_labels(node))):
        raise ModelError(f"{node} has no class labels")
    return count


def labels(node: ONNXNode, classes: Tensor) -> Tensor | None:
    """The labels of the classes at these positions. Strings are refused only if the model uses them."""
    if not node.get("classlabels_strings"):
        known = _integer_labels(node)
        positions = classes.cast("int64")
        return positions if known == list(range(len(known))) else nox.constant(known, "int64", node.device)[positions]
    if node.used[0]:
        raise UnsupportedError(
            f"{node} has strings as class labels, and nox has only numbers; train the model on integer labels, or "
            "return only its scores with outputs=[...], whose columns are in the order of the labels"
        )
    return None


def _integer_labels(node: ONNXNode) -> list[int]:
    return list(node.get("classlabels_int64s") or node.get("classlabels_ints", []))
