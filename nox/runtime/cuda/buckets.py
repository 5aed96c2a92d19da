"""Replays a run whose kernels read their dims from memory, so that a few graphs serve all its shapes.

A bucket is all the dims at which the run launches the same kernels, with the same number of programs in all, to a
factor of two. Its graph gives each kernel the most programs that any of those dims has needed.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from nox.runtime.cuda import driver
from nox.runtime.cuda.graphs import try_to_build
from nox.runtime.cuda.launch import Queue, RecordedLaunch
from nox.runtime.cuda.nodes import Graph, record

CAPACITY = 256  # graphs of one run; further buckets launch their kernels singly
_FREE_PROGRAMS = 1024  # a GPU starts about so many at once, so fewer in all need no bucket of their own
_MOST_PROGRAMS = 2**31 - 1
_MOST_POINTS = 2**15  # that `prepare` looks at

Dims = Sequence[int]


@dataclass
class _Bucket:
    graph: Graph | None  # None if it could not be built
    programs: Sequence[int]


class Buckets:
    """`steps` takes the dims and then the tensors. `programs` takes the dims, and gives the size of each distinct grid
    that varies, which is 0 where its kernels are not launched. `values` has those that each dim may take."""

    def __init__(
        self, queue: Queue, steps: Callable[..., None], programs: Callable[..., Dims], values: Sequence[Dims]
    ) -> None:
        self._queue, self._steps, self._programs, self._values = queue, steps, programs, values
        self._buckets: dict[Hashable, _Bucket] = {}

    def run(self, dims: Dims, tensors: Sequence[torch.Tensor]) -> None:
        needed = self._programs(*dims)
        bucket = self._buckets.get(key := _key(needed))
        if bucket is None or any(map(operator.gt, needed, bucket.programs)):
            bucket = self._covering(key, [dims])
        if bucket and bucket.graph:
            bucket.graph.replay([*dims, *[tensor.data_ptr() for tensor in tensors]])
        else:
            self._steps(*dims, *tensors)

    def prepare(self) -> None:
        """Builds every bucket's graph. Nothing runs."""
        largest: dict[Hashable, list[tuple[int, Dims]]] = {}  # for each grid of a bucket, the most and where
        for dims in _points(self._values):
            if sum(needed := self._programs(*dims)) <= _MOST_PROGRAMS:  # constraints may rule out these dims
                key, own = _key(needed), [(count, dims) for count in (*needed, 0)]  # so that none is left without dims
                largest[key] = list(map(max, own, largest.get(key, own)))
        for key, each in largest.items():
            self._covering(key, list({dims for _, dims in each}))

    def _covering(self, key: Hashable, points: Sequence[Dims]) -> _Bucket | None:
        """The bucket, made or widened so that it has enough programs for all these dims."""
        bucket = self._buckets.get(key)
        if bucket is None and len(self._buckets) >= CAPACITY:
            return None
        addresses = [0] * (self._steps.__code__.co_argcount - len(self._values))
        recordings = (record(self._queue, self._steps, [*dims, *addresses]) for dims in points)
        alike = zip(*cast(Iterator[list[RecordedLaunch]], recordings), strict=True)
        launches = [replace(each[0], grid=max(launch.grid for launch in each)) for each in alike]
        needed = [*(self._programs(*dims) for dims in points), *([bucket.programs] if bucket else [])]
        programs = list(map(max, zip(*needed)))
        with driver.relaxed():
            if bucket is None:
                bucket = _Bucket(try_to_build(launches, self._queue) if launches else None, programs)
            elif bucket.graph:
                bucket.graph.widen([launch.grid[0] for launch in launches])
        bucket.programs = programs
        self._buckets[key] = bucket
        return bucket


def _key(programs: Dims) -> Hashable:
    return (sum(programs) // _FREE_PROGRAMS).bit_length(), *[count > 0 for count in programs]


def _points(values: Sequence[Dims]) -> Iterator[Dims]:
    """All combinations, or else a sample that has the ends and every order of magnitude of each dim."""
    if math.prod(map(len, values)) <= _MOST_POINTS:
        return itertools.product(*values)
    draws = random.Random(0)

    def one(each: Dims) -> int:
        zero, distance = bisect.bisect_left(each, 0), int(len(each) ** draws.uniform(0, 1.1)) - 1
        return each[max(zero - distance, 0) if zero and draws.random() < 0.5 else min(zero + distance, len(each) - 1)]

    return (tuple(map(one, values)) for _ in range(_MOST_POINTS))
