"""decoding, compiled by nox 0.1.2.

input  x: float32[1, 16]
input  last: float32[]
state  cache: float32[past, 8]
output y: float32[1, 8]
dim    past: 0 to 100
arena  cpu: 20.0 KiB
"""

import torch
import triton
import triton.language as tl
from nox import errors
from nox.runtime import storage
from nox.runtime import triton_math as nm

# Offsets in the arena on cpu, in bytes.
CACHE_AT = 0
COUNTERS_AT = 1792
MATMUL_AT = 5888
MATMUL_2_AT = 5888
PARTIALS_AT = 5888
LT_AT = 6144
PASSED_AT = 19712
DIMS_AT = 19968
MATMUL_1_AT = 20224

# Offsets in the weights on cpu, in bytes.
CONSTANT_AT = 0


@triton.jit
def copy_kernel(out0):
    """A program takes 8 elements."""
    i0 = tl.arange(0, 8)
    tl.store(out0 + i0, tl.full((), 0.0, tl.float32))


@triton.jit
def clear_passed_kernel(arena, out0_at):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    tl.store(out0, tl.full((), 0, tl.int64))


@triton.jit
def set_dims_kernel(arena, out0_at, in0_at, iteration_0, length_1):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int64))
    x = tl.load(in0)
    v = tl.cast(iteration_0, tl.int64)
    v_1 = tl.cast(length_1, tl.int64)
    tl.store(out0, (x == v).to(tl.int64))
    tl.store(out0 + 1, v)
    tl.store(out0 + 2, v)
    tl.store(out0 + 3, v_1)
    tl.store(out0 + 4, v_1)


@triton.jit
def cast_add_kernel(in0, arena, out0_at, dims_at, first_dim):
    """A program takes 16 elements."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float16))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    iteration_0 = tl.load(dims + first_dim).to(tl.int32)
    if tl.load(dims) == 0:
        return
    i0 = tl.arange(0, 16)
    x = tl.load(in0 + i0)
    v = (x + tl.cast(iteration_0, tl.float32)).to(tl.float16)
    tl.store(out0 + i0, v)


@triton.jit
def matmul_kernel(arena, weights, in0_at, in1_at, out0_at, dims_at):
    """A program takes 8 columns of one row, and its threads share K."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float16))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float16))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float16))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    if tl.load(dims) == 0:
        return
    n = tl.arange(0, 8)[:, None]
    sums = tl.zeros([8, 32], tl.float32)
    for start in range(0, 16, 32):
        k = start + tl.arange(0, 32)[None, :]
        k_inside = k < 16
        a = tl.load(in0 + k, k_inside, 0).to(tl.float32)
        b = tl.load(in1 + (n * 16 + k), k_inside, 0).to(tl.float32)
        sums = tl.fma(a, b, sums)
    sums = nm.reduce_add(sums, 1, keep_dims=True)
    tl.store(out0 + n, sums.to(tl.float16))


@triton.jit
def cast_kernel(arena, in0_at, out0_at, dims_at):
    """A program takes 8 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float16))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    if tl.load(dims) == 0:
        return
    i0 = tl.arange(0, 8)
    x = tl.load(in0 + i0)
    tl.store(out0 + i0, x.to(tl.float32))


@triton.jit
def cast_append_sum_mul_add_kernel(arena, in1, in0_at, out0_at, out1_at, dims_at, first_dim):
    """A program takes 1 row, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float16))
    out1 = (arena + out1_at).to(tl.pointer_type(tl.int8))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    iteration_0 = tl.load(dims + first_dim).to(tl.int32)
    length_1 = tl.load(dims + first_dim + 1).to(tl.int32)
    if tl.load(dims) == 0:
        return
    j0 = tl.arange(0, 8)
    x = tl.load(in0 + j0)
    total = nm.reduce_add(x, 0)
    v = total * 0.0 + tl.cast(iteration_0, tl.float32)
    x_1 = tl.load(in1)
    tl.store(out0 + (j0 + length_1 * 8), x.to(tl.float16))
    tl.store(out1, (v < x_1).to(tl.int8))


@triton.jit
def count_passed_kernel(arena, out0_at, in0_at, dims_at, first_dim):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int8))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    iteration_0 = tl.load(dims + first_dim).to(tl.int32)
    if tl.load(dims) == 0:
        return
    x = tl.load(in0) != 0
    v = tl.cast(iteration_0, tl.int64) + (x.to(tl.int64) == 1).to(tl.int64)
    tl.store(out0, v)


@triton.jit
def attention_cast_kernel(arena, out0, in0_at, in1_at, dims_at, partials_at, counters_at, first_dim):
    """A program takes 16 queries past 64 keys at a time, and rescales its sums as the peak rises."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float16))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float16))
    dims = (arena + dims_at).to(tl.pointer_type(tl.int64))
    partials = (arena + partials_at).to(tl.pointer_type(tl.float32))
    counters = (arena + counters_at).to(tl.pointer_type(tl.int32))
    length_1 = tl.load(dims + first_dim).to(tl.int32)
    if (
        (tl.load(dims) == 0) | (tl.program_id(0) >= tl.maximum((length_1 + 1) // 8 * tl.cast(length_1 >= 64, tl.int32),
        1))
    ):
        return
    parts = tl.maximum((length_1 + 1) // 8 * tl.cast(length_1 >= 64, tl.int32), 1)
    group = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    m = tl.arange(0, 16)[:, None]
    m_inside = m < 1
    d = tl.arange(0, 16)[None, :]
    d_inside = d < 8
    d_down = tl.arange(0, 16)[:, None]
    d_down_inside = d_down < 8
    e = tl.arange(0, 16)[None, :]
    e_inside = e < 8
    q = tl.load(tl.broadcast_to(in0 + d, [16, 16]), m_inside & d_inside, 0)
    peak = tl.full([16, 1], float("-inf"), tl.float32)
    total = tl.zeros([16, 1], tl.float32)
    sums = tl.zeros([16, 16], tl.float32)
    part_begin, part_stop = nm.share(0, length_1 + 1, 8, part, parts)
    for start in range(part_begin, part_stop, 64):
        n = start + tl.arange(0, 64)[None, :]
        n_inside = n < part_stop
        n_down = start + tl.arange(0, 64)[:, None]
        n_down_inside = n_down < part_stop
        k = tl.load(in1 + (d_down + n * 8), d_down_inside & n_inside, 0)
        scores = nm.dot(q, k)
        scores = tl.where(n_inside, scores, float("-inf"))
        higher = nm.maximum(peak, nm.reduce_max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # while every key so far is masked
        powers = nm.flushed_exp2((scores - shift) * 0.5100697)
        fading = tl.exp2((peak - shift) * 0.5100697)
        peak = higher
        total = nm.fma(total, fading, nm.reduce_add(powers, 1, keep_dims=True))
        v = tl.load(in1 + (e + n_down * 8), n_down_inside & e_inside, 0)
        sums = nm.dot(powers.to(tl.float16), v, sums * fading)
    is_last = parts == 1
    if parts > 1:
        tl.store(partials + ((group * parts + part) * 288 + nm.places(16, 1)), peak, m_inside)
        tl.store(partials + ((group * parts + part) * 288 + 16 + nm.places(16, 1)), total, m_inside)
        tl.store(partials + ((group * parts + part) * 288 + 32 + nm.places(16, 16)), sums, m_inside)
        is_last = nm.is_last(counters + group, parts)
        if is_last:
            peak = tl.load(partials + ((group * parts) * 288 + nm.places(16, 1)), m_inside, 0, cache_modifier=".cg")
            total = tl.load(
                partials + ((group * parts) * 288 + 16 + nm.places(16, 1)), m_inside, 0, cache_modifier=".cg"
            )
            sums = tl.load(
                partials + ((group * parts) * 288 + 32 + nm.places(16, 16)), m_inside, 0, cache_modifier=".cg"
            )
            for other_part in tl.range(1, parts, loop_unroll_factor=4):
                other_peak = tl.load(
                    partials + ((group * parts + other_part) * 288 + nm.places(16, 1)), m_inside, 0,
                    cache_modifier=".cg"
                )
                other_total = tl.load(
                    partials + ((group * parts + other_part) * 288 + 16 + nm.places(16, 1)), m_inside, 0,
                    cache_modifier=".cg"
                )
                other_sums = tl.load(
                    partials + ((group * parts + other_part) * 288 + 32 + nm.places(16, 16)), m_inside, 0,
                    cache_modifier=".cg"
                )
                higher = nm.maximum(peak, other_peak)
                shift = tl.where(higher == float("-inf"), 0.0, higher)
                fading, other_fading = tl.exp2((peak - shift) * 0.5100697), tl.exp2((other_peak - shift) * 0.5100697)
                peak = higher
                total = nm.fma(total, fading, other_total * other_fading)
                sums = nm.fma(sums, fading, other_sums * other_fading)
    if is_last:
        result = sums * tl.div_rn(1.0, total)
        tl.store(tl.broadcast_to(out0 + e, [16, 16]), result, m_inside & e_inside)


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    device = code['cpu'].using(arenas, weights)
    copy = device.launcher(copy_kernel)
    clear_passed = device.launcher(clear_passed_kernel)
    arena = arenas['cpu']
    set_dims = device.launcher(set_dims_kernel)
    cast_add = device.launcher(cast_add_kernel)
    matmul = device.launcher(matmul_kernel)
    blob = weights['cpu']
    cast = device.launcher(cast_kernel)
    cast_append_sum_mul_add = device.launcher(cast_append_sum_mul_add_kernel)
    count_passed = device.launcher(count_passed_kernel)
    attention_cast = device.launcher(attention_cast_kernel)
    passed = storage.integers(arena[PASSED_AT:][:8], torch.int64)

    def steps_programs(iteration_0, length_1):
        """The grids of `steps` that vary, by which a GPU picks its graph. The two must agree."""
        return (
            max((length_1 + 1) // 8 * int(length_1 >= 64), 1),
        )

    @device.replayed(steps_programs, [0], range(0, 101))
    def steps(iteration_0, length_1, x, last, y):
        set_dims((1,), arena, DIMS_AT, PASSED_AT, iteration_0, length_1)
        # add, matmul
        cast_add((1,), x, arena, MATMUL_AT, DIMS_AT, 1)
        # matmul
        matmul((1,), arena, blob, MATMUL_AT, CONSTANT_AT, MATMUL_1_AT, DIMS_AT)
        # matmul
        cast((1,), arena, MATMUL_1_AT, MATMUL_2_AT, DIMS_AT)
        # matmul, cat, 4 more, lt
        cast_append_sum_mul_add((1,), arena, last, MATMUL_2_AT, CACHE_AT, LT_AT, DIMS_AT, 2)
        count_passed((1,), arena, PASSED_AT, LT_AT, DIMS_AT, 1)
        # scaled_dot_product_attention
        attention_cast(
            (max((length_1 + 1) // 8 * int(length_1 >= 64), 1),), arena, y, MATMUL_1_AT, CACHE_AT, DIMS_AT, PARTIALS_AT,
            COUNTERS_AT, 4
        )

    def forward(x, last, past, new_output):
        launches = 2
        y = new_output(0, (1, 8))
        length_1, running_2 = past, 1
        first_0 = 0
        # zeros
        copy((1,), y)
        clear_passed((1,), arena, PASSED_AT)
        # loop
        for round_0 in range(20):
            if not (running_2 != 0 and first_0 <= 19):
                break
            ahead_0 = min(20 - first_0, min(max(first_0, 8), 16))
            iteration_0, fits_0, length_1_kept, running_2_kept = first_0, 1, length_1, running_2
            fits_0 = int(length_1 <= 99)
            # launch ahead
            for offset_0 in range(ahead_0):
                if not (fits_0 != 0 and running_2 != 0):
                    break
                launches += 7
                steps(iteration_0, length_1, x, last, y)
                holds_3 = 1
                length_1, running_2 = length_1 + 1, holds_3
                if running_2 != 0 and ahead_0 >= offset_0 + 2:
                    iteration_0 = first_0 + offset_0 + 1
                    fits_0 = int(length_1 <= 99)
            passed_0 = passed[0]
            length_1, running_2 = length_1_kept, running_2_kept
            # follow the iterations that ran
            for offset_0 in range(ahead_0):
                if not running_2 != 0:
                    break
                iteration_0 = first_0 + offset_0
                if not length_1 <= 99:
                    raise errors.DomainError(
                        f"the state 'cache' reaches {length_1 + 1} on axis 0, but "
                        f"the domain allows past only from 0 to 100; call reset_state, "
                        f"or compile with a wider domain"
                    )
                holds_3 = int(first_0 + offset_0 < passed_0)
                length_1, running_2 = length_1 + 1, holds_3
            first_0 = ahead_0 + first_0
        return (y,), ((length_1, 8),), launches

    return {None: forward}
