"""What all importers do alike: read `shapes=`, check the domain, make constants, and name a faulty node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

import torch

from nox import symbolic as S
from nox.errors import DomainError, InputError, NoxError, ShapeError
from nox.graph.dims import Dims
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor


def by_input(option: str, given: Any) -> dict[str, Any]:
    """An option whose keys are the names of inputs."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option}= takes a dict whose keys are the names of inputs, not {given!r}")
    return dict(given or {})


def named_shape(name: str, shape: Any) -> tuple[Any, ...]:
    """The shape of an input, in which each dim that is None or negative is named after its place."""
    if shape is None:
        raise ShapeError(f"the input {name!r} has no declared rank; give shapes={{{name!r}: ('batch', ...)}}")
    if isinstance(shape, str | Set | Mapping) or not isinstance(shape, Iterable):
        raise ShapeError(f"shapes= gives {name!r} as {shape!r}; give a tuple of ints and names, such as ('batch', 3)")
    return tuple(f"{name}_dim{axis}" if _is_unnamed(n) else n for axis, n in enumerate(shape))


def _is_unnamed(dim: Any) -> bool:
    return dim is None or (isinstance(dim, Integral) and int(dim) < 0)


def input_dims(shapes: Iterable[Iterable[Any]], dims: Dims) -> list[S.Sym]:
    """The symbols in the inputs' shapes, in the order of their first use. The domain may mention no others."""
    written = (dims.declared(n) for shape in shapes for n in shape)
    found = list(dict.fromkeys(sym for dim in written for sym in S.ordered(S.symbols(dim))))
    names = [sym.name for sym in found]
    if unknown := [str(key) for key in dims.domain.ranges if str(key) not in names]:
        real = f"its dims are {names}" if names else "its shapes are all fixed"
        raise DomainError(f"the domain bounds {unknown}, which the model lacks: {real} (shapes= can name others)")
    return found


def root_constant(graph: Graph, data: torch.Tensor, device: str, name: str) -> Tensor:
    """A tensor that holds `data` itself, and that every subgraph of `graph` can use."""
    with graph:
        return Tensor.of(graph.builder.constant(data, device, name), name)


def blame(error: NoxError, node: str) -> None:
    """Makes an error name the innermost node that it came from."""
    if not hasattr(error, "node") and node not in str(error):
        error.args = (f"{node}: {error}",)
    vars(error)["node"] = node
