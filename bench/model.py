"""What the benchmark knows about a model: its file, its domain, and how to make inputs at a point of that domain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

Point = Mapping[str, int]
Feeds = dict[str, np.ndarray]
Fill = Callable[[np.random.Generator, tuple[int, ...], Point], np.ndarray]

HELD_OUT = "arithmetic, held out"
"""These models are never profiled, and no schedule is chosen for them. They show what other models can expect."""


def normal(rng: np.random.Generator, shape: tuple[int, ...], point: Point) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


@dataclass(frozen=True)
class Input:
    """A string in `shape` names a dim of the model's domain."""

    shape: tuple[int | str, ...]
    fill: Fill = normal

    def at(self, point: Point, rng: np.random.Generator) -> np.ndarray:
        return self.fill(rng, tuple(point[dim] if isinstance(dim, str) else dim for dim in self.shape), point)


class Source(Protocol):
    def fetch(self, model: "Model", exporter: str) -> Path:
        """The model's ONNX file, which is downloaded or written if need be."""


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    inputs: Mapping[str, Input]
    # As `nox.Domain` takes it: a tuple is a range with both ends included, a list holds the only values.
    domain: Mapping[str, tuple[int, int] | list[int]]
    # Points, as one value for each dim in the order of `domain`. Timed points are checked too.
    timed: Sequence[tuple[int, ...]]
    checked: Sequence[tuple[int, ...]]
    # Makes the same model in torch. It takes the inputs in order, and returns a tuple of the outputs.
    network: Callable[[], torch.nn.Module] | None = None
    load_options: Mapping[str, Any] = field(default_factory=dict)
    # The targets that its rows count for, if any: "arithmetic", `HELD_OUT`, or "overhead" (memory-bound ones too).
    bound_by: str | None = None

    def points(self, values: Sequence[tuple[int, ...]]) -> list[Point]:
        return [dict(zip(self.domain, point, strict=True)) for point in values]

    def random_point(self, rng: np.random.Generator) -> Point:
        return {
            dim: int(rng.choice(values) if isinstance(values, list) else rng.integers(*values, endpoint=True))
            for dim, values in self.domain.items()
        }

    def feeds(self, point: Point) -> Feeds:
        """The inputs at `point`. They depend on nothing else, so every runtime and process sees the same ones."""
        rng = np.random.default_rng(list(point.values()))
        return {name: spec.at(point, rng) for name, spec in self.inputs.items()}


def label(point: Point) -> str:
    return "x".join(map(str, point.values()))
