"""Lowers matmuls to the template, so that weights which are also multiplied by transposed are kept once."""

from __future__ import annotations

from dataclasses import dataclass, field

from nox.codegen.triton.quantised import DecodingMatmul, TransposedDecodingMatmul, decoding_matmul, stacked_like
from nox.codegen.triton.templates.matmul import TiledMatmul, tiled_matmul
from nox.ir.graph import Value
from nox.ops.builder import Builder
from nox.ops.elementwise import unbroadcast
from nox.passes.transposed_weights import KeptMatrices, StoredMatrix


@dataclass
class TemplateMatmuls:
    """Weights `[K, N]` are kept as `[N, K]`, which is the plain row-major operand of a matmul by their transpose."""

    _kept: KeptMatrices[tuple[DecodingMatmul | None, list[Value]]] = field(default_factory=KeptMatrices)

    def __call__(self, b: Builder, x: Value, y: Value) -> Value | None:
        """`x @ y`, unless a library should compute it."""
        matrix = StoredMatrix.of(b, y) if 0 not in x.shape else None
        if matrix and (found := self._kept.transpose_of(matrix, x.shape[-2])):
            decoding, parts = found
            op = TransposedDecodingMatmul(decoding.bits, decoding.blocks, y.shape[-1]) if decoding else TiledMatmul()
            return b.emit(op, x, *(stacked_like(b, each, x) for each in parts))
        result = decoding_matmul(b, x, y) or tiled_matmul(b, TiledMatmul(), x, y)
        if matrix and result and (result.made_by(DecodingMatmul) or result.made_by(TiledMatmul)):
            parts = list(map(unbroadcast, result.operands[1:]))
            if all(each.is_literal for each in parts):
                self._kept.add(matrix, (result.made_by(DecodingMatmul), parts))
        return result
