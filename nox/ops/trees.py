"""The primitive that walks decision trees. `nox/functional/trees.py` makes its tables, and the kernels trust them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nox.dtypes import DataType
from nox.ir.graph import TensorType
from nox.ir.scalar_ops import SCALAR_OPS, identity
from nox.ops.primitive import Array, Templated
from nox.ops.splits import Factor, factor

FEATURE, THRESHOLD, IF_AT_MOST, IF_ABOVE, IF_NAN = range(5)
"""The fields of a node. A table may lack the last, and a NaN then counts as above."""

INTERLEAVED = 8
"""How many walks a CPU kernel takes at once. It is fastest if it can cut a group's trees into parts of nearly that."""


@dataclass(frozen=True)
class WalkTrees(Templated):
    """Takes each row down each tree, and combines the leaves of each group of trees with `op`: add, min or max.

    The operands are float32 or float64 rows `[rows, features]`; nodes `[count, fields]`, which are integers as wide as
    those floats; the links to the roots `[groups, trees]`; and the leaves' values `[leaves, width]`. The result is
    `[rows, groups, width]` in float64, so that equal votes tie in whatever order they are added.

    The last nodes are the leaves. A link is a node's offset in elements from the first leaf, so that of a test is
    negative. A leaf links to itself, so that many walks can go in step without a branch. A threshold is a float's bits.
    """

    op: str
    depth: int  # the most tests on any path

    def infer(self, *inputs: TensorType) -> TensorType:
        x, _, roots, values = inputs
        return x.with_shape((x.shape[0], roots.shape[0], values.shape[1])).with_dtype(DataType.FLOAT64)

    def evaluate(self, *inputs: Array) -> Array:
        x, nodes, roots, values = inputs
        fields, first_leaf, rows = nodes.shape[1], len(nodes) - len(values), np.arange(len(x))[:, None]
        result = np.full((len(x), len(roots), values.shape[1]), identity(self.op, DataType.FLOAT64), np.float64)
        for tree in roots.T:
            links = np.broadcast_to(tree, result.shape[:2])
            while (links < 0).any():
                at = first_leaf + links // fields
                feature, threshold = x[rows, nodes[at, FEATURE]], nodes[at, THRESHOLD].view(x.dtype)
                way = np.where(feature <= threshold, IF_AT_MOST, IF_ABOVE)
                links = nodes[at, np.where(np.isnan(feature), fields - 1, way)]
            result = SCALAR_OPS[self.op].reference(result, values[links // fields])
        return result

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        yield factor(tensors[0].shape[0], 0, None, None, None, 0)
