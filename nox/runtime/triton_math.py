"""What generated Triton kernels call beyond `triton.language`, under the name `nm`.

The first part is all that differs between a GPU and Triton's interpreter, which has no libdevice, gets bfloat16 wrong
and reduces element by element. The second part is the same code in both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

INTERPRETED: bool = triton.knobs.runtime.interpret
F = TypeVar("F", bound=Callable[..., Any])


def _device(function: F) -> F:
    """Makes a function callable from kernels. The interpreter runs plain Python far faster than a jitted function."""
    return function if INTERPRETED else triton.jit(function)


def _interpreted(data: Any, like: tl.tensor, dtype: tl.dtype, shape: tuple[int, ...]) -> tl.tensor:
    handle = dataclasses.replace(like.handle, data=np.array(data).reshape(shape or (1,)), dtype=dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


def _elementwise(on_gpu: Any, on_host: Callable[..., Any], dtype: tl.dtype | None = None) -> Any:
    def interpret(*args: tl.tensor) -> tl.tensor:
        data = on_host(*(arg.handle.data for arg in args))
        return _interpreted(data, args[0], dtype or args[0].dtype, data.shape if any(a.shape for a in args) else ())

    return interpret if INTERPRETED else on_gpu


def _reduction(on_gpu: Any, on_host: np.ufunc) -> Any:
    def interpret(x: tl.tensor, axis: int, keep_dims: bool = False) -> tl.tensor:
        data = on_host.reduce(x.handle.data, axis, x.handle.data.dtype, keepdims=keep_dims)
        return _interpreted(data, x, x.dtype, data.shape)

    return interpret if INTERPRETED else on_gpu


@_device
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Passes a NaN on, and keeps the type."""
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@_device
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@_device
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@_device
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@_device
def _reduce_add(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, _add, keep_dims)


@_device
def _reduce_mul(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, _multiply, keep_dims)


@_device
def _reduce_min(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, minimum, keep_dims)


@_device
def _reduce_max(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    return tl.reduce(x, axis, maximum, keep_dims)


@_device
def _scan_max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.associative_scan(x, axis, maximum)


def _interpreted_scan_max(x: tl.tensor, axis: int) -> tl.tensor:
    return _interpreted(np.maximum.accumulate(x.handle.data, axis), x, x.dtype, x.handle.data.shape)


@_device
def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16)


@_device
def _from_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@_device
def _used(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@_device
def _unchanged(x: tl.tensor) -> tl.tensor:
    return x


@_device
def _flushed_exp2(x: tl.tensor) -> tl.tensor:
    """One instruction, where keeping denormal results takes four."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


def _normal_power_of_two(x: Any) -> Any:
    return np.where(x < -126, np.float32(0), np.exp2(x))


def _rounded_once(a: Any, b: Any, c: Any) -> Any:
    """The interpreter's own `fma` rounds the product. Float64 holds that of two float32 numbers exactly."""
    return (a.astype(np.float64) * b + c).astype(np.float32)


def _erf(x: Any) -> Any:
    import torch  # not at the top, where it would be most of a build worker's start

    return torch.tensor(x).erf().numpy()


def _power(a: Any, b: Any) -> Any:
    """For one exponent of 0.5 NumPy takes a square root, which differs at -0 and -inf."""
    return np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a), b)


def _rounded_bits(x: Any) -> Any:
    bits = x.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FFF, nearest_even).astype(np.uint16)


def _widened_bits(x: Any) -> Any:
    return (x.astype(np.uint32) << 16).view(np.float32)


def _interpreted_dot(a: tl.tensor, b: tl.tensor, *sums: tl.tensor, **options: str) -> tl.tensor:
    return tl.dot(*(from_bfloat16(x) if x.dtype == tl.bfloat16 else x for x in (a, b)), *sums, **options)


def _interpreted_steps(count: tl.tensor) -> Iterator[tl.tensor]:
    """The counter of the interpreter's own loops is a Python integer, which has neither a type nor methods."""
    return (tl.full((), step, tl.int32) for step in range(count))


def _type_comparisons_as_bool() -> None:
    """The interpreter gives a comparison the type of its operands, which shows once a scalar one is broadcast."""
    from triton.runtime.interpreter import interpreter_builder

    binary_op = interpreter_builder.binary_op

    def typed_binary_op(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        return dataclasses.replace(result, dtype=tl.int1) if result.data.dtype == np.bool_ else result

    interpreter_builder.binary_op = typed_binary_op


if INTERPRETED:
    _type_comparisons_as_bool()

exp = _elementwise(libdevice.exp, np.exp)
flushed_exp2 = _elementwise(_flushed_exp2, _normal_power_of_two)
fma = _elementwise(tl.fma, _rounded_once)
expm1 = _elementwise(libdevice.expm1, np.expm1)
log = _elementwise(libdevice.log, np.log)
log1p = _elementwise(libdevice.log1p, np.log1p)
tanh = _elementwise(libdevice.tanh, np.tanh)
erf = _elementwise(libdevice.erf, _erf)
sin = _elementwise(libdevice.sin, np.sin)
cos = _elementwise(libdevice.cos, np.cos)
tan = _elementwise(libdevice.tan, np.tan)
asin = _elementwise(libdevice.asin, np.arcsin)
acos = _elementwise(libdevice.acos, np.arccos)
atan = _elementwise(libdevice.atan, np.arctan)
atan2 = _elementwise(libdevice.atan2, np.arctan2)
sinh = _elementwise(libdevice.sinh, np.sinh)
cosh = _elementwise(libdevice.cosh, np.cosh)
asinh = _elementwise(libdevice.asinh, np.arcsinh)
acosh = _elementwise(libdevice.acosh, np.arccosh)
atanh = _elementwise(libdevice.atanh, np.arctanh)
pow = _elementwise(libdevice.pow, _power)
fmod = _elementwise(libdevice.fmod, np.fmod)
round = _elementwise(libdevice.rint, np.rint)
to_bfloat16 = _elementwise(_to_bfloat16, _rounded_bits, tl.bfloat16)
from_bfloat16 = _elementwise(_from_bfloat16, _widened_bits, tl.float32)
reduce_add = _reduction(_reduce_add, np.add)
reduce_mul = _reduction(_reduce_mul, np.multiply)
reduce_min = _reduction(_reduce_min, np.minimum)
reduce_max = _reduction(_reduce_max, np.maximum)
scan_max = _interpreted_scan_max if INTERPRETED else _scan_max
dot = _interpreted_dot if INTERPRETED else tl.dot
# On sm_90 a loop's next step may begin while a dot is still at work, unless the loop uses its result. Triton before 3.9
# lets that step overwrite a left operand that was computed in registers, so such a dot must be awaited.
awaited = _unchanged if INTERPRETED or tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9) else _used
steps = _interpreted_steps if INTERPRETED else tl.range


# From here on, a GPU and the interpreter run the same code.


@_device
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounds down, for a positive divisor. Triton's `//` rounds towards zero."""
    quotient = tl.where(a < 0, ~a, a) // b
    return tl.where(a < 0, ~quotient, quotient)


@_device
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - floor_div(a, b) * b


@_device
def _dividend(a: tl.tensor) -> tl.tensor:
    """`a`, in a form in which Triton sees no run of consecutive numbers. No negative one may meet `//` or `%` bare.

    Triton divides only the first of an aligned run, which is wrong below zero: -16 // 16 is -1, but -15 // 16 is 0.
    """
    zero = tl.full((), 0, a.dtype)
    return tl.maximum(a, zero) | tl.minimum(a, zero)


@_device
def _safe_divisor(b: tl.tensor) -> tl.tensor:
    """1 in place of 0, and in place of -1, by which the least integer cannot be divided."""
    unsafe = b == 0
    if b.dtype.is_int_signed():
        unsafe = unsafe | (b == -1)
    return tl.where(unsafe, 1, b)


@_device
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounds towards zero, and gives 0 for a divisor of 0."""
    divisor = _safe_divisor(b)
    return tl.where(divisor == b, _dividend(a) // divisor, a * b)


@_device
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _dividend(a) % _safe_divisor(b)


@_device
def integer_power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Wraps. A negative exponent leaves 0, unless the base is 1 or -1."""
    square, bits = tl.broadcast(a, b)
    power = tl.full(square.shape, 1, a.dtype)
    for _ in range(a.dtype.primitive_bitwidth):
        power = tl.where((bits & 1) != 0, power * square, power)
        square, bits = square * square, bits >> 1
    return tl.where((b < 0) & (tl.abs(a) != 1), 0, power)


@_device
def shift_left(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A shift by the width or more shifts everything out."""
    count = b & (a.dtype.primitive_bitwidth - 1)
    return tl.where(count == b, a << count, 0)


@_device
def shift_right(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    count = b & (a.dtype.primitive_bitwidth - 1)
    return tl.where(count == b, a >> count, a >> (a.dtype.primitive_bitwidth - 1) >> 1)


@_device
def load(pointer: tl.tensor, mask: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """`tl.load`, 16 bytes at a time where `whole` says that the mask holds for all of them."""
    return tl.load(pointer, mask & ~whole, tl.load(pointer, whole))


@_device
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, whole: tl.tensor) -> None:
    """`tl.store`, 16 bytes at a time where `whole` says that the mask holds for all of them."""
    tl.store(pointer, value, whole)
    tl.store(pointer, value, mask & ~whole)


@_device
def checked(
    offset: tl.tensor, mask: tl.tensor, numel: tl.tensor, violation: tl.tensor, slot: tl.constexpr
) -> tl.tensor:
    """The mask without the accesses that miss their buffer, one of which is reported."""
    position, active = tl.broadcast(tl.cast(offset, tl.int64), tl.cast(mask, tl.int1))
    outside = active & ((position < 0) | (position >= numel))
    tl.atomic_xchg(violation + position * 0, position * 0 + slot + 1, outside)
    tl.atomic_xchg(violation + position * 0 + 1, position, outside)
    return active & ~outside


@_device
def bank(banked: tl.tensor, running: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Moves a running sum into `banked`. What the addition rounds off stays behind, so their sum loses nothing."""
    total = banked + running
    rest = running - (total - banked)
    return total, tl.where(tl.abs(rest) < float("inf"), rest, 0.0)


@_device
def share(
    begin: tl.tensor, stop: tl.tensor, step: tl.constexpr, part: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ends of one part of `range(begin, stop, step)`. The parts differ by at most one step."""
    count = (tl.maximum(stop - begin, 0) + step - 1) // step
    first = begin + (part * (count // parts) + tl.minimum(part, count % parts)) * step
    return first, tl.minimum(first + (count // parts + tl.where(part < count % parts, 1, 0)) * step, stop)


@_device
def places(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """Where each element of a tile lies in row-major order."""
    return tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@_device
def is_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Counts a program in. The last of `parts` may read all that the others stored before, and resets the counter.

    One thread does the atomic. The barrier puts the other threads' stores before its release, and Triton hands them the
    result across another, which puts their loads after its acquire.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == parts - 1
    tl.store(counter, 0, last)
    return last


@_device
def nibbles(packed: tl.tensor) -> tl.tensor:
    """Two quantised values for each byte of a row, the low half first."""
    return tl.reshape(tl.join(packed & 15, packed >> 4), [packed.shape[0], 2 * packed.shape[1]])


@_device
def picked(values: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For each of `wanted`, the one of a few float32 values that has this place, or 0.

    Each passes through a scalar. Triton would otherwise give their layout to all that is computed from the result.
    """
    bits = tl.zeros(wanted.shape, tl.int32)
    for place in tl.static_range(places.shape[0]):
        own = reduce_add(tl.where(places == place, values.to(tl.int32, bitcast=True), 0), 0)
        bits = tl.where(wanted == place, reduce_add(own, 0), bits)
    return bits.to(tl.float32, bitcast=True)


@_device
def repeated(x: tl.tensor, times: tl.constexpr) -> tl.tensor:
    """Each element of a row, so many times in turn."""
    spread = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], times])
    return tl.reshape(spread, [x.shape[0], x.shape[1] * times])


@_device
def decoded(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`(codes - zero) * scale` for uint8 values. Put in the low bits of 2**23, they become floats quickly."""
    raised = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
    return (raised - (zero + 8388608.0)) * scale


@_device
def sort_key(x: tl.tensor) -> tl.tensor:
    """An int32 or int64 that orders as `x` does. Both zeros are equal, and so are all NaNs, which are the greatest."""
    if x.dtype == tl.float64:
        bits = tl.abs(x).to(tl.int64, bitcast=True)
        key = tl.where(x != x, 0x7FFFFFFFFFFFFFFF, tl.where(x < 0, -bits, bits))
    elif x.dtype.is_floating():
        bits = tl.abs(x).to(tl.float32).to(tl.int32, bitcast=True)
        key = tl.where(x != x, 0x7FFFFFFF, tl.where(x < 0, -bits, bits))
    elif x.dtype == tl.uint64:
        key = (x ^ 0x8000000000000000).to(tl.int64, bitcast=True)
    elif x.dtype == tl.uint32:
        key = (x ^ 0x80000000).to(tl.int32, bitcast=True)
    elif x.dtype == tl.int64:
        key = x
    else:
        key = x.to(tl.int32)
    return key


@_device
def overlap(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The intersection over union of boxes that are given as (x1, y1, x2, y2)."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return tl.div_rn(width * height, areas - width * height)
