"""The linear models and the support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

import numpy as np

import nox
from nox.errors import ModelError
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators import ml_common as ml
from nox.onnx.operators.common import choice
from nox.onnx.operators.ml_common import ML, array, matrix
from nox.ops.primitive import Array

# libsvm's settings for pairwise coupling. It stops far from the exact solution, so they decide the result.
_LEAST_PROBABILITY, _TOLERANCE, _MAX_SWEEPS = 1e-7, 0.005, 100


@operator("LinearRegressor", domain=ML)
def linear_regressor(node: ONNXNode, x: Tensor) -> Tensor:
    return ml.transformed(_linear(node, x, node["targets"]), ml.post_transform(node))


@operator("LinearClassifier", domain=ML)
def linear_classifier(node: ONNXNode, x: Tensor) -> tuple[Tensor | None, Tensor]:
    count, given = ml.class_count(node), len(array(node, "intercepts"))
    if count == 2 and (given == 1 if given else len(node["coefficients"]) == x.dims[-1]):
        score = _linear(node, x, 1)
        return ml.labels(node, score[:, 0] > 0), ml.two_classes(score, ml.post_transform(node), is_margin=False)
    return _classified(node, _linear(node, x, count))


@operator("SVMRegressor", domain=ML)
def svm_regressor(node: ONNXNode, x: Tensor) -> Tensor:
    if count := node["n_supports"]:
        x = _kernel(node, x, matrix(node, "support_vectors", count))
    score = _dot(x, matrix(node, "coefficients", 1)) + float(array(node, "rho", np.float32, 1)[0])
    if node["one_class"]:
        score = (score > 0).cast("float32") * 2 - 1
    return ml.transformed(score, ml.post_transform(node))


@operator("SVMClassifier", domain=ML)
def svm_classifier(node: ONNXNode, x: Tensor) -> tuple[Tensor | None, Tensor]:
    count, transform = ml.class_count(node), ml.post_transform(node)
    sizes = array(node, "vectors_per_class", np.int64, 0, count)
    if not sizes.any():
        return _classified(node, _dot(x, matrix(node, "coefficients", count)) + node["rho"][0])
    if count < 2 or sizes.min() < 0:
        raise ModelError(f"{node} has vectors_per_class={sizes.tolist()}; expected two or more counts")
    pair_count = count * (count - 1) // 2
    rho, slopes = array(node, "rho", np.float32, pair_count), array(node, "prob_a", np.float32, 0, pair_count)
    coefficients = array(node, "coefficients", np.float32, (count - 1) * sizes.sum()).reshape(count - 1, -1)

    # The vectors of each class have a row of coefficients for each other class. A pair's margin is the sum of two.
    kernel = _kernel(node, x, matrix(node, "support_vectors", int(sizes.sum())))
    by_class = zip(kernel.split(sizes.tolist(), 1), np.split(coefficients, sizes.cumsum()[:-1], 1))
    halves = nox.cat([_dot(own, weights) for own, weights in by_class], 1)
    first, second = np.triu_indices(count, 1)
    margins = _columns(halves, first * (count - 1) + second - 1) + _columns(halves, second * (count - 1) + first)
    margins = margins + nox.constant(rho, device=x.device)

    labels = ml.labels(node, _tournament((margins > 0).cast("float32"), count).sum(2).argmax(1))
    if len(slopes):
        offsets = array(node, "prob_b", np.float32, pair_count)
        wins = (margins * nox.constant(-slopes, device=x.device) - nox.constant(offsets, device=x.device)).sigmoid()
        scores = _coupled(_tournament(wins.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), count), count)
        return labels, ml.transformed(scores, transform)
    if count == 2:
        return labels, ml.two_classes(margins, transform, is_margin=transform == "NONE")
    return labels, ml.transformed(margins, transform)


def _classified(node: ONNXNode, scores: Tensor) -> tuple[Tensor | None, Tensor]:
    return ml.labels(node, scores.argmax(1)), ml.transformed(scores, ml.post_transform(node))


def _linear(node: ONNXNode, x: Tensor, count: int) -> Tensor:
    scores, intercepts = _dot(x, matrix(node, "coefficients", count)), array(node, "intercepts", np.float32, 0, count)
    return scores + nox.constant(intercepts, device=x.device) if len(intercepts) else scores


def _dot(x: Tensor, vectors: Array) -> Tensor:
    """The product of each row with each of the vectors."""
    return ml.samples(x, vectors.shape[1]).cast("float32") @ nox.constant(vectors.T, device=x.device)


def _columns(x: Tensor, positions: Array) -> Tensor:
    return x[:, nox.constant(positions, device=x.device)]


def _kernel(node: ONNXNode, x: Tensor, vectors: Array) -> Tensor:
    """The kernel function of each row and each support vector."""
    kind = choice(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = array(node, "kernel_params", np.float32, 0, 3).tolist() or (0.0, 0.0, 0.0)
    if kind == "RBF":  # a matmul would lose the distance between near points that are far from 0
        rows = ml.samples(x, vectors.shape[1]).cast("float32")
        gaps = rows.unsqueeze(2) - nox.constant(vectors.T, device=x.device)
        return ((gaps * gaps).sum(1) * -gamma).exp()
    products = _dot(x, vectors)
    if kind == "LINEAR":
        return products
    return (products * gamma + offset) ** degree if kind == "POLY" else (products * gamma + offset).tanh()


def _tournament(wins: Tensor, count: int) -> Tensor:
    """The share of class i against class j as `[rows, i, j]`, from that of the first class of each pair."""
    pairs = np.zeros((count, count), np.int64)
    pairs[np.triu_indices(count, 1)] = np.arange(count * (count - 1) // 2)
    shares = _columns(wins, pairs + pairs.T)
    return shares.triu(1) + (1 - shares).tril(-1)


def _coupled(shares: Tensor, count: int) -> Tensor:
    """Probabilities that agree with the pairs' shares, by the second method of Wu, Lin and Weng (2004).

    It lowers `p Q p` by one class at a time. Each row stops by itself, so it does not depend on its batch.
    """
    losses = shares.transpose(1, 2)
    diagonal = (losses * losses).sum(2)
    q = nox.where(nox.eye(count, device=shares.device) > 0, diagonal.unsqueeze(2), -shares * losses)

    def gaps(p: Tensor) -> Tensor:
        """`p Q p - Q p`, which is 0 at the solution."""
        slopes = (q * p.unsqueeze(1)).sum(2)
        return (slopes * p).sum(1, keepdim=True) - slopes

    sweeps = nox.Loop(_MAX_SWEEPS)
    sweeps.init_inputs = [nox.full_like(diagonal, 1 / count)]
    with sweeps, sweeps.body() as sweep:
        is_open = gaps(sweep.inputs[0]).abs().amax(1, keepdim=True) >= _TOLERANCE / count
        goes_on = is_open.any()
        classes = nox.Loop(goes_on.cast("int64") * count)
        classes.init_inputs = [sweep.inputs[0]]
        with classes, classes.body() as body:
            (p,) = body.inputs
            is_moved = is_open & (nox.arange(count, device=p.device) == classes.iteration)
            step = nox.where(is_moved, gaps(p) / diagonal, 0)
            body.add_output((p + step) / (1 + step.sum(1, keepdim=True)))
        sweep.add_output(classes.outputs[0])
        sweeps.continue_if(goes_on)
    return nox.where(diagonal.isnan().any(1, keepdim=True), np.nan, sweeps.outputs[0])
