"""The operators of `ai.onnx.ml` that prepare features, and `ZipMap`."""

from __future__ import annotations

import math

import numpy as np

import nox
from nox import symbolic as S
from nox.dtypes import as_torch
from nox.errors import ModelError, UnsupportedError
from nox.functional.selection import checked, index_select
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice
from nox.onnx.operators.counting import place_in
from nox.onnx.operators.ml_common import ML, array, class_count, samples
from nox.ops.primitive import Array


@operator("Scaler", domain=ML)
def scaler(node: ONNXNode, x: Tensor) -> Tensor:
    x = x if x.dtype.is_float else x.cast("float32")
    offset, scale = array(node, "offset"), array(node, "scale")
    x = x - _per_feature(x, offset, "offsets") if len(offset) else x
    return (x * _per_feature(x, scale, "scales") if len(scale) else x).cast("float32")


@operator("Normalizer", domain=ML)
def normalizer(node: ONNXNode, x: Tensor) -> Tensor:
    x, norm = x.cast("float32"), choice(node, "norm", ("MAX", "L1", "L2"))
    builder().require(int(x.ndim in (1, 2)), f"the input has rank 1 or 2, not {x.ndim}")
    size = x.amax(-1, keepdim=True) if norm == "MAX" else x.norm(1 if norm == "L1" else 2, -1, keepdim=True)
    return nox.where(size == 0, x, x / size)


@operator("Binarizer", domain=ML)
def binarizer(node: ONNXNode, x: Tensor) -> Tensor:
    return ((x if x.dtype.is_float else x.cast("float64")) > float(node["threshold"])).cast(x.dtype)


@operator("Imputer", domain=ML)
def imputer(node: ONNXNode, x: Tensor) -> Tensor:
    kind, dtype = ("float", np.float32) if x.dtype.is_float else ("int64", np.int64)
    imputed, replaced = np.array(node[f"imputed_value_{kind}s"], dtype), node[f"replaced_value_{kind}"]
    is_missing = x.isnan() if math.isnan(replaced) else (x if x.dtype.is_float else x.cast("int64")) == replaced
    return nox.where(is_missing, _per_feature(x, imputed, "imputed values"), x)


def _per_feature(x: Tensor, numbers: Array, what: str) -> Tensor:
    """One number for all features, or one for each."""
    if len(numbers) != 1:
        features = x.dims[-1] if x.ndim else 1
        builder().require(S.eq(features, len(numbers)), f"there are {len(numbers)} {what} for ", features, " features")
    return nox.constant(numbers[0] if len(numbers) == 1 else numbers, device=x.device).cast(x.dtype)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(node: ONNXNode, x: Tensor) -> Tensor:
    _refuse_strings(node, "cats_strings")
    categories = np.array(node["cats_int64s"], np.int64)
    places = _last_place(categories, x.cast("int64"))
    places = places.masked_fill(~x.isfinite(), len(categories)) if x.dtype.is_float else places
    if not node["zeros"]:
        places = checked(places, places < len(categories), "a value is none of the categories, and 'zeros' is 0")
    return (places.unsqueeze(-1) == nox.arange(len(categories), device=x.device)).cast("float32")


@operator("LabelEncoder", domain=ML)
def label_encoder(node: ONNXNode, x: Tensor) -> Tensor:
    _refuse_strings(node, "classes_strings", "keys_strings", "values_strings")
    keys, values = _listed(node, "keys"), _listed(node, "values")
    if len(keys) != len(values):
        raise ModelError(f"{node} has {len(keys)} keys, but {len(values)} values")
    if x.dtype.is_float != (keys.dtype.kind == "f"):
        raise ModelError(f"{node} has keys of the type {keys.dtype}, but an input of {x.dtype}; add a Cast")
    default = node.get("default_tensor", node["default_float" if values.dtype.kind == "f" else "default_int64"])
    table = np.concatenate([values, np.asarray(default).astype(values.dtype).reshape(1)])
    return nox.constant(table, device=x.device)[_last_place(keys, x)]


def _listed(node: ONNXNode, what: str) -> Array:
    """The keys or the values, from whichever attribute holds them."""
    if (given := node.get(f"{what}_tensor")) is not None:
        return np.ravel(given.numpy())
    if node.get(f"{what}_floats") is not None:
        return array(node, f"{what}_floats")
    return np.array(node[f"{what}_int64s"], np.int64)


def _last_place(keys: Array, x: Tensor) -> Tensor:
    """The position of the last key that equals each element, or the number of keys. A NaN equals any other."""
    is_nan, absent = keys != keys, len(keys)
    known, from_end = np.unique(keys[~is_nan][::-1], return_index=True)
    places = np.append(np.flatnonzero(~is_nan)[::-1][from_end], absent)
    ranks = place_in(as_torch(known), x) if len(known) else nox.zeros_like(x, "int64")
    found = nox.constant(places, device=x.device)[ranks]
    return found.masked_fill(x.isnan(), int(np.flatnonzero(is_nan)[-1])) if is_nan.any() else found


def _refuse_strings(node: ONNXNode, *names: str) -> None:
    if any(map(node.get, names)):
        raise UnsupportedError(
            f"{node} works on strings, and nox has only numbers; export a model that takes and gives integer codes, "
            "or stop before this node with outputs=[...]"
        )


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(node: ONNXNode, *inputs: Tensor) -> Tensor:
    """Each input is cut or padded with zeros to its number of features."""
    matrices = [(x.flatten(1) if x.ndim > 1 else x.reshape(1, S.product(x.dims))).cast("float32") for x in inputs]
    widths = array(node, "inputdimensions", np.int64, 0, len(inputs)).tolist() or [x.dims[1] for x in matrices]
    return nox.cat([x.pad((0, width - x.dims[1])) for x, width in zip(matrices, widths)], 1)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(node: ONNXNode, x: Tensor, indices: Tensor) -> Tensor:
    """skl2onnx gives -1 for a neighbour that is out of reach, so a negative index counts from the end."""
    return index_select(x.unsqueeze(0) if x.ndim == 1 else x, -1, indices.flatten())


@operator("ZipMap", domain=ML)
def zip_map(node: ONNXNode, x: Tensor) -> Tensor:
    """A tensor stands for the maps: it has a row for each, and a column for each label."""
    return samples(x, class_count(node))
