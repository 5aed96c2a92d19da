"""`op_map`: a short function over the factories for each of torch's operators. Importing a family registers it."""

from nox.frontends.pytorch.operators import (  # noqa: F401
    attention,
    backward,
    complex_arithmetic,
    control,
    counting,
    creation,
    custom_gradients,
    fake_quantisation,
    foreach,
    fourier,
    indexing,
    kinks,
    layers,
    normalisation,
    pointwise,
    pooling,
    primitives,
    ramps,
    randomness,
    recurrent,
    reductions,
    resizing,
    scalars,
    segments,
    shaping,
    strided,
    whole_gradients,
)
from nox.frontends.pytorch.operators.table import ModelRefused, kept_whole, name_of, op_map, row_of

__all__ = ["ModelRefused", "kept_whole", "name_of", "op_map", "row_of"]

complex_arithmetic.extend_rows_to_parts()  # once all rows for real tensors are in
