"""Makes a lookup read the packed weights of a matmul that hold the same table, as a language model's head does.

Tables are compared by their elements, so it does not matter whether the exporter wrote the two as one tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Value
from nox.ops.builder import Builder
from nox.ops.elementwise import unbroadcast
from nox.ops.indexing import Gather
from nox.ops.primitive import Packing, Templated, ints
from nox.ops.quantised import Dequantize
from nox.ops.unpack import Unpack
from nox.ops.widen import Widen
from nox.passes.rewrite import Match, Rule, rewrite_nodes
from nox.utils.blanks import have_same_sources, is_blank

_COMPARED_AT_ONCE = 2**18  # elements
_MOST_PADDING = 32  # along K, which is filled up to whole vectors or blocks


def tie_tables(function: Function) -> Function:
    nodes = list(function.body.walk())
    packed = [found for node in nodes if (found := _packed_weights(node))]
    rules: dict[Node, Rule] = {}
    for node in (node for node in nodes if isinstance(node.op, Gather)):
        table = node.inputs[0].operands[0] if _decoder_of(node.inputs[0]) else node.inputs[0]
        if table.constant is not None and table.rank == 2:
            rule = next(filter(None, (_reading(table, *each) for each in packed)), None)
            rules.update({node: rule} if rule else {})
    return rewrite_nodes(function, rules)


def _decoder_of(table: Value) -> Dequantize | Widen | None:
    return table.made_by(Dequantize) or table.made_by(Widen)


def _packed_weights(node: Node) -> tuple[Value, Packing] | None:
    """The second operand of a template or a library call, if it is one constant matrix."""
    if not node.op.addresses_operands or len(node.inputs) < 2:
        return None
    weights = unbroadcast(node.inputs[1])
    if weights.constant is None or weights.rank < 2 or not weights.constant.numel():
        return None
    own = node.op.packing(weights.type) if isinstance(node.op, Templated) else None
    return weights, own or Packing(ints(weights.shape)[-1])


def _reading(table: Value, weights: Value, packing: Packing) -> Rule | None:
    """The rule for a lookup in `table`, if the weights hold exactly its elements."""
    assert table.constant is not None and weights.constant is not None
    (rows, k), stored = table.constant.shape, weights.constant.numel()
    panel_count, line = -(-rows // packing.width), packing.width * packing.interleaved
    dtypes = table.dtype, weights.dtype
    are_alike = all(dtype.is_float for dtype in dtypes) or {*dtypes} <= {DataType.INT8, DataType.UINT8}
    if not are_alike or table.device != weights.device or not rows * k or stored % (panel_count * line):
        return None
    lines = stored // (panel_count * line)
    if not 0 <= lines * packing.interleaved - (-(-k // 2) if packing.has_nibbles else k) < _MOST_PADDING:
        return None
    panels = weights.constant.reshape(panel_count, lines, packing.width, packing.interleaved)
    if is_blank(panels) or is_blank(table.constant):
        rule = partial(_lookup, Unpack((rows, k), table.dtype, packing.has_nibbles, 0), panels, weights.name)
        return rule if have_same_sources(panels, table.constant) else None
    first = 0 if table.dtype.is_float else int(panels[0, 0, 0, 0])
    offset = 0 if table.dtype.is_float else int(table.constant[0, 0]) - (first & 15 if packing.has_nibbles else first)
    step = max(_COMPARED_AT_ONCE // (packing.width * k), 1)
    for some, part in zip(torch.split(panels, step), torch.split(table.constant, step * packing.width)):
        (found,) = Unpack(tuple(part.shape), table.dtype, packing.has_nibbles, offset).run([table.type], [some])
        if not torch.equal(found, part) or not torch.equal(found.signbit(), part.signbit()):
            return None
    return partial(_lookup, Unpack((rows, k), table.dtype, packing.has_nibbles, offset), panels, weights.name)


def _lookup(op: Unpack, panels: torch.Tensor, name: str, b: Builder, match: Match) -> Sequence[Value]:
    old, *indices = match.inputs
    table = b.emit(op, b.constant(panels, old.device, name))
    if decoder := _decoder_of(old):
        table = b.emit(decoder, table, *old.operands[1:])
    return match.keep(b, [table, *indices])
