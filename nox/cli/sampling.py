"""Chooses points of a module's domain, and makes random inputs for them."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nox import symbolic as S
from nox.cli import notation
from nox.errors import DomainError, InputError
from nox.runtime.signature import Signature, TensorSpec
from nox.symbolic import Sym, search

Point = dict[str, int]
MAX_CORNERS = 64


class Sampler:
    """Floats are standard normal, and integers 0 or 1: valid as a token, a mask or an index. `fills` says otherwise."""

    def __init__(self, signature: Signature, fills: Sequence[str], seed: int) -> None:
        self._signature, self._seed = signature, seed
        self._conditions = [condition for condition, _ in signature.constraints]
        specs = {spec.name: spec for spec in signature.inputs}
        given = notation.assignments("--fill", fills, "ids=0:30521")
        if unknown := [name for name in given if name not in specs]:
            raise InputError(f"--fill names {unknown}, but the inputs are {list(specs)}")
        self._fills = {name: _fill(specs[name], text) for name, text in given.items()}

    def given(self, texts: Sequence[str]) -> list[Point]:
        """The points of `--at`. A dim that has only one value may be left out."""
        points, known = [], {sym.name: sym for sym in self._signature.values}
        for text in texts:
            point = notation.point("--at", text)
            needed = [name for name, sym in known.items() if sym.lo < sym.hi]
            if not set(needed) <= point.keys() <= known.keys():
                raise DomainError(f"--at {text!r} must give a value for each of the dims {needed}, and for no other")
            for name, n in point.items():
                self._signature.require_allowed(known[name], n, "given to --at")
            bound = self._signature.bind([], {known[name]: n for name, n in point.items()})
            points.append({name: bound[sym] for name, sym in known.items()})
        return points

    def extremes(self) -> list[Point]:
        """The least point and the greatest."""
        ends = ({sym: values[end] for sym, values in self._signature.values.items()} for end in (0, -1))
        return distinct([self._nearest(end) for end in ends])

    def corners(self) -> list[Point]:
        """Each corner of the ranges. Where constraints cut one off, each dim in turn gets as near to it as it can."""
        syms, rng = list(self._signature.values), np.random.default_rng(self._seed)
        ends = [sorted({sym.lo, sym.hi}) for sym in syms]
        wanted: list[Sequence[int]]
        if math.prod(map(len, ends)) <= MAX_CORNERS:
            wanted = list(itertools.product(*ends))
        else:
            wanted = [[int(rng.choice(each)) for each in ends] for _ in range(MAX_CORNERS - 2)]
        pairs = [list(zip(syms, corner)) for corner in wanted]
        turns = range(len(syms) if self._conditions else 1)
        least, *greatest = self.extremes()
        return distinct([least, *(self._nearest(dict(p[i:] + p[:i])) for p in pairs for i in turns), *greatest])

    def random_points(self, count: int) -> list[Point]:
        rng, syms, values = np.random.default_rng(self._seed), list(self._signature.values), self._signature.values
        orders = ([syms[i] for i in rng.permutation(len(syms))] for _ in range(count))
        return [self._nearest({s: values[s][int(rng.integers(len(values[s])))] for s in order}) for order in orders]

    def inputs(self, point: Point) -> dict[str, torch.Tensor]:
        """They depend only on the seed and the point."""
        rng, tensors = np.random.default_rng([self._seed, *point.values()]), {}
        for spec in self._signature.inputs:
            shape, fill = self.shape(spec, point), self._fills.get(spec.name)
            data: Any
            if spec.dtype.is_float:
                data = rng.standard_normal(shape) if fill is None else rng.uniform(*fill, size=shape)
            else:
                low, high = fill or (0, 1)
                data = rng.integers(low, high, size=shape, dtype=str(spec.dtype), endpoint=True)
                if fill is None and shape:
                    data[..., :1] = 1  # a mask with nothing in it makes results meaningless
            tensors[spec.name] = torch.from_numpy(np.asarray(data)).to(spec.dtype.torch)
        return tensors

    def shape(self, spec: TensorSpec, point: Point) -> list[int]:
        return [S.evaluate(dim, {sym: point[sym.name] for sym in self._signature.values}) for dim in spec.dims]

    def _nearest(self, wanted: Mapping[Sym, int]) -> Point:
        """The valid point that is nearest in the first dim of `wanted`, then in the second, and so on."""
        box = dict(self._signature.values)
        for sym, n in wanted.items():
            low, high = (search.maximise(each, box, self._conditions) or 0 for each in (-sym, sym))
            values, aim = box[sym], min(max(n, -low), high)
            at = bisect.bisect_left(values, aim)
            outwards = heapq.merge(values[at:], reversed(values[:at]), key=lambda k, aim=aim: abs(k - aim))  # type: ignore[misc]
            box[sym] = [next(k for k in outwards if next(search.points({**box, sym: [k]}, self._conditions), None))]
        return {sym.name: values[0] for sym, values in box.items()}


def distinct(points: Sequence[Point]) -> list[Point]:
    return list({tuple(point.values()): point for point in points}.values())


def _fill(spec: TensorSpec, text: str) -> tuple[Any, Any]:
    ends: list[Any] = [notation.number(part) for part in text.split(":")]
    least, most = (-1e300, 1e300) if spec.dtype.is_float else spec.dtype.limits
    kinds = int | float if spec.dtype.is_float else int
    if len(ends) > 2 or not all(isinstance(n, kinds) for n in ends) or not least <= ends[0] <= ends[-1] <= most:
        raise InputError(f"--fill gives {spec.name!r} as {text!r}; write one {spec.dtype} value, or a range LOW:HIGH")
    return ends[0], ends[-1]
