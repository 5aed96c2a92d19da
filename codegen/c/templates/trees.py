"""Fills the C template that walks decision trees."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel
from nox.ir.scalar_ops import identity
from nox.ops.primitive import ints
from nox.ops.trees import IF_NAN, INTERLEAVED, WalkTrees
from nox.symbolic import Dim

_BLOCK_BYTES = 128 << 10  # of a block's features and results, which leaves most of the L2 cache to the trees
_BLOCK_ROWS = (32, 1024)  # the least and the most
_SHALLOW = 8  # up to this depth, looking for the end of the walks costs more than the steps that it saves
_USUAL_DEPTH = 20  # few paths of a deeper tree are longer


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template and isinstance(kernel.template.op, WalkTrees)
    x, _, roots, values = kernel.template.operands
    return x.shape[0] * S.product(roots.shape) * (3 * min(kernel.template.op.depth, _USUAL_DEPTH) + values.shape[1])


def fill(f: Filler) -> dict[str, Any]:
    op, (x, nodes, roots, values) = f.template.op, f.template.operands
    assert isinstance(op, WalkTrees)
    (count, fields), (_, trees), (leaves, width) = (ints(table.shape) for table in (nodes, roots, values))
    tile_trees = max(n for n in range(1, INTERLEAVED + 1) if trees % n == 0)
    tile_rows = INTERLEAVED // tile_trees
    row_bytes = S.bounds(x.shape[1])[1] * x.dtype.itemsize + width * 8
    block = min(max(_BLOCK_BYTES // row_bytes, _BLOCK_ROWS[0]), _BLOCK_ROWS[1], max(S.bounds(x.shape[0])[1], 1))
    names = ("held", "term")
    combined = K.Apply(DataType.FLOAT64, op.op, tuple(K.Hole(DataType.FLOAT64, name) for name in names))
    return {
        "tile_rows": tile_rows,
        "tile_trees": tile_trees,
        "block": block + -block % tile_rows,
        "width": width,
        "fields": fields,
        "trees": trees,
        "depth": op.depth,
        "first_leaf": count - leaves,
        "tells_nan": fields > IF_NAN,
        "stops_early": op.depth > _SHALLOW,
        "feature_type": spelling.storage_type(x.dtype),
        "link_type": spelling.storage_type(nodes.dtype),
        "value_type": spelling.storage_type(values.dtype),
        "features": f.pointer(x, S.axis("sample", x.shape[0]), 0, reach=x.shape[1]),
        "nodes": f.pointer(nodes, 0, 0, reach=count * fields),
        "roots": f.pointer(roots, f.body.kernel.rows[1], S.axis("tree", trees), reach=tile_trees),
        "values": f.pointer(values, 0, 0, reach=leaves * width),
        "start": spelling.constant(identity(op.op, DataType.FLOAT64), DataType.FLOAT64),
        "combined": spelling.application(combined, names)[0],
    }


TEMPLATES.add(CTemplate("kernels/c/trees.c.j2", cycles, fill), WalkTrees)
