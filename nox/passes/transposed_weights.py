"""Recognises a constant matrix that one matmul multiplies by as it is and another transposed.

A frozen layer's gradient does that, and so does a tied autoencoder. A target keeps such weights once, in the form that
the first matmul wants. Matrices are compared by their elements, because narrowing or an exporter may have parted them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from nox import symbolic as S
from nox.ir.graph import Function, Node, TensorType, Value
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import unbroadcast
from nox.ops.linear import Matmul
from nox.ops.quantised import quantised
from nox.ops.widen import stored
from nox.symbolic import Dim
from nox.utils.blanks import identity, is_blank

T = TypeVar("T")

_LEAST_ELEMENTS = 4096  # a second copy of fewer costs nothing
_FEW_ROWS = 4  # a matmul that never has more is bound by reading its weights, and gets a copy that suits it
_SAMPLED = 4  # rows and columns whose elements are compared before all are
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """The constants that hold a matrix or a stack of them: its elements, or its quantised values, scales and zeros."""

    parts: Sequence[torch.Tensor]
    blocks: tuple[int, ...]
    type: TensorType  # of one element, as the matmul sees it

    @staticmethod
    def of(b: Builder, y: Value) -> StoredMatrix | None:
        q = quantised(b, y)
        datas = [stored(unbroadcast(each)) for each in ((q.values, q.scale, q.zero) if q else (y,))]
        parts = [data for data in datas if data is not None]
        if len(parts) < len(datas) or parts[0].numel() < _LEAST_ELEMENTS or parts[0].shape[-2:] != y.shape[-2:]:
            return None
        return StoredMatrix(parts, q.blocks if q else (1,) * y.rank, y.type.with_shape(()))

    @property
    def transposed(self) -> StoredMatrix:
        blocks = (*self.blocks[:-2], self.blocks[-1], self.blocks[-2])
        return StoredMatrix([part.mT for part in self.parts], blocks, self.type)

    @property
    def key(self) -> Hashable:
        """What equal matrices have in common."""
        bits = _bits(self.parts[0])[(0,) * (self.parts[0].ndim - 2)]
        some = bits[:: -(-bits.shape[0] // _SAMPLED), :: -(-bits.shape[1] // _SAMPLED)]
        sample = identity(some) if is_blank(some) else some.numpy().tobytes()
        return self.type, self.blocks, sample, *((part.dtype, part.shape) for part in self.parts)

    def equals(self, other: StoredMatrix) -> bool:
        pairs = zip(map(_bits, self.parts), map(_bits, other.parts))
        return all(own.is_set_to(theirs) or torch.equal(own, theirs) for own, theirs in pairs)


class KeptMatrices(Generic[T]):
    """The matrices that a target has given a place among the weights so far, each with what it made of it."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[tuple[StoredMatrix, T]]] = defaultdict(list)

    def add(self, matrix: StoredMatrix, form: T) -> None:
        self._kept[matrix.key].append((matrix, form))

    def transpose_of(self, matrix: StoredMatrix, rows: Dim) -> T | None:
        """The form of its transpose, if that is kept and a matmul of so many rows should read it."""
        found = None if S.at_most(rows, _FEW_ROWS) else self.find(matrix.transposed)
        return found if found is not None and self.find(matrix) is None else None

    def find(self, matrix: StoredMatrix) -> T | None:
        return next((form for kept, form in self._kept.get(matrix.key, ()) if kept.equals(matrix)), None)


def sharing_transposed(function: Function) -> set[Node]:
    """The matmuls whose matrix another one reads transposed. A pass that changed it for one would keep it twice."""
    scratch, kept = Builder(Context(function.domain)), KeptMatrices[Node]()
    matmuls = (node for node in function.body.walk() if isinstance(node.op, Matmul))
    matrices = {node: matrix for node in matmuls if (matrix := StoredMatrix.of(scratch, node.inputs[1]))}
    for node, matrix in matrices.items():
        kept.add(matrix, node)
    others = {node: kept.find(matrix.transposed) for node, matrix in matrices.items()}
    return {node for node, other in others.items() if other and other is not kept.find(matrices[node])}


def _bits(data: torch.Tensor) -> torch.Tensor:
    return data.view(_BITS[data.itemsize])
