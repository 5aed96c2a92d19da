"""The operators of `torch.ops.prims`, in which torch's decompositions end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nox import functional as F
from nox.dtypes import DataType
from nox.frontends.pytorch.operators import creation, pointwise, reductions  # noqa: F401 (their rows are used here)
from nox.frontends.pytorch.operators.randomness import normal, uniform
from nox.frontends.pytorch.operators.shaping import view_as_type
from nox.frontends.pytorch.operators.table import op_map
from nox.functional.promotion import promoted_type
from nox.graph.tensor import Tensor

_AS_IN_ATEN = (
    "abs acos acosh add amax amin asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos "
    "cosh digamma eq erf erfc exp exp2 expm1 fill floor fmax fmin fmod frexp gcd ge gt hypot isfinite le lgamma log "
    "log10 log1p log2 lt maximum minimum mul ne neg nextafter pow reciprocal remainder round rsqrt sign signbit sin "
    "sinh sqrt sub tan tanh trunc"
)
_RENAMED = {
    "erf_inv": "erfinv",
    "erfcx": "special_erfcx",
    "ndtri": "special_ndtri",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "where": "where.self",
}


def _divide(a: Any, b: Any) -> Tensor:
    return pointwise.dividing(F.div)(a, b, rounding_mode=None if promoted_type(a, b).is_float else "trunc")


def _full(size: Any, number: Any, dtype: Any, **placement: Any) -> Tensor:
    return F.full(size, pointwise.wrapped(number, DataType.of(dtype)), dtype)


def broadcast_in_dim(x: Tensor, shape: Sequence[Any], axes: Sequence[int]) -> Tensor:
    return x.unsqueeze([axis for axis in range(len(shape)) if axis not in axes]).expand(shape)


_ROWS: dict[str, Callable[..., Any]] = {
    **{name: op_map[f"aten.{name}"] for name in _AS_IN_ATEN.split()},
    **{name: op_map[f"aten.{other}"] for name, other in _RENAMED.items()},
    **dict.fromkeys(("clone", "copy_strided", "device_put"), lambda x, *layout, **placement: x),
    **dict.fromkeys(("empty", "empty_permuted", "empty_strided"), lambda size, *_, dtype, **__: _full(size, 0, dtype)),
    "convert_element_type": F.cast,
    "div": _divide,
    "full": _full,
    "full_like": lambda x, number, **options: _full(x.dims, number, **options),
    "scalar_tensor": lambda number, dtype, **placement: _full((), number, dtype),
    "iota": lambda length, start, step, **options: F.arange(length) * step + start,
    "sum": lambda x, dims, output_dtype=None: x.sum(dims or None, dtype=output_dtype),
    "prod": lambda x, dims, output_dtype=None: x.prod(dims, dtype=output_dtype),
    "var": lambda x, dims, correction=1, output_dtype=None: x.var(dims or None, correction=correction),
    "normal": lambda size, mean, std, dtype, **placement: normal(DataType.of(dtype), mean, std, size),
    "uniform": lambda size, low, high, dtype, **placement: uniform(DataType.of(dtype), size, low, high),
    "broadcast_in_dim": broadcast_in_dim,
    "cat": F.cat,
    "collapse": F.flatten,
    "collapse_view": F.flatten,
    "reshape": F.reshape,
    "rev": lambda x, dims: x.flip(dims) if dims and x.ndim else x,
    "split_dim": lambda x, dim, outer: x.unflatten(dim, (outer, x.dims[dim] // outer)),
    "squeeze": lambda x, dims: x.squeeze(dims) if dims else x,
    "transpose": F.permute,
    "view_of": lambda x: x,
    "view_of_dtype": view_as_type,
}
op_map.update({f"prims.{name}": row for name, row in _ROWS.items()})
