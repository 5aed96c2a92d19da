"""The names, shapes and types of a model's inputs and outputs, and example arguments that have them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from nox import symbolic as S
from nox.dtypes import DataType, as_torch
from nox.errors import InputError, ShapeError
from nox.graph.dims import Dims
from nox.graph.importing import input_dims, named_shape
from nox.symbolic import Dim, Sym, search

Point = dict[Sym, int]

_WITHOUT_BOUNDS = range(1, 129)  # for tracing only: compiling refuses a dim that has no bounds
_FEW_VALUES = 8


@dataclass(frozen=True)
class Input:
    """A tensor argument of `forward`."""

    name: str
    shape: tuple[Any, ...]  # as the user wrote it
    dtype: torch.dtype
    example: torch.Tensor | None = None


@dataclass(frozen=True)
class ModelCall:
    """How `forward` is called. `leaves` are its flattened arguments: an Input for each tensor, and constants."""

    leaves: list[Any]
    names: list[str]
    structure: pytree.TreeSpec  # of (args, kwargs)
    trains: bool = False  # it is traced for its gradients

    @property
    def inputs(self) -> list[Input]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Input)]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Any:
        """`(args, kwargs)`, with these tensors for the inputs."""
        given = iter(tensors)
        return pytree.tree_unflatten([next(given) if isinstance(x, Input) else x for x in self.leaves], self.structure)

    def with_dtype(self, dtype: torch.dtype) -> ModelCall:
        return replace(self, leaves=[replace(x, dtype=dtype) if isinstance(x, Input) else x for x in self.leaves])


def call_of(
    signature: inspect.Signature,
    examples: Any,
    shapes: Mapping[str, Any],
    dtypes: Mapping[str, Any],
    default: torch.dtype,
) -> ModelCall:
    """The call that `examples` describes, or with none the one that passes a tensor for each key of `shapes`."""
    if examples is None:
        examples = {name: Input(name, (), default) for name in shapes}
    named = dict(examples) if isinstance(examples, Mapping) else {}
    positional = () if isinstance(examples, Mapping) else examples if isinstance(examples, tuple | list) else [examples]
    try:
        bound = signature.bind(*positional, **named)
    except TypeError as error:
        raise InputError(
            f"the arguments do not fit forward({', '.join(signature.parameters)}): {error}; "
            "give each in example_args, or each tensor's shape in shapes="
        ) from None
    names = []
    for name, given in bound.arguments.items():
        names += leaf_names(given, "" if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else name)
    leaves, structure = pytree.tree_flatten((bound.args, bound.kwargs))
    for i, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            example = as_torch(leaf)
            leaf = Input(name, tuple(example.shape), example.dtype, example)
        if isinstance(leaf, Input):
            shape = shape_given(name, shapes, None if leaf.example is None else leaf.example.ndim) or leaf.shape
            dtype = DataType.of(dtypes[name]).torch if name in dtypes else leaf.dtype
            leaves[i] = replace(leaf, shape=shape, dtype=dtype)
    call = ModelCall(leaves, names, structure)
    check_keys({"shapes": shapes, "dtypes": dtypes}, [each.name for each in call.inputs])
    return call


def shape_given(name: str, shapes: Mapping[str, Any], rank: int | None) -> tuple[Any, ...] | None:
    """The shape that `shapes` gives an input, if any. A dim that is None is named after its place."""
    if name not in shapes:
        return None
    shape = named_shape(name, shapes[name])
    if rank not in (None, len(shape)):
        raise ShapeError(f"shapes= gives {name!r} as {shapes[name]!r}, but that input has rank {rank}")
    return shape


def check_keys(options: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> None:
    for option, given in options.items():
        if unknown := [key for key in given if key not in names]:
            raise InputError(f"{option}= names {unknown}, but the model's tensor inputs are {list(names)}")


def free_dims(inputs: Sequence[Input], dims: Dims) -> list[Sym]:
    """The symbols in the inputs' shapes. The domain may mention no others."""
    return S.ordered(input_dims((each.shape for each in inputs), dims))


def leaf_names(tree: Any, stem: str) -> list[str]:
    """A name for each leaf: `stem`, and the keys, fields and positions that lead to it, joined by underscores."""
    paths: Iterator[Any] = (path for path, _ in pytree.tree_flatten_with_path(tree)[0])
    return ["_".join(filter(None, (stem, *(str(*astuple(step)) for step in path)))) for path in paths]


def output_names(tree: Any) -> list[str]:
    """Keys and fields name outputs. One that has neither is `output`, with its position."""
    names: list[str] = []
    for name in leaf_names(tree, ""):
        name = name if name[:1] and not name[0].isdigit() else f"output_{name}".rstrip("_")
        while name in names:
            name += "_"
        names.append(name)
    return names


def sample_points(inputs: Sequence[Input], dims: Dims) -> Iterator[Point]:
    """Points of the domain to trace at: a typical one, and then those at which a model is likely to act otherwise."""
    values = _values(inputs, dims)
    shown = {
        dims.declared(dim): n
        for x in inputs
        if x.example is not None
        for dim, n in zip(x.shape, x.example.shape)
        if n > 1
    }
    choices: dict[Sym, list[int]] = {}
    for i, (sym, allowed) in enumerate(values.items()):
        middle = min(len(allowed) // 2 + i, len(allowed) - 1)  # dims that are equal by chance may be taken as one
        wanted = [shown.get(sym, -1), *allowed[middle : middle + 2], allowed[-1], *reversed(allowed[:_FEW_VALUES])]
        choices[sym] = [n for n in dict.fromkeys(wanted) if n in allowed]
    typical = {sym: each[0] for sym, each in choices.items()}
    points = [typical, *({sym: pick(each) for sym, each in choices.items()} for pick in (min, max))]
    for varied in itertools.chain(itertools.combinations(choices, 1), itertools.combinations(choices, 2)):
        points += [typical | dict(zip(varied, each)) for each in itertools.product(*(choices[sym] for sym in varied))]
    conditions = dims.domain.conditions
    valid = [point for point in points if all(S.evaluate(each, point) for each in conditions)]
    valid = valid or list(itertools.islice(search.points(values, conditions), _FEW_VALUES))
    return iter(sorted(valid, key=lambda point: sum(n < 2 for n in point.values())))


def point_outside(conditions: Sequence[Dim], inputs: Sequence[Input], dims: Dims) -> Point | None:
    """A point of the domain at which none of the conditions holds."""
    return search.witness(_values(inputs, dims), [*dims.domain.conditions, *map(S.negate, conditions)])


def _values(inputs: Sequence[Input], dims: Dims) -> dict[Sym, Sequence[int]]:
    return {sym: dims.domain.values.get(sym, _WITHOUT_BOUNDS) for sym in free_dims(inputs, dims)}


def shape_at(each: Input, point: Point, dims: Dims) -> list[int]:
    return [S.evaluate(dims.declared(n), point) for n in each.shape]
