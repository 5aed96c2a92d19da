"""The operators on complex tensors, apart from Fourier transforms.

Most of them only move, select or add elements. Those are their own rows for real tensors, applied to each part in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nox import functional as F
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.complex_values import Complex, complex_map
from nox.frontends.pytorch.operators.table import Row, aten, op_map, with_node
from nox.functional.gradients import differentiated_as
from nox.functional.pairs import conjugate, paired, parts_of, times
from nox.graph.tensor import Tensor

_BY_PART = """
    _unsafe_index _unsafe_view add alias cat chunk clone constant_pad_nd contiguous copy cumsum detach diagonal
    diagonal_scatter embedding expand expand_as fill flatten flip gather index index_add index_copy index_put
    index_select lift_fresh lift_fresh_copy masked_fill mean movedim narrow neg pad permute reflection_pad1d
    reflection_pad2d repeat repeat_interleave replication_pad1d replication_pad2d reshape roll rsub scatter_add select
    select_scatter slice slice_scatter split split_with_sizes squeeze stack sub sum t transpose tril triu unbind
    unflatten unfold unsqueeze view where
"""
_VALUES = ("self", "other", "tensors", "src", "source", "value", "values", "weight")
"""The arguments of those operators that hold numbers, and not positions or settings."""

Parts = tuple[Tensor, Tensor]


def complex_aten(names: str) -> Callable[[Row], Row]:
    def register(function: Row) -> Row:
        complex_map.update({f"aten.{name}": function for name in names.split()})
        return function

    return register


def extend_rows_to_parts() -> None:
    """Registers each overload that `op_map` has of an operator that treats the two parts alike."""
    names = {f"aten.{name}" for name in _BY_PART.split()}
    for key, row in op_map.items():
        if ".".join(key.split(".")[:2]) in names and key != "aten.view.dtype":
            complex_map.setdefault(key, with_node(functools.partial(_by_part, row)))


def _by_part(row: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    traced = pytree.tree_leaves(node.meta["val"])
    names = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    twin = [_real_twin(node)] if hasattr(row, "takes_node") else []

    def argument(part: int, name: str, given: Any) -> Any:
        if name in _VALUES:
            return pytree.tree_map(lambda x: None if x is None else _part(x, part), given)
        if isinstance(given, complex):
            raise UnsupportedError(f"nox takes no complex {name} here; multiply by it first")
        return given.to_real() if isinstance(given, torch.dtype) else given

    def apply(part: int) -> Any:
        positional = [argument(part, *each) for each in zip(names, args)]
        keywords = {name: argument(part, name, given) for name, given in kwargs.items()}
        return row(*twin, *positional, **keywords)

    if not traced[0].is_complex():
        if traced[0].dtype is torch.bool:
            raise UnsupportedError("nox does not write complex numbers to a bool tensor; compare them with 0")
        return apply(0)
    return pytree.tree_map(_complex, apply(0), apply(1))


def _real_twin(node: fx.Node) -> fx.Node:
    """The node as torch would have traced it for one part, since a row may read its types."""

    def real(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_complex():
            return x.new_empty(x.shape, dtype=x.dtype.to_real())
        return x.real if isinstance(x, complex) else x.to_real() if isinstance(x, torch.dtype) else x

    graph = fx.Graph()
    twins = {each: graph.placeholder(each.name) for each in node.all_input_nodes}
    twin = twins[node] = graph.node_copy(node, twins.__getitem__)
    twin.args, twin.kwargs = pytree.tree_map(real, (twin.args, twin.kwargs))
    for original, copy in twins.items():
        copy.meta = {"val": pytree.tree_map(real, original.meta.get("val"))}
    return twin


def _part(x: Any, part: int) -> Any:
    if isinstance(x, Complex):
        return parts_of(x.pairs)[part]
    if isinstance(x, complex):
        return x.imag if part else x.real
    return x if part == 0 else x.zeros_like() if isinstance(x, Tensor) else 0


def _complex(real: Tensor, imag: Tensor) -> Complex:
    return Complex(paired(real, imag))


def _pairs(x: Any, dtype: torch.dtype, device: str) -> Tensor:
    """With one part if `x` is real."""
    if isinstance(x, complex):
        return F.constant([x.real, x.imag], dtype, device)
    real = (
        x.pairs
        if isinstance(x, Complex)
        else x.unsqueeze(-1)
        if isinstance(x, Tensor)
        else F.full([1], x, dtype, device)
    )
    return real.cast(dtype)


def _operands(node: fx.Node, *operands: Any) -> list[Tensor]:
    """As pairs of the type in which the operator computes."""
    values = [node.meta["val"], *(each.meta.get("val") for each in node.all_input_nodes)]
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    types = [x.dtype.to_real() for x in (tensors[:1] if tensors[0].is_complex() else tensors)]
    dtype = functools.reduce(torch.promote_types, types, torch.float32)
    device = next(
        (x.pairs if isinstance(x, Complex) else x).device for x in operands if isinstance(x, Tensor | Complex)
    )
    return [_pairs(x, dtype, device) for x in operands]


def _both(pairs: Tensor) -> Parts:
    real, *imag = parts_of(pairs)
    return real, imag[0] if imag else real.zeros_like()


def _elementwise(names: str, function: Callable[..., Any]) -> None:
    """`function` takes both parts of each operand. It gives a tensor, or the two parts of a complex one."""

    @complex_aten(names)
    @with_node
    def row(node: fx.Node, *operands: Any) -> Any:
        result = function(*(part for pairs in _operands(node, *operands) for part in _both(pairs)))
        return result if isinstance(result, Tensor) else _complex(*result)


def _product(product: Callable[..., Tensor], node: fx.Node, a: Any, b: Any) -> Complex:
    left, right = _operands(node, a, b)
    return Complex(times(left, right, product))


def _quotient(a: Any, b: Any, c: Tensor, d: Tensor) -> Parts:
    """Smith's way, which squares nothing and so does not overflow."""
    is_flat = c.abs() >= d.abs()
    large, small = F.where(is_flat, c, d), F.where(is_flat, d, c)
    ratio = F.where(large == 0, 0, small / large)
    size = F.where(large == 0, 0, large + small * ratio)
    return F.where(is_flat, a + b * ratio, a * ratio + b) / size, F.where(is_flat, b - a * ratio, b * ratio - a) / size


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), size * angle.sin()


def _exp(x: Tensor, y: Tensor) -> Parts:
    real, imag = _polar(x.exp(), y)
    return real, F.where(y == 0, y, imag)


def _sqrt(x: Tensor, y: Tensor) -> Parts:
    large = ((F.hypot(x, y) + x.abs()) / 2).sqrt()
    small = F.where(large == 0, 0, y.abs() / (2 * large))
    return F.where(x >= 0, large, small), F.copysign(F.where(x >= 0, small, large), y)


def _sign(x: Tensor, y: Tensor) -> Parts:
    size = F.hypot(x, y)
    return F.where(size == 0, 0, x / size), F.where(size == 0, 0, y / size)


@complex_aten("div true_divide div.Tensor_mode div.Scalar_mode")
@with_node
def divide(node: fx.Node, a: Any, b: Any, rounding_mode: None = None) -> Complex:
    top, bottom = _operands(node, a, b)
    if bottom.dims[-1] == 1:
        return _complex(*(part / bottom.squeeze(-1) for part in _both(top)))
    return _complex(*_quotient(*_both(top), *_both(bottom)))


@complex_aten("pow.Tensor_Scalar")
@with_node
def power(node: fx.Node, x: Any, exponent: Any) -> Complex:
    (base,) = _operands(node, x)
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3, 4) or base.dims[-1] == 1:
        raise UnsupportedError("nox raises complex numbers only to the powers 1 to 4; use polar(abs, angle)")
    return Complex(functools.reduce(times, [base] * int(exponent)))


@complex_aten("_to_copy")
@with_node
def convert(node: fx.Node, x: Any, *_: Any, **__: Any) -> Any:
    real, imag = _part(x, 0), _part(x, 1)
    dtype = node.meta["val"].dtype
    if dtype.is_complex:
        return _complex(real.cast(dtype.to_real()), imag.cast(dtype.to_real()))
    return (real != 0) | (imag != 0) if dtype is torch.bool else real


def _filled(node: fx.Node, size: Any, number: Any, device: str | None = None) -> Complex:
    dtype = node.meta["val"].dtype.to_real()
    return _complex(*(F.full(size, _part(number, part), dtype, device) for part in (0, 1)))


@complex_aten("full_like")
@with_node
def full_like(node: fx.Node, x: Any, number: Any, **_: Any) -> Any:
    like = _part(x, 0)
    return convert(node, _filled(node, like.dims, number, like.device))


complex_map["prims.convert_element_type"] = convert
complex_aten("full")(with_node(lambda node, size, number, **_: _filled(node, size, number)))
complex_aten("scalar_tensor")(with_node(lambda node, number, **_: _filled(node, (), number)))
complex_aten("empty.memory_format empty_strided empty_permuted")(
    with_node(lambda node, size, *_, **__: _filled(node, size, 0))
)

complex_aten("view_as_real")(lambda x: x.pairs)
complex_aten("view_as_complex")(lambda pairs: Complex(pairs.reshape(*pairs.dims[:-1], 2)))
complex_aten("complex")(_complex)
# torch takes the direction from the result, so a size of 0 gets no gradient.
complex_aten("polar")(lambda size, angle: _complex(*_polar(differentiated_as(size, size.abs()), angle)))
complex_aten("real")(lambda x: _part(x, 0))
complex_aten("imag")(lambda x: _part(x, 1))
complex_aten("conj _conj conj_physical _conj_physical")(lambda x: Complex(conjugate(x.pairs)))
complex_aten("resolve_conj resolve_neg")(lambda x: x)
aten("_neg_view")(F.neg)  # the imaginary part of a conjugate

for _names, _function in {"mul": F.mul, "matmul mm bmm mv dot": F.matmul, "outer": F.outer}.items():
    complex_aten(_names)(with_node(functools.partial(_product, _function)))
_elementwise("abs", F.hypot)
_elementwise("angle", lambda x, y: F.atan2(y, x))
_elementwise("reciprocal", functools.partial(_quotient, 1, 0))
_elementwise("exp", _exp)
_elementwise("log", lambda x, y: (F.hypot(x, y).log(), F.atan2(y, x)))
_elementwise("sqrt", _sqrt)
_elementwise("sgn", _sign)
_elementwise("eq", lambda a, b, c, d: (a == c) & (b == d))
_elementwise("ne", lambda a, b, c, d: (a != c) | (b != d))
_elementwise("isnan", lambda x, y: x.isnan() | y.isnan())
