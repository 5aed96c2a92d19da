"""`op_map`: a short function over the factories for each of torch's operators. Importing a family registers it."""

from nox.frontends.pytorch.operators import (
    attention,
    control,
    creation,
    indexing,
    layers,
    normalisation,
    pointwise,
    pooling,
    primitives,
    reductions,
    resizing,
    scalars,
    segments,
    shaping,
    training,
)
from nox.frontends.pytorch.operators.table import find, kept_whole, name_of, op_map

__all__ = [
    "attention",
    "control",
    "creation",
    "find",
    "indexing",
    "kept_whole",
    "layers",
    "name_of",
    "normalisation",
    "op_map",
    "pointwise",
    "pooling",
    "primitives",
    "reductions",
    "resizing",
    "scalars",
    "segments",
    "shaping",
    "training",
]  # fmt: skip
