"""The views of `torch.ops.prims`, in which torch's decompositions end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import functional as F
from nox.frontends.pytorch.operators.shaping import view_as_type
from nox.frontends.pytorch.operators.table import op_map
from nox.graph.tensor import Tensor


def broadcast_in_dim(x: Tensor, shape: Sequence[Any], axes: Sequence[int]) -> Tensor:
    return x.unsqueeze([axis for axis in range(len(shape)) if axis not in axes]).expand(shape)


op_map.update(
    {
        "prims.broadcast_in_dim": broadcast_in_dim,
        "prims.cat": F.cat,
        "prims.clone": lambda x, memory_format=None: x,
        "prims.collapse": F.flatten,
        "prims.collapse_view": F.flatten,
        "prims.copy_strided": lambda x, stride: x,
        "prims.reshape": F.reshape,
        "prims.rev": lambda x, dims: x.flip(dims) if dims and x.ndim else x,
        "prims.split_dim": lambda x, dim, outer: x.unflatten(dim, (outer, x.dims[dim] // outer)),
        "prims.squeeze": lambda x, dims: x.squeeze(dims) if dims else x,
        "prims.transpose": F.permute,
        "prims.view_of": lambda x: x,
        "prims.view_of_dtype": view_as_type,
    }
)
