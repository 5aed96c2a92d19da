"""Random numbers, from a counter-based generator: each is a hash of a key, the draw's number and its own position.

The number of draws is hidden state, so each op, each iteration of a loop and each call gets new numbers, and a module
repeats its sequence after `reset_state`. The key is the op's `seed`, or else the one that the module drew when it was
made.
"""

from __future__ import annotations

import math
import struct
from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.creation import arange, extents, full
from nox.functional.promotion import typed
from nox.functional.selection import checked
from nox.functional.support import as_dim, builder, emit, factory
from nox.graph import scope
from nox.graph.tensor import Tensor
from nox.ops.dropout import DropoutFactors
from nox.runtime.randomness import KEY

__all__ = [
    "bernoulli", "dropout", "generator", "multinomial", "rand", "rand_like", "randint", "randn", "randn_like",
    "randperm",
]  # fmt: skip

DRAWS = "_nox_draws"
PRECISION_BITS = {DataType.BFLOAT16: 8, DataType.FLOAT16: 11, DataType.FLOAT32: 24, DataType.FLOAT64: 53}


@factory
def generator(device: Any = None) -> Tensor:
    """The number of draws so far. Where a graph's first draw lies inside a Loop, call this before the Loop."""
    graph = scope.current()
    if DRAWS not in graph.state_tensors:
        graph.add_state(DRAWS, Tensor(DRAWS, (), DataType.INT64, device or graph.default_device))
    return graph.get_state(DRAWS)


def take_key_as_input(device: str) -> None:
    """Adds an input that alone decides the numbers of each call, in the place of the module's own key."""
    graph = scope.current()
    graph.add_input(Tensor(KEY, (), DataType.INT64, device))
    generator(device)
    graph.set_state(DRAWS, 0)


def _key(seed: float | None, device: str) -> Tensor | int:
    if seed is not None:
        return int(struct.unpack("Q", struct.pack("d", seed + 0.0))[0])
    root = scope.current().root
    if KEY not in root.inputs and KEY not in root.state_tensors:
        root.add_state(KEY, Tensor(KEY, (), DataType.INT64, device))  # it never changes, so no open Loop must carry it
    key: Tensor = root.tensors[KEY]
    return key.cast("uint64")


def _splitmix(position: Tensor) -> Tensor:
    """The output of the SplitMix64 generator at each uint64 position."""
    bits = position * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _draw(device: Any, seed: float | None) -> Tensor:
    """The uint64 from which the numbers of a new draw follow."""
    draws = generator(device)
    scope.current().set_state(DRAWS, draws + 1)
    key = _key(seed, draws.device)
    return _splitmix(_splitmix(draws.cast("uint64") + 1) ^ key).copy_to(device or draws.device)


def random_bits(size: Any, device: Any = None, seed: float | None = None) -> Tensor:
    """One draw: a uint64 for each element."""
    shape, start = extents(size), _draw(device, seed)
    return _splitmix(arange(S.product(shape), device=start.device).cast("uint64") + start).reshape(shape)


@factory
def rand(*size: Any, dtype: Any = "float32", device: Any = None, seed: float | None = None) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    dtype, shape = DataType.of(dtype), extents(*size)
    if not dtype.is_float:
        raise ShapeError(f"{builder().where}random numbers have a float type, not {dtype}")
    bits = random_bits(shape, device, seed)
    kept = PRECISION_BITS[dtype]  # with more, rounding could give 1
    return ((bits >> (64 - kept)).cast("int64").cast(dtype.compute) * 2.0**-kept).cast(dtype)


@factory
def randn(*size: Any, dtype: Any = "float32", device: Any = None, seed: float | None = None) -> Tensor:
    """Numbers from the standard normal distribution, by the Box-Muller transform."""
    u, v = (rand(*size, dtype=DataType.of(dtype).compute, device=device, seed=seed) for _ in range(2))
    return ((-2 * (1 - u).log()).sqrt() * (2 * math.pi * v).cos()).cast(dtype)


@factory
def rand_like(input: Tensor, *, dtype: Any = None, seed: float | None = None) -> Tensor:
    """`rand` with the shape, device and by default the type of `input`."""
    return rand(input.dims, dtype=dtype or input.dtype, device=input.device, seed=seed)


@factory
def randn_like(input: Tensor, *, dtype: Any = None, seed: float | None = None) -> Tensor:
    """`randn` with the shape, device and by default the type of `input`."""
    return randn(input.dims, dtype=dtype or input.dtype, device=input.device, seed=seed)


@factory
def bernoulli(input: Tensor, *, seed: float | None = None) -> Tensor:
    """1 with the probability that each element gives, and else 0."""
    return (rand_like(input, dtype=input.dtype.compute, seed=seed) < input).cast(input.dtype)


@factory
def randint(
    low: Any, high: Any, size: Any = None, *, dtype: Any = "int64", device: Any = None, seed: float | None = None
) -> Tensor:
    """Whole numbers spread evenly from `low` up to but without `high`. `randint(high, size)` starts at 0."""
    low, high, size = (0, low, high) if size is None else (low, high, size)
    first, end = as_dim(low), as_dim(high)
    builder().require(S.lt(first, end), "there is no whole number from ", first, " up to ", end)
    bits = random_bits(size, device, seed)
    start, stop = (full((), n, "int64", bits.device).cast("uint64") for n in (first, end))
    return (bits.fmod(stop - start) + start).cast("int64").cast(dtype)


@factory
def randperm(n: Any, *, dtype: Any = "int64", device: Any = None, seed: float | None = None) -> Tensor:
    """The whole numbers below `n`, in a random order."""
    return random_bits([n], device, seed).cast("int64").argsort().cast(dtype)


def standard_exponential(like: Tensor, seed: float | None = None) -> Tensor:
    """Numbers from the exponential distribution. They are float64, since samplers divide by the smallest of them."""
    return -(-rand_like(like, dtype="float64", seed=seed)).log1p()


@factory
def multinomial(input: Tensor, num_samples: Any, replacement: bool = False, *, seed: float | None = None) -> Tensor:
    """Positions along the last axis, each drawn with a probability in proportion to its weight in `input`."""
    weights, (count,) = input.cast("float64"), extents([num_samples])
    is_valid = ((input >= 0) & input.isfinite()).all(-1, True) & (input > 0).any(-1, True)
    problem = "the weights of multinomial must be finite, not negative, and not all 0"
    if replacement or count == 1:
        edges = weights.cumsum(-1)
        total = checked(edges[..., -1:], is_valid, problem)
        draws = rand(*input.dims[:-1], count, dtype="float64", device=input.device, seed=seed) * total
        return edges.searchsorted(draws, right=True).minimum(input.dims[-1] - 1)
    # Each class waits for an exponential time whose rate is its weight, and the first to arrive are drawn.
    waits = standard_exponential(weights, seed) / (weights.abs() * checked(is_valid, is_valid, problem))
    return waits.topk(count, largest=False).indices


def dropout_with_mask(input: Tensor, p: Any, seed: float | None) -> tuple[Tensor, Tensor]:
    """The result of `dropout`, and which elements it kept."""
    if not input.dtype.is_float:
        raise ShapeError(f"{builder().where}dropout takes floats, not {input.dtype}; cast the input")
    key, share = _draw(input.device, seed), typed(p, input.dtype.compute, input.device).reshape(())
    factors = emit(lambda b, *values: b.emit(DropoutFactors(input.dims), *values), key, share)
    return (input.cast(share.dtype) * factors).cast(input.dtype), factors != 0


@factory
def dropout(input: Tensor, p: float = 0.5, training: bool = True, *, seed: float | None = None) -> Tensor:
    """In training, zeros each element with probability `p`, and scales the others so that the mean stays."""
    if not 0 <= p <= 1:
        raise ShapeError(f"{builder().where}p is {p}, but a probability lies between 0 and 1")
    return dropout_with_mask(input, p, seed)[0] if training and p else input
