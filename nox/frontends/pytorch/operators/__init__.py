"""`op_map`: a short function over the factories for each of torch's operators. Importing a family registers it."""

from nox.frontends.pytorch.operators import (
    control,
    creation,
    indexing,
    layers,
    pointwise,
    reductions,
    resizing,
    scalars,
    shaping,
)
from nox.frontends.pytorch.operators.table import find, kept_whole, name_of, op_map

__all__ = [
    "control", "creation", "find", "indexing", "kept_whole", "layers", "name_of", "op_map", "pointwise", "reductions",
    "resizing", "scalars", "shaping",
]  # fmt: skip
