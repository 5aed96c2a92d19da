"""The operators that draw random numbers. They keep to their distributions, but not to torch's sequence."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from nox import functional as F
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten, with_node
from nox.functional.randomness import PRECISION_BITS, dropout_with_mask, random_bits, standard_exponential
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.ops.views import broadcast_shape

DRAWING_OPS = (
    "aten.bernoulli", "aten.cauchy", "aten.dropout.", "aten.exponential", "aten.geometric", "aten.log_normal",
    "aten.multinomial", "aten.native_dropout.", "aten.normal", "aten.rand", "aten.uniform", "prims.normal",
    "prims.uniform",
)  # fmt: skip
"""How the names of the operators that draw random numbers begin."""


def drawing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A row for a function that takes the type of its result first. That can depend on torch's settings."""

    @with_node
    def draw(node: fx.Node, *args: Any, generator: Any = None, **type_and_placement: Any) -> Tensor:
        if generator is not None:
            raise UnsupportedError("nox cannot draw from a torch.Generator; leave it out, and use torch.manual_seed")
        return function(DataType.of(node.meta["val"].dtype), *args)

    return draw


def _row(names: str, function: Callable[..., Tensor]) -> None:
    aten(names)(drawing(function))


def uniform(dtype: DataType, size: Any, low: Any = 0.0, high: Any = 1.0) -> Tensor:
    """Rounding can reach `high`, which is excluded."""
    drawn = (F.rand(size, dtype=dtype).cast(dtype.compute) * (high - low) + low).cast(dtype)
    return F.where(drawn >= high, low, drawn)


def normal(dtype: DataType, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Tensor:
    if size is None:
        size = broadcast_shape(builder(), *(x.dims for x in (mean, std) if isinstance(x, Tensor)))
    drawn = F.add(F.randn(size, dtype=dtype.compute) * std, mean)
    return F.detach(drawn) if isinstance(mean, Tensor) or isinstance(std, Tensor) else drawn  # as in torch


def _whole_numbers(dtype: DataType, x: Tensor, low: int = 0, high: int | None = None) -> Tensor:
    """With no `high`, they reach the greatest up to which the type holds every whole number."""
    end = high if high is not None else (2 ** PRECISION_BITS[dtype] if dtype.is_float else dtype.limits[1]) + 1
    bits = random_bits(x.dims)
    return ((bits if end - low == 2**64 else bits.fmod(end - low)) + low % 2**64).cast("int64")


def _bernoulli(dtype: DataType, x: Tensor, p: Any) -> Tensor:
    return F.lt(F.rand(x.dims, dtype=p.dtype.compute if isinstance(p, Tensor) else "float32"), p)


def _cauchy(dtype: DataType, x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return ((x.rand_like(dtype="float64") - 0.5) * math.pi).tan() * sigma + median


@aten("native_dropout")
def native_dropout(x: Tensor, p: Any, train: bool | None) -> tuple[Tensor, Tensor]:
    return (x, x.ones_like(bool)) if train is False else dropout_with_mask(x, p, None)


@aten("dropout")
def dropout(x: Tensor, p: Any, train: bool) -> Tensor:
    return native_dropout(x, p, train)[0]


_row("rand rand.generator", lambda dtype, size: F.rand(size, dtype=dtype))
_row("randn randn.generator", lambda dtype, size: F.randn(size, dtype=dtype))
_row("rand_like rand_like.generator", lambda dtype, x: x.rand_like(dtype=dtype))
_row("randn_like randn_like.generator", lambda dtype, x: x.randn_like(dtype=dtype))
_row("randint randint.generator randint.low randint.low_generator", lambda dtype, *args: F.randint(*args))
_row(
    "randint_like randint_like.generator randint_like.Tensor_generator",
    lambda dtype, x, high: F.randint(high.cast("int64") if isinstance(high, Tensor) else high, x.dims),
)
_row(
    "randint_like.low_dtype randint_like.low_generator_dtype", lambda dtype, x, low, high: F.randint(low, high, x.dims)
)
_row("random random.from", _whole_numbers)
_row("random.to", lambda dtype, x, high: _whole_numbers(dtype, x, 0, high))
_row("randperm randperm.generator", lambda dtype, n: F.randperm(n))
_row("multinomial", lambda dtype, *args: F.multinomial(*args))
_row("bernoulli", lambda dtype, x: x.bernoulli())
_row("bernoulli.p bernoulli.Tensor", _bernoulli)
_row("uniform", lambda dtype, x, *ends: uniform(dtype, x.dims, *ends))
_row("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float", normal)
_row("normal_functional", lambda dtype, x, mean=0.0, std=1.0: normal(dtype, mean, std, x.dims))
_row("log_normal", lambda dtype, x, mean=1.0, std=2.0: normal(dtype, mean, std, x.dims).exp())
_row("exponential", lambda dtype, x, rate=1.0: standard_exponential(x) / rate)
_row("geometric", lambda dtype, x, p: (standard_exponential(x) / -math.log1p(-p)).floor() + 1)
_row("cauchy", _cauchy)
