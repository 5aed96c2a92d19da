"""Merges the matmuls of one operand by several constant matrices, such as Q, K and V, into one wider matmul.

Their biases become one addition, and each old result a slice. On a GPU that is one launch for three, on more programs.
Quantised matrices are merged without decoding, if they are quantised alike. The columns of two whose results are only
combined with each other, as in a gated feed-forward block, alternate, so that an epilogue can combine them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import apply, cast
from nox.ops.folding import constant_of
from nox.ops.linear import Matmul
from nox.ops.primitive import ints
from nox.ops.quantised import Dequantize, Quantised, quantised
from nox.ops.widen import stored
from nox.passes.gated_matmuls import ACCESS_BYTES, is_gated, split_gated_matmuls
from nox.passes.patterns import bias_after, is_private, source_of
from nox.passes.rewrite import Match, Rule, passing_on, rewrite_nodes
from nox.passes.transposed_weights import sharing_transposed
from nox.utils.blanks import is_blank


@dataclass(frozen=True, eq=False)
class _Sibling:
    node: Node
    parts: tuple[torch.Tensor, ...]  # the matrix, or its quantised values, scales and zero points
    blocks: tuple[int, ...] | None  # if it is quantised

    @property
    def width(self) -> int:
        return ints(self.node.inputs[1].shape)[1]


_Family = dict[Hashable, _Sibling]
"""The matmuls of one operand, by where their matrices lie in memory."""


def merge_sibling_matmuls(function: Function, device: str) -> Function:
    """Merges those on this device. A matrix that others read too is left alone, or it would be kept twice.

    Families with the same matrices share one merged matrix, as a model's passes for a prompt and for a token do.
    """
    function = split_gated_matmuls(function, device)
    users = Users(function)
    families = list(_families(function, users, device))
    matmuls = {each.node for family in families for each in family.values()} - sharing_transposed(function)
    private = (
        {key: each for key, each in family.items() if is_private(each.node.inputs[1], matmuls, users)}
        for family in families
    )
    rules: dict[Node, Rule] = {}
    for related in _sharing_matrices(list(filter(None, private))):
        widest = max(related, key=len)
        if all(len(family) > 1 and family.keys() <= widest.keys() for family in related):
            merged = _Merged(widest, all(_is_gated(family, users) for family in related))
            for family in related:
                rules |= merged.rules(family, users)
    return rewrite_nodes(function, rules)


def _families(function: Function, users: Users, device: str) -> Iterator[_Family]:
    scratch = Builder(Context(function.domain))
    for region in users.regions:
        families: dict[Hashable, _Family] = defaultdict(dict)
        for node in region.nodes:
            if type(node.op) is not Matmul or node.output.device != device or not node.output.dtype.is_float:
                continue
            x, weight = node.inputs
            if weight.rank != 2 or weight.shape[1] * weight.dtype.itemsize % ACCESS_BYTES != 0:
                continue
            q = quantised(scratch, weight)
            if kind := _coding(q) if q else getattr(stored(weight), "dtype", None):
                datas = map(constant_of, (q.values, q.scale, q.zero)) if q else [stored(weight)]
                parts = tuple(data for data in datas if data is not None)
                key = kind, weight.dtype, *((data.data_ptr(), data.shape, data.stride()) for data in parts)
                families[x, kind].setdefault(key, _Sibling(node, parts, q.blocks if q else None))
        yield from families.values()


def _coding(q: Quantised) -> Hashable:
    """What constant quantised matrices must have in common to be concatenated without growing."""
    found = q.code_range()
    if found is None or q.blocks[1] != 1:
        return None
    return q.values.dtype, q.scale.dtype, q.blocks, q.grid[0], found[1] - found[0] < 16


def _sharing_matrices(families: Sequence[_Family]) -> Iterator[list[_Family]]:
    """The families, in groups of which no two have a matrix in common."""
    holders: dict[Hashable, list[_Family]] = defaultdict(list)
    for family in families:
        for key in family:
            holders[key].append(family)
    while holders:
        pending, related = [next(iter(holders))], dict[int, _Family]()
        while pending:
            for family in holders.pop(pending.pop(), ()):
                related[id(family)] = family
                pending += family
        yield list(related.values())


def _is_gated(family: _Family, users: Users) -> bool:
    nodes = [each.node for each in family.values()]
    return is_gated(nodes[0].inputs[0], [node.output for node in nodes], users)


class _Merged:
    """The matrices of a family as one. Their columns lie side by side, or alternate."""

    def __init__(self, family: _Family, alternates: bool) -> None:
        siblings = list(family.values())
        widths, weight = [each.width for each in siblings], siblings[0].node.inputs[1]
        self._kind, self._blocks, self._width = weight.type, siblings[0].blocks, sum(widths)
        starts = itertools.accumulate(widths, initial=0)
        self._columns = {
            key: range(place, self._width, 2) if alternates else range(start, start + width)
            for place, (key, start, width) in enumerate(zip(family, starts, widths))
        }
        self._parts = [
            self._literal(self._joined(alike), source_of(weight).name) for alike in zip(*(x.parts for x in siblings))
        ]

    def rules(self, family: _Family, users: Users) -> dict[Node, Rule]:
        """For a family that has all of the matrices, or some."""
        nodes, adders = [each.node for each in family.values()], list[Node]()
        added = [bias_after(node.output, users) for node in nodes]
        blank = next((found[2] for found in added if found and is_blank(found[2])), None)
        bias = (torch.zeros if blank is None else blank.new_zeros)((1, self._width), dtype=self._kind.dtype.torch)
        biases = self._literal(bias, f"{nodes[0].output.name} biases")

        def part(columns: range, b: Builder, match: Match) -> Value:
            dtype = self._kind.dtype
            weight = b.emit(Dequantize(self._blocks, dtype), *self._parts) if self._blocks else self._parts[0]
            with b.on_behalf_of(tuple(name for node in nodes for name in node.origin)):
                wide = b.emit(Matmul(), match.inputs[0], cast(b, weight, dtype))  # made once for the family
            with b.on_behalf_of(tuple(name for node in adders for name in node.origin)):
                wide = apply(b, "add", wide, biases) if is_blank(bias) or bias.any() else wide
            return b.emit(views.Slice((0, columns.start), (1, columns.step), (wide.shape[0], len(columns))), wide)

        rules: dict[Node, Rule] = {}
        for node, columns, found in zip(nodes, map(self._columns.__getitem__, family), added):
            rules[node] = partial(part, columns)
            if found:
                adder, place, bias[0, columns.start : columns.stop : columns.step] = found
                rules[adder] = passing_on(place)
                adders.append(adder)
        return rules

    def _joined(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        """A scale or a zero point that has one row or one column is repeated to match the others."""
        joined = (
            next(filter(is_blank, matrices), matrices[0]).new_empty(self._width, max(map(len, matrices))).T
        )  # as a linear layer's weights lie
        for matrix, columns in zip(matrices, self._columns.values(), strict=True):
            joined[:, columns.start : columns.stop : columns.step] = matrix
        return joined

    def _literal(self, data: torch.Tensor, name: str) -> Value:
        return Value(self._kind.with_shape(data.shape).with_dtype(DataType.of(data.dtype)), name, constant=data)
