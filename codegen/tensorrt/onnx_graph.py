"""An ONNX graph under construction, whose nodes can also compute dims."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from nox import symbolic as S
from nox.dtypes import DataType
from nox.symbolic import Dim, Sym
from nox.symbolic.expr import terms

TYPES = {
    DataType.FLOAT32: TensorProto.FLOAT,
    DataType.FLOAT16: TensorProto.FLOAT16,
    DataType.BFLOAT16: TensorProto.BFLOAT16,
    DataType.INT32: TensorProto.INT32,
    DataType.INT64: TensorProto.INT64,
    DataType.BOOL: TensorProto.BOOL,
}


class NotWritable(Exception):
    """TensorRT has no layer that does exactly this."""


def require(holds: object) -> None:
    if not holds:
        raise NotWritable


class OnnxGraph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.dims: dict[Dim, str] = {}  # each as an int64 vector of one element
        self._serials = itertools.count()

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{next(self._serials)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, data: torch.Tensor) -> str:
        self.constants[name := f"constant_{next(self._serials)}"] = data
        return name

    def cast(self, name: str, dtype: DataType) -> str:
        return self.add("Cast", name, to=TYPES[dtype])

    def shape(self, dims: Sequence[Dim]) -> str:
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(torch.tensor(dims, dtype=torch.int64))
        return self.add("Concat", *map(self.dim, dims), axis=0)

    def scalar(self, dim: Dim) -> str:
        return self.add("Reshape", self.dim(dim), self.shape(()))

    def dim(self, dim: Dim) -> str:
        if dim not in self.dims:
            self.dims[dim] = self._computed(dim)
        return self.dims[dim]

    def read_symbol(self, sym: Sym, tensor: str, axis: int, offset: int = 0) -> None:
        """The symbol is that extent of a tensor, plus `offset`."""
        extent = self.add("Gather", self.add("Shape", tensor), self.shape([axis]))
        self.dims[sym] = self.add("Add", extent, self.dim(offset)) if offset else extent

    def used_by(self, results: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes that these need, and all names that those read."""
        kept, used = [], set(results)
        for node in reversed(self.nodes):
            if node.output[0] in used:
                kept.append(node)
                used.update(node.input)
        return kept[::-1], used

    def initializers(self, used: set[str]) -> Iterator[TensorProto]:
        for name, data in self.constants.items():
            if name in used:
                content = np.ascontiguousarray(data.contiguous().view(-1).view(torch.uint8).numpy()).tobytes()
                yield TensorProto(
                    name=name, data_type=TYPES[DataType.of(data.dtype)], dims=data.shape, raw_data=content
                )

    def _computed(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self.shape([dim])
        assert not isinstance(dim, Sym), f"{dim} has no source"
        if not isinstance(dim, S.CallAtom):
            products: list[Sequence[Dim]] = [x if number == 1 and x else (*x, number) for x, number in terms(dim)]
            return self._all("Add", [self._all("Mul", list(map(self.dim, each))) for each in products])
        operands = list(map(self.dim, dim.args))
        if dim.kind in ("min", "max"):
            return self.add(dim.kind.title(), *operands)
        if dim.kind in ("ge", "eq"):
            return self.cast(
                self.add("GreaterOrEqual" if dim.kind == "ge" else "Equal", *operands, self.dim(0)), DataType.INT64
            )
        dividend, divisor = dim.args
        require(S.bounds(divisor)[0] >= 1)
        lift = max(-S.bounds(dividend)[0], 0)  # Div rounds towards zero, so it gets no negative number
        quotient = self.add("Div", self.dim(dividend + lift * divisor), operands[1])
        quotient = self.add("Sub", quotient, self.dim(lift)) if lift else quotient
        return quotient if dim.kind == "div" else self.add("Sub", operands[0], self.add("Mul", quotient, operands[1]))

    def _all(self, op: str, names: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self.add, op), names)
