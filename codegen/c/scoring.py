"""What the C templates of attention and of its gradient share: their rows, their score modifier and its mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nox import symbolic as S
from nox.codegen.attention_masks import LARGEST_SCORE, VisibleKeys, visible_keys
from nox.codegen.c import spelling
from nox.codegen.c.body import CBody
from nox.codegen.c.filler import Filler
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Operand
from nox.ir.scalar import Hole, Scalar
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRODUCT


class Scoring:
    """The score modifier, whose own axes take the names that the template's loops give them."""

    def __init__(self, f: Filler, queries: Dim, keys: Dim) -> None:
        assert f.template.modifier
        self._outer, kernel = f, f.body.kernel
        self.query, self.key = S.axis("query", queries), S.axis("key", keys)
        self._axes = (*kernel.rows[:-2], self.query, self.key)
        renamed = dict(zip(f.template.modifier.axes, self._axes))
        self._kernel = Kernel((), (), (), (), kernel.slots, kernel.dims, f.template).map_dims(
            lambda dim: S.substitute(dim, renamed)
        )
        assert self._kernel.template and self._kernel.template.modifier
        self.modifier = self._kernel.template.modifier

    def loop(self, along: Sym, span: tuple[str, str], holes: Mapping[Hole, str], stores: Mapping[str, Scalar]) -> str:
        """A vector loop that gives each hole its text, and prints each scalar behind its start of an assignment."""
        inner = self._filler()
        body = inner.body

        def assign() -> None:
            for hole, text in holes.items():
                body.line(f"const float {hole.name} = {text};")
                body.scopes[-1].names[hole] = hole.name
            for assignment, scalar in stores.items():
                body.line(f"{assignment} {body.bare(scalar)};")

        return inner.spliced(self._axes, along, span, None, "", assign)

    def values(self, offsets: Sequence[Operand]) -> dict[str, Any]:
        """Those of kernels/c/attention_macros.c.j2, and what the templates need to know about the mask."""
        f, body = self._outer, self._outer.body
        common = {
            "queries": body.dim(self.query.limit + 1),
            "keys": body.dim(self.key.limit + 1),
            "segments": body.dim(offsets[0].shape[0] - 1) if offsets else None,
            "segment_ends": [f.element(x, S.axis("segment", S.maximum(x.shape[0] - 1, 1)) + 1) for x in offsets],
        }
        visible = visible_keys(self.modifier, self.modifier.axes[-2:-1])
        if visible is None:
            return {**common, "has_mask": False, "least_peak": None}
        return {
            **common,
            "has_mask": True,
            "visible_begin": None if visible.begin is None else body.dim(visible.begin),
            "visible_end": None if visible.end is None else body.dim(visible.end),
            "needs_moderate_scores": visible.needs_moderate_scores,
            "least_peak": visible.least_peak and spelling.constant(visible.least_peak, DataType.FLOAT32),
            "unmasking": self._unmasking(visible),
        }

    def _filler(self) -> Filler:
        return Filler(CBody(self._kernel, self._outer.body.debug), self._outer.template, self._outer.architecture)

    def _unmasking(self, visible: VisibleKeys) -> str:
        """The loops that show all keys to a block of queries, where data says that the mask hides none."""
        inner, (*stack, query, key) = self._filler(), self.modifier.axes

        def loop(along: Sym, span: tuple[str, str], scalar: Scalar, test: str) -> str:
            def widen() -> None:
                inner.body.line(f"if (!({inner.body.value(scalar)} {test})) begin = keys.begin, end = keys.end;")

            return inner.spliced([*stack, along], along, span, None, "", widen, ordered=True)

        is_moderate = f"<= {spelling.constant(LARGEST_SCORE, DataType.FLOAT32)}"
        loops = [loop(key, ("keys.begin", "keys.end"), bias, is_moderate) for bias in visible.biases]
        if visible.unless:
            loops.append(loop(query, ("first", "first + count"), visible.unless[0], f"!= {visible.unless[1]:d}"))
        return "\n".join(loops)


def rows_of(f: Filler, operand: Operand) -> str:
    """The matrix of one head, as `nox_rows`."""
    start = f"{f.body.slots[operand.slot]} + {f.body.dim(operand.at(*f.stack, 0, 0), PRODUCT)}"
    stride_bytes = f.body.dim(row_stride(operand) * operand.dtype.itemsize)
    return f"(nox_rows){{(const char *)({start}), {stride_bytes}, {operand.shape[-1]}, NOX_{operand.dtype.name}}}"


def declared_rows(f: Filler, used: str, **operands: Operand) -> str:
    """A `nox_rows` of each name. Under `debug` the rows in the range `used` are checked."""
    lines = []
    for name, operand in operands.items():
        lines.append(f"const nox_rows {name} = {rows_of(f, operand)};")
        if f.body.debug:
            row = f.pointer(operand, *f.stack, S.axis("row", operand.shape[-2]), 0, reach=operand.shape[-1])
            lines.append(f"for (int64_t row = {used}.begin; row < {used}.end; row++) (void)({row});")
    return "\n".join(lines)


def row_stride(operand: Operand) -> Dim:
    stride = operand.strides[-2]
    assert stride is not None
    return stride
