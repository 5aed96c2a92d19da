"""What every factory shares: recording it as an op, and reading its arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from nox.errors import ShapeError
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.journal import journaled
from nox.graph.tensor import Tensor
from nox.ir.graph import Value
from nox.ops.builder import Builder
from nox.symbolic import Dim, Shape

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R", covariant=True)


class Factory(Protocol[P, R]):
    """A factory as type checkers see it: the function's own parameters, the keyword `name`, and use as a method."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, name: str | None, **kwargs: Any) -> R: ...
    def __get__(self: Factory[Concatenate[Any, Rest], R], instance: Any, owner: Any) -> Factory[Rest, R]: ...


def factory(function: Callable[P, R]) -> Factory[P, R]:
    """Gives a function the keyword `name`, and records a call as one op. The factories that it calls are not.

    A number or an array that is passed for a parameter annotated `Tensor` arrives as a constant.
    """
    signature = inspect.signature(function)
    places = {name: i for i, (name, p) in enumerate(signature.parameters.items()) if p.annotation == "Tensor"}
    operands = {*places, *places.values()}  # by name and by position

    untyped: Callable[..., R] = function

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        return untyped(
            *(tensor(x) if i in operands else x for i, x in enumerate(args)),
            **{name: tensor(x) if name in operands else x for name, x in kwargs.items()},
        )

    @journaled(lambda _: scope.innermost())
    @functools.wraps(function)
    def build(*args: Any, name: str | None = None, **kwargs: Any) -> R:
        graph = scope.innermost()
        if graph and graph.is_recording:
            return call(args, kwargs)
        op = Op(list(_tensors([*args, *kwargs.values()])), name, 0)
        op.type = build.__name__
        arguments = signature.bind(*args, **kwargs).arguments
        op.attributes = {key: x for key, x in arguments.items() if not list(_tensors([x])) and not hasattr(x, "shape")}
        graph = graph or next((tensor.graph for tensor in op.inputs if tensor.graph), None) or scope.current()
        with graph, graph.record(op):
            result: Any = call(args, kwargs)
            op.outputs = [Tensor.of(graph.value_of(tensor)) for tensor in _tensors([result])]
        if isinstance(result, Tensor):
            return op.outputs[0]  # type: ignore[return-value]
        return getattr(result, "_make", type(result))(op.outputs)  # type: ignore[no-any-return]

    keyword = inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="str | None")
    vars(build).update(__signature__=signature.replace(parameters=[*signature.parameters.values(), keyword]))
    vars(build).update(is_factory=True)
    return build  # type: ignore[return-value]


def named(name: str, doc: str, function: Callable[P, R]) -> Factory[P, R]:
    """A factory made from a table row."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return factory(function)


def along_axis(function: Callable[P, R]) -> Factory[P, R]:
    """A factory that works along one axis of its first argument. As in torch, 0 and -1 name all of a scalar."""

    @functools.wraps(function)
    def any_rank(input: Any, *args: Any, **kwargs: Any) -> Any:
        x = tensor(input)
        result: Any = function(x if x.ndim else x.reshape(1), *args, **kwargs)  # type: ignore[arg-type]
        if x.ndim:
            return result
        return result.reshape(()) if isinstance(result, Tensor) else result._make(y.reshape(()) for y in result)

    return factory(any_rank)


def builder() -> Builder:
    return scope.current().builder


def value(x: Any) -> Value:
    return scope.current().value_of(x)


def tensor(x: Any) -> Tensor:
    """A tensor as it is, or the constant for a number or an array."""
    return x if isinstance(x, Tensor) else Tensor.of(value(x))


def one_of(name: str, given: Any, options: Iterable[Any]) -> None:
    """Refuses an argument that is none of the options."""
    if not any(given is option or (isinstance(given, str) and given == option) for option in options):
        raise ShapeError(f"{builder().where}{name} is {given!r}; use one of {list(options)}")


def as_count(name: str, given: Any) -> int:
    """An argument that must be a positive int."""
    if not hasattr(type(given), "__index__") or operator.index(given) < 1:
        raise ShapeError(f"{builder().where}{name} is {given!r}, but must be a positive int")
    return operator.index(given)


def emit(function: Callable[..., Value], *args: Any) -> Tensor:
    """Calls a function of `nox.ops` with the current builder, and with values in place of tensors."""
    return Tensor.of(function(builder(), *(value(x) if isinstance(x, Tensor) else x for x in args)))


def as_dim(x: Any) -> Dim:
    """An int, a sympy expression or a tensor of one integer, which the host then reads."""
    return scope.current().dim_of(x)


def as_dims(*items: Any) -> Shape:
    """Dims given one by one, as a sequence, or as an integer vector of known length."""
    if len(items) == 1 and (items[0].ndim if isinstance(items[0], Tensor) else _is_sequence(items[0])):
        items = tuple(items[0])
    return tuple(map(as_dim, items))


def listed(items: Sequence[Any]) -> Sequence[Any]:
    """Operands that are given one by one, or as one list."""
    return items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items


def as_axis(dim: Any, rank: int) -> int:
    """The position of an axis, which a negative number counts from the end."""
    if isinstance(dim, bool) or not hasattr(type(dim), "__index__"):  # `x.var(False)` does not mean axis 0
        raise ShapeError(f"{builder().where}an axis is an int, not {dim!r}")
    if not -rank <= operator.index(dim) < rank:
        raise ShapeError(f"{builder().where}axis {dim} is out of range for a tensor of rank {rank}")
    return operator.index(dim) % rank


def as_axes(dims: Any, rank: int) -> list[int]:
    """One axis, several, or for None all."""
    given = list(range(rank) if dims is None else dims if _is_sequence(dims) else [dims])
    if rank == 0 and len(given) == 1 and type(given[0]) is int and given[0] in (0, -1):
        return []  # as in torch, these name all of a scalar
    axes = [as_axis(dim, rank) for dim in given]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{builder().where}the axes {list(dims)} name one axis twice")
    return axes


def per_axis(setting: Any, count: int) -> tuple[Any, ...]:
    """A setting given once for all of `count` axes, or for each."""
    settings = tuple(setting) if _is_sequence(setting) else (setting,)
    if len(settings) not in (1, count):
        raise ShapeError(f"{builder().where}expected 1 or {count} values, not {list(settings)}")
    return settings * count if len(settings) == 1 else settings


def _is_sequence(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str | Tensor) and getattr(x, "ndim", 1) > 0


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)
        elif isinstance(item, slice):
            yield from _tensors((item.start, item.stop, item.step))
