"""decoder, compiled by nox 0.1.2.

input  chunk: int64[batch, chunk]
input  token: int64[batch]
input  uniforms: float64[count, batch]
input  is_finished: bool[batch]
input  seen: bool[batch, 16]
input  is_end: bool[16]
input  pad: int64[]
input  mask: int64[batch, 12]
input  positions: int64[batch, 12]
input  bias: float32[16]
input  settings: float32[4]
input  candidates: int64[]
state  cache.0.keys: float32[batch, 1, length, 4]
state  cache.0.values: float32[batch, 1, length, 4]
output tokens: int64[batch, count_9]
output logits: float32[batch, 16]
dim    batch: 1 to 2
dim    chunk: 0 to 12
dim    length: 0 to 12
dim    count: 0 to 12
arena  cpu: 4.2 KiB
"""

import torch
import triton
import triton.language as tl
from nox import errors
from nox.runtime import storage
from nox.runtime import triton_math as nm
from nox.runtime.faults import Faults

# Offsets in the arena on cpu, in bytes.
CACHE_0_KEYS_AT = 0
CACHE_0_VALUES_AT = 512
FAULTS_AT = 1024
ADDMM_AT = 1280
ADDMM_1_AT = 1280
SPECIAL_CHEBYSHEV_POLYNOMIAL_T_AT = 1280
LAYER_NORM_3_AT = 1280
SCALED_DOT_PRODUCT_ATTENTION_1_AT = 1280
TANH_1_AT = 1280
ADDMM_3_1_AT = 1280
GT_AT = 1280
CLAMP_AT = 1280
SCRATCH_AT = 1280
CAST_1_AT = 1280
CUMSUM_1_AT = 1280
CAST_4_AT = 1280
ADD_1_AT = 1536
CUMSUM_AT = 1536
MUL_2_AT = 1536
TANH_AT = 1792
ADDMM_4_AT = 1792
ADDMM_1_1_AT = 1792
SPECIAL_CHEBYSHEV_POLYNOMIAL_T_1_AT = 1792
LT_1_AT = 2304
LAYER_NORM_AT = 2560
SCALED_DOT_PRODUCT_ATTENTION_AT = 2560
DECODE_AT = 2560
DECODE_1_AT = 2816
ADD_AT = 3072
DECODE_2_AT = 3072
ADD_2_AT = 3328
CUMSUM_2_AT = 3328
BITWISE_NOT_AT = 3328
IF_AT = 3584
TOPK_AT = 3840
DECODE_4_AT = 4096

# Offsets in the weights on cpu, in bytes.
TRANSFORMER_WTE_WEIGHT_AT = 0
TRANSFORMER_WPE_WEIGHT_AT = 256
TRANSFORMER_H_0_LN_1_WEIGHT_AT = 512
TRANSFORMER_H_0_LN_1_BIAS_AT = 768
TRANSFORMER_H_0_LN_1_BIAS_1_AT = 768
TRANSFORMER_H_0_ATTN_C_ATTN_WEIGHT_AT = 1024
TRANSFORMER_H_0_ATTN_C_ATTN_BIAS_AT = 1280
TRANSFORMER_H_0_ATTN_C_PROJ_WEIGHT_AT = 1536
TRANSFORMER_H_0_MLP_C_FC_WEIGHT_AT = 1792
TRANSFORMER_H_0_MLP_C_PROJ_WEIGHT_AT = 2048
LM_HEAD_WEIGHT_AT = 2304
CONSTANT_AT = 2560


@triton.jit
def gather_add_sum_div_kernel(
    weights, in4, in5, arena, in0_at, in1_at, in2_at, in3_at, out0_at, out1_at, faults_at, batch, chunk, d0,
    first_fault, length
):
    """A program takes 32 rows, whole and in registers."""
    in0 = (weights + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    in3 = (weights + in3_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    out1 = (arena + out1_at).to(tl.pointer_type(tl.float32))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    i = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    i_inside = i < batch * d0
    i0 = i // d0
    i1 = i % d0
    j0 = tl.arange(0, 4)[None, :]
    x = tl.load(in4 + (i0 * 12 + i1 + length), i_inside)
    v = (0 <= x) & (x < 12)
    t0 = tl.where(v, x, 0).to(tl.int32)
    x_1 = tl.load(in5 + (i0 * chunk + i1), i_inside)
    v_1 = (0 <= x_1) & (x_1 < 16)
    t1 = tl.where(v_1, x_1, 0).to(tl.int32)
    x_2 = tl.load(in0 + (j0 + t1 * 4), i_inside)
    x_3 = tl.load(in1 + (j0 + t0 * 4), i_inside)
    v_2 = x_2 + x_3
    total = nm.reduce_add(v_2, 1, keep_dims=True)
    v_3 = v_2 - tl.div_rn(total, 4.0)
    total_1 = nm.reduce_add(v_3 * v_3, 1, keep_dims=True)
    v_4 = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total_1, 4.0) + 1e-05))
    x_4 = tl.load(in2 + j0)
    x_5 = tl.load(in3 + j0)
    v_5 = tl.minimum(x, tl.full((), 9223372036854775806, tl.int64))
    v_6 = tl.minimum(x_1, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0 + (i * 4 + j0), v_3 * v_4 * x_4 + x_5, i_inside)
    tl.store(out1 + (i * 4 + j0), v_2, i_inside)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [32, 1]), tl.where(x < 0, x, v_5 + 1), i_inside & (~v), sem="relaxed"
    )
    tl.atomic_xchg(
        tl.broadcast_to(faults + (first_fault + 1), [32, 1]), tl.where(x_1 < 0, x_1, v_6 + 1), i_inside & (~v_1),
        sem="relaxed"
    )


@triton.jit
def matmul_add_kernel(arena, weights, in0_at, in1_at, in2_at, out0_at, batch, d0):
    """A program multiplies a tile of 32 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    m_inside = m < batch * d0
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 12
    sums = tl.zeros([32, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 12), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    x = tl.load(in2 + n, n_inside)
    tl.store(out0 + (m * 12 + n), sums + x, m_inside & n_inside)


@triton.jit
def append_kernel(arena, in0_at, out0_at, batch, d0, length):
    """A program takes 128 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    i_inside = i < batch * d0 * 4
    i0 = i // (batch * 4)
    i1 = i // 4 % batch
    i2 = i % 4
    x = tl.load(in0 + (i1 * d0 * 12 + i0 * 12 + i2 + 4), i_inside)
    tl.store(out0 + (batch * length * 4 + i), x, i_inside)


@triton.jit
def append_kernel_1(arena, in0_at, out0_at, batch, d0, length):
    """A program takes 128 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    i_inside = i < batch * d0 * 4
    i0 = i // (batch * 4)
    i1 = i // 4 % batch
    i2 = i % 4
    x = tl.load(in0 + (i1 * d0 * 12 + i0 * 12 + i2 + 8), i_inside)
    tl.store(out0 + (batch * length * 4 + i), x, i_inside)


@triton.jit
def attention_cast_iota_add_kernel(arena, in3, in0_at, in1_at, in2_at, out0_at, batch, d0, length):
    """A program takes 16 queries past 32 keys at a time, and rescales its sums as the peak rises."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    program = tl.program_id(0)
    b0 = program // ((d0 + 15) // 16)
    m = program % ((d0 + 15) // 16) * 16 + tl.arange(0, 16)[:, None]
    m_inside = m < d0
    d = tl.arange(0, 16)[None, :]
    d_inside = d < 4
    d_down = tl.arange(0, 16)[:, None]
    d_down_inside = d_down < 4
    e = tl.arange(0, 16)[None, :]
    e_inside = e < 4
    q = tl.load(in0 + (b0 * d0 * 12 + d + m * 12), m_inside & d_inside, 0)
    peak = tl.full([16, 1], float("-inf"), tl.float32)
    total = tl.zeros([16, 1], tl.float32)
    sums = tl.zeros([16, 16], tl.float32)
    end = tl.minimum(tl.max(m + length + 1), d0 + length)  # the mask hides all later keys
    for start in range(0, end, 32):
        n = start + tl.arange(0, 32)[None, :]
        n_inside = n < d0 + length
        n_down = start + tl.arange(0, 32)[:, None]
        n_down_inside = n_down < d0 + length
        k = tl.load(in1 + (n * batch * 4 + d_down + b0 * 4), d_down_inside & n_inside, 0)
        scores = nm.dot(q, k, input_precision="tf32x3")
        x = tl.load(in3 + (b0 * 12 + n), n_inside)
        v_1 = tl.where((n - m < length + 1) & (x != 0), scores * 0.5, float("-inf"))
        scores = tl.where(n_inside, v_1, float("-inf"))
        higher = nm.maximum(peak, nm.reduce_max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # while every key so far is masked
        powers = tl.exp(scores - shift)
        fading = tl.exp(peak - shift)
        peak = higher
        total = total * fading + nm.reduce_add(powers, 1, keep_dims=True)
        v = tl.load(in2 + (n_down * batch * 4 + b0 * 4 + e), n_down_inside & e_inside, 0)
        sums = nm.dot(powers, v, sums * fading, input_precision="tf32x3")
    result = sums * tl.where(total == 0.0, 1.0, tl.div_rn(1.0, total))  # weights of 0 still pass on a value's NaN
    tl.store(out0 + (b0 * d0 * 4 + m * 4 + e), result, m_inside & e_inside)


@triton.jit
def matmul_kernel(arena, weights, in0_at, in1_at, out0_at, batch, d0):
    """A program multiplies a tile of 32 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    m_inside = m < batch * d0
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 4
    sums = tl.zeros([32, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 4), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    tl.store(out0 + (m * 4 + n), sums, m_inside & n_inside)


@triton.jit
def add_sum_div_sub_kernel(arena, weights, in0_at, in1_at, in2_at, in3_at, in4_at, out0_at, batch, d0):
    """A program takes 32 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.float32))
    in3 = (weights + in3_at).to(tl.pointer_type(tl.float32))
    in4 = (weights + in4_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i0 = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    i0_inside = i0 < batch * d0
    j0 = tl.arange(0, 4)[None, :]
    x = tl.load(in0 + (i0 * 4 + j0), i0_inside)
    x_1 = tl.load(in1 + j0)
    x_2 = tl.load(in2 + (i0 * 4 + j0), i0_inside)
    v = x + x_1 + x_2
    total = nm.reduce_add(v, 1, keep_dims=True)
    v_1 = v - tl.div_rn(total, 4.0)
    total_1 = nm.reduce_add(v_1 * v_1, 1, keep_dims=True)
    v_2 = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total_1, 4.0) + 1e-05))
    x_3 = tl.load(in3 + j0)
    x_4 = tl.load(in4 + j0)
    tl.store(out0 + (i0 * 4 + j0), v_1 * v_2 * x_3 + x_4, i0_inside)


@triton.jit
def matmul_add_tanh_kernel(arena, weights, in0_at, in1_at, in2_at, out0_at, batch, d0):
    """A program multiplies a tile of 32 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    m_inside = m < batch * d0
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 4
    sums = tl.zeros([32, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 4), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    x = tl.load(in2 + n, n_inside)
    tl.store(out0 + (m * 4 + n), nm.tanh(sums + x), m_inside & n_inside)


@triton.jit
def lt_kernel(in0, arena, out0_at):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    x = tl.load(in0)
    tl.store(out0, (x < 0).to(tl.int8))


@triton.jit
def copy_kernel(in0, arena, out0_at, batch):
    """A program takes 2 elements."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)
    i0_inside = i0 < batch
    i_group = i0 // 2 * 2
    x = nm.load(in0 + i0, i0_inside, i_group + 2 <= batch)
    nm.store(out0 + i0, x, i0_inside, i_group + 2 <= batch)


@triton.jit
def copy_kernel_1(in0, arena, out0_at, batch):
    """A program takes 2 elements."""
    in0 = in0.to(tl.pointer_type(tl.int8))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)
    i0_inside = i0 < batch
    x = tl.load(in0 + i0, i0_inside) != 0
    tl.store(out0 + i0, x.to(tl.int8), i0_inside)


@triton.jit
def copy_kernel_2(in0, arena, out0_at, batch):
    """A program takes 32 elements."""
    in0 = in0.to(tl.pointer_type(tl.int8))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    i0 = tl.program_id(0) * 32 + tl.arange(0, 32)
    i0_inside = i0 < batch * 16
    x = tl.load(in0 + i0, i0_inside) != 0
    tl.store(out0 + i0, x.to(tl.int8), i0_inside)


@triton.jit
def copy_kernel_3(out0, batch):
    """A program takes 32 elements."""
    i0 = tl.program_id(0) * 32 + tl.arange(0, 32)
    i0_inside = i0 < batch * 16
    tl.store(out0 + i0, tl.full((), 0.0, tl.float32), i0_inside)


@triton.jit
def gather_add_sum_div_kernel_1(
    weights, in4, arena, in0_at, in1_at, in2_at, in3_at, in5_at, out0_at, out1_at, faults_at, batch, first_fault,
    length_2
):
    """A program takes 2 rows, whole and in registers."""
    in0 = (weights + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    in3 = (weights + in3_at).to(tl.pointer_type(tl.float32))
    in5 = (arena + in5_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    out1 = (arena + out1_at).to(tl.pointer_type(tl.float32))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 4)[None, :]
    x = tl.load(in4 + (i0 * 12 + length_2), i0_inside)
    v = (0 <= x) & (x < 12)
    t0 = tl.where(v, x, 0).to(tl.int32)
    x_1 = tl.load(in5 + i0, i0_inside)
    v_1 = (0 <= x_1) & (x_1 < 16)
    t1 = tl.where(v_1, x_1, 0).to(tl.int32)
    x_2 = tl.load(in0 + (j0 + t1 * 4), i0_inside)
    x_3 = tl.load(in1 + (j0 + t0 * 4), i0_inside)
    v_2 = x_2 + x_3
    total = nm.reduce_add(v_2, 1, keep_dims=True)
    v_3 = v_2 - tl.div_rn(total, 4.0)
    total_1 = nm.reduce_add(v_3 * v_3, 1, keep_dims=True)
    v_4 = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total_1, 4.0) + 1e-05))
    x_4 = tl.load(in2 + j0)
    x_5 = tl.load(in3 + j0)
    v_5 = tl.minimum(x, tl.full((), 9223372036854775806, tl.int64))
    v_6 = tl.minimum(x_1, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0 + (i0 * 4 + j0), v_3 * v_4 * x_4 + x_5, i0_inside)
    tl.store(out1 + (i0 * 4 + j0), v_2, i0_inside)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [2, 1]), tl.where(x < 0, x, v_5 + 1), i0_inside & (~v), sem="relaxed"
    )
    tl.atomic_xchg(
        tl.broadcast_to(faults + (first_fault + 1), [2, 1]), tl.where(x_1 < 0, x_1, v_6 + 1), i0_inside & (~v_1),
        sem="relaxed"
    )


@triton.jit
def matmul_add_kernel_1(arena, weights, in0_at, in1_at, in2_at, out0_at, batch):
    """A program multiplies a tile of 16 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    m_inside = m < batch
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 12
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 12), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    x = tl.load(in2 + n, n_inside)
    tl.store(out0 + (m * 12 + n), sums + x, m_inside & n_inside)


@triton.jit
def append_kernel_2(arena, in0_at, out0_at, batch, length_2):
    """A program takes 8 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    i_inside = i < batch * 4
    i0 = i // 4
    i1 = i % 4
    x = tl.load(in0 + (i0 * 12 + i1 + 4), i_inside)
    tl.store(out0 + (batch * length_2 * 4 + i), x, i_inside)


@triton.jit
def append_kernel_3(arena, in0_at, out0_at, batch, length_2):
    """A program takes 8 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    i_inside = i < batch * 4
    i0 = i // 4
    i1 = i % 4
    x = tl.load(in0 + (i0 * 12 + i1 + 8), i_inside)
    tl.store(out0 + (batch * length_2 * 4 + i), x, i_inside)


@triton.jit
def attention_cast_iota_le_kernel(arena, in3, in0_at, in1_at, in2_at, out0_at, batch, length_2):
    """A program takes 16 queries past 16 keys at a time, and rescales its sums as the peak rises."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    b0 = tl.program_id(0)
    m = tl.arange(0, 16)[:, None]
    m_inside = m < 1
    d = tl.arange(0, 16)[None, :]
    d_inside = d < 4
    d_down = tl.arange(0, 16)[:, None]
    d_down_inside = d_down < 4
    e = tl.arange(0, 16)[None, :]
    e_inside = e < 4
    q = tl.load(tl.broadcast_to(in0 + (d + b0 * 12), [16, 16]), m_inside & d_inside, 0)
    peak = tl.full([16, 1], float("-inf"), tl.float32)
    total = tl.zeros([16, 1], tl.float32)
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(0, length_2 + 1, 16):
        n = start + tl.arange(0, 16)[None, :]
        n_inside = n < length_2 + 1
        n_down = start + tl.arange(0, 16)[:, None]
        n_down_inside = n_down < length_2 + 1
        k = tl.load(in1 + (n * batch * 4 + d_down + b0 * 4), d_down_inside & n_inside, 0)
        scores = nm.dot(q, k, input_precision="tf32x3")
        x = tl.load(in3 + (b0 * 12 + n), n_inside)
        v_1 = tl.where(tl.full((), 1, tl.int1) & (x != 0), scores * 0.5, float("-inf"))
        scores = tl.where(n_inside, v_1, float("-inf"))
        higher = nm.maximum(peak, nm.reduce_max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # while every key so far is masked
        powers = tl.exp(scores - shift)
        fading = tl.exp(peak - shift)
        peak = higher
        total = total * fading + nm.reduce_add(powers, 1, keep_dims=True)
        v = tl.load(in2 + (n_down * batch * 4 + b0 * 4 + e), n_down_inside & e_inside, 0)
        sums = nm.dot(powers, v, sums * fading, input_precision="tf32x3")
    result = sums * tl.where(total == 0.0, 1.0, tl.div_rn(1.0, total))  # weights of 0 still pass on a value's NaN
    tl.store(tl.broadcast_to(out0 + (b0 * 4 + e), [16, 16]), result, m_inside & e_inside)


@triton.jit
def matmul_kernel_1(arena, weights, in0_at, in1_at, out0_at, batch):
    """A program multiplies a tile of 16 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    m_inside = m < batch
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 4
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 4), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    tl.store(out0 + (m * 4 + n), sums, m_inside & n_inside)


@triton.jit
def add_sum_div_sub_kernel_1(arena, weights, in0_at, in1_at, in2_at, in3_at, in4_at, out0_at, out1_at, batch):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.float32))
    in3 = (weights + in3_at).to(tl.pointer_type(tl.float32))
    in4 = (weights + in4_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    out1 = (arena + out1_at).to(tl.pointer_type(tl.float32))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 4)[None, :]
    x = tl.load(in0 + (i0 * 4 + j0), i0_inside)
    x_1 = tl.load(in1 + j0)
    x_2 = tl.load(in2 + (i0 * 4 + j0), i0_inside)
    v = x + x_1 + x_2
    total = nm.reduce_add(v, 1, keep_dims=True)
    v_1 = v - tl.div_rn(total, 4.0)
    total_1 = nm.reduce_add(v_1 * v_1, 1, keep_dims=True)
    v_2 = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total_1, 4.0) + 1e-05))
    x_3 = tl.load(in3 + j0)
    x_4 = tl.load(in4 + j0)
    tl.store(out0 + (i0 * 4 + j0), v_1 * v_2 * x_3 + x_4, i0_inside)
    tl.store(out1 + (i0 * 4 + j0), v, i0_inside)


@triton.jit
def matmul_add_tanh_kernel_1(arena, weights, in0_at, in1_at, in2_at, out0_at, batch):
    """A program multiplies a tile of 16 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (weights + in2_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    m_inside = m < batch
    n = tl.arange(0, 16)[None, :]
    n_inside = n < 4
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 4), k_down_inside & n_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    x = tl.load(in2 + n, n_inside)
    tl.store(out0 + (m * 4 + n), nm.tanh(sums + x), m_inside & n_inside)


@triton.jit
def add_sum_div_sub_kernel_2(arena, weights, in0_at, in1_at, in2_at, in3_at, in4_at, out0_at, batch):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.float32))
    in3 = (weights + in3_at).to(tl.pointer_type(tl.float32))
    in4 = (weights + in4_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 4)[None, :]
    x = tl.load(in2 + (i0 * 4 + j0), i0_inside)
    x_1 = tl.load(in0 + (i0 * 4 + j0), i0_inside)
    x_2 = tl.load(in1 + j0)
    v = x + (x_1 + x_2)
    total = nm.reduce_add(v, 1, keep_dims=True)
    v_1 = v - tl.div_rn(total, 4.0)
    total_1 = nm.reduce_add(v_1 * v_1, 1, keep_dims=True)
    v_2 = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total_1, 4.0) + 1e-05))
    x_3 = tl.load(in3 + j0)
    x_4 = tl.load(in4 + j0)
    tl.store(out0 + (i0 * 4 + j0), v_1 * v_2 * x_3 + x_4, i0_inside)


@triton.jit
def matmul_kernel_2(arena, weights, out0, in0_at, in1_at, batch):
    """A program multiplies a tile of 16 by 16."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.float32))
    m = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    m_inside = m < batch
    n = tl.arange(0, 16)[None, :]
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(0, 4, 16):
        k_across = start + tl.arange(0, 16)[None, :]
        k_across_inside = k_across < 4
        a = tl.load(in0 + (m * 4 + k_across), m_inside & k_across_inside, 0)
        k_down = start + tl.arange(0, 16)[:, None]
        k_down_inside = k_down < 4
        b = tl.load(in1 + (n + k_down * 16), k_down_inside, 0)
        sums = nm.dot(a, b, sums, input_precision="tf32x3")
    tl.store(out0 + (m * 16 + n), sums, m_inside)


@triton.jit
def lt_mul_div_where_kernel(in0, in1, arena, in3, in2_at, out0_at, batch):
    """A program takes 32 elements."""
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int8))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    i_inside = i < batch * 16
    i1 = i % 16
    x = tl.load(in2 + i, i_inside) != 0
    x_1 = tl.load(in0 + i, i_inside)
    x_2 = tl.load(in1)
    v = tl.where(x_1 < 0.0, x_1 * x_2, tl.div_rn(x_1, x_2))
    x_3 = tl.load(in3 + i1, i_inside)
    tl.store(out0 + i, tl.where(x, v, x_1) + x_3, i_inside)


@triton.jit
def amax_eq_ne_or_kernel(arena, weights, in0_at, in1_at, out0_at, batch):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (weights + in1_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    x = tl.load(in0 + (i0 * 16 + j0), i0_inside)
    peak = nm.reduce_max(x, 1, keep_dims=True)
    x_1 = tl.load(in1 + j0)
    least = nm.reduce_min(tl.where((x == peak) | (x != x), x_1, 16), 1, keep_dims=True)
    tl.store(out0 + i0, least, i0_inside)


@triton.jit
def lt_kernel_1(in0, arena, out0_at):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    x = tl.load(in0)
    tl.store(out0, (0 < x).to(tl.int8))


@triton.jit
def max_min_kernel(in0, arena, out0_at):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    x = tl.load(in0)
    tl.store(out0, tl.minimum(tl.maximum(x, 1), 16))


@triton.jit
def argsort_kernel(arena, in0_at, out0_at, scratch_at, batch):
    """A stable merge sort: each element finds its place in the merged run by a binary search of the other."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    scratch = (arena + scratch_at).to(tl.pointer_type(tl.int64))
    row = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    row_inside = row < batch
    # A row has two copies of its keys, each followed by the positions that they came from.
    source = row * 64
    target = row * 64 + 32
    for start in range(0, 16, 16):
        i = start + tl.arange(0, 16)[None, :]
        key = ~nm.sort_key(tl.load(in0 + (row * 16 + i), row_inside))
        tl.store(scratch + (source + i), key, row_inside)
        tl.store(scratch + (source + i + 16), i, row_inside)
    width = 1  # of the runs that are sorted
    while width < 16:
        tl.debug_barrier()
        for start in range(0, 16, 16):
            i = start + tl.arange(0, 16)[None, :]
            key = tl.load(scratch + (source + i), row_inside)
            origin = tl.load(scratch + (source + i + 16), row_inside)
            other = (i ^ width) & -width  # where the run to merge with begins
            size = tl.minimum(16 - other, width)
            ahead = tl.zeros([2, 16], tl.int32)  # how many of its elements come first
            stride = width
            while stride > 0:
                probe = row_inside & (ahead + stride <= size)
                rival = tl.load(scratch + (source + other + ahead + stride - 1), probe)
                precedes = (rival < key) | ((rival == key) & (other < i))
                ahead += tl.where(probe & precedes, stride, 0)
                stride //= 2
            place = (i & ~width) + ahead
            tl.store(scratch + (target + place), key, row_inside)
            tl.store(scratch + (target + place + 16), origin, row_inside)
        source, target = target, source
        width += tl.minimum(width, 16 - width)  # doubles, but cannot overflow
    tl.debug_barrier()
    for start in range(0, 16, 16):
        i = start + tl.arange(0, 16)[None, :]
        order = tl.load(scratch + (source + i + 16), row_inside)
        tl.store(out0 + (row * 16 + i), order, row_inside)


@triton.jit
def gather_amax_sub_div_kernel(arena, in1, in0_at, in2_at, out0_at, faults_at, batch, d0, d1, first_fault):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    j0_inside = j0 < d0
    j_group = j0 // 4 * 4
    x = nm.load(in2 + (i0 * 16 + j0), i0_inside & j0_inside, i0_inside & (j_group + 4 <= d0))
    v = x < 0
    v_1 = tl.where(v, x + 16, x)
    v_2 = (0 <= v_1) & (v_1 < 16)
    t0 = tl.where(v_2, v_1, 0).to(tl.int32)
    x_1 = tl.load(in0 + (i0 * 16 + t0), i0_inside & j0_inside)
    peak = nm.reduce_max(tl.where(j0_inside, x_1, float("-inf")), 1, keep_dims=True)
    x_2 = tl.load(in1 + 1)
    v_3 = nm.exp(tl.div_rn(x_1 - peak, x_2)).to(tl.float64)
    v_4 = tl.minimum(x, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0 + (i0 * d0 + j0), v_3, i0_inside & j0_inside)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [2, 16]), tl.where(v, x, v_4 + 1),
        i0_inside & j0_inside & ((~v_2) & (d1 != 0)), sem="relaxed"
    )


@triton.jit
def scan_kernel(arena, in0_at, out0_at, batch, d0):
    """A program runs along its rows, 16 elements at a time."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    row = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    row_inside = row < batch
    for start in range(0, d0, 16):
        i = start + tl.arange(0, 16)[None, :]
        i_inside = i < d0
        terms = tl.load(in0 + (row * d0 + i), row_inside & i_inside)
        running = tl.cumsum(terms, 1)
        tl.store(out0 + (row * d0 + i), running, row_inside & i_inside)


@triton.jit
def sub_sum_cast_mul_kernel(arena, in2, in0_at, in1_at, out0_at, batch, d0):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    j0_inside = j0 < d0
    x = tl.load(in1 + (i0 * d0 + j0), i0_inside & j0_inside)
    total = nm.reduce_add(tl.where(j0_inside, x, tl.full((), 0.0, tl.float64)), 1, keep_dims=True)
    x_1 = tl.load(in2 + 3)
    x_2 = tl.load(in0 + (i0 * d0 + j0), i0_inside & j0_inside)
    x_3 = tl.load(in2 + 2)
    v = (x_2 - x < total * x_3.to(tl.float64)) | (j0 == 0)
    v_1 = tl.where(v, x, tl.full((), 0.0, tl.float64))
    v_2 = tl.where(x_1.to(tl.float64) <= v_1, v_1, tl.full((), 0.0, tl.float64))
    tl.store(out0 + (i0 * d0 + j0), v_2, i0_inside & j0_inside)


@triton.jit
def mul_kernel(arena, in1, in0_at, out0_at, batch, d0, d1, iteration_1):
    """A program takes 32 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    i_inside = i < (d1 - d0) * batch
    i_group = i // 2 * 2
    i0 = i // tl.maximum(d1 - d0, 1)
    i1 = i % tl.maximum(d1 - d0, 1)
    x = tl.load(in0 + (i0 * d1 + i1 + d0), i_inside)
    x_1 = tl.load(in1 + (batch * iteration_1 + i0), i_inside)
    nm.store(out0 + i, x * x_1, i_inside, i_group + 2 <= (d1 - d0) * batch)


@triton.jit
def le_cast_sum_min_kernel(arena, in0_at, in1_at, in2_at, out0_at, faults_at, batch, d0, d1, d2, d3, d4, first_fault):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float64))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    j0_inside = j0 < d0 * d1 * d2
    x = tl.load(in0 + (i0 * d2 + j0 * d3), i0_inside & j0_inside)
    x_1 = tl.load(in1 + (d2 - d4) * i0, i0_inside & (d0 != 0))
    total = nm.reduce_add(tl.where(j0_inside, (x <= x_1).to(tl.int64), 0), 1, keep_dims=True)
    v = tl.minimum(total, tl.cast(d2 - 1, tl.int64))
    v_1 = v < 0
    v_2 = tl.cast(d2, tl.int64)
    v_3 = tl.where(v_1, v + v_2, v)
    v_4 = (0 <= v_3) & (v_3 < v_2)
    t0 = tl.where(v_4, v_3, 0).to(tl.int32)
    x_2 = tl.load(in2 + (i0 * 16 + t0), i0_inside & (d1 != 0))
    v_5 = tl.minimum(v, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0 + i0, x_2, i0_inside)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [2, 1]), tl.where(v_1, v, v_5 + 1),
        i0_inside & ((~v_4) & tl.full((), 1, tl.int1)), sem="relaxed"
    )


@triton.jit
def amax_sub_div_exp_kernel(arena, in1, in0_at, out0_at, batch):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    x = tl.load(in0 + (i0 * 16 + j0), i0_inside)
    peak = nm.reduce_max(x, 1, keep_dims=True)
    x_1 = tl.load(in1 + 3)
    x_2 = tl.load(in1 + 1)
    v = nm.exp(tl.div_rn(x - peak, x_2))
    tl.store(out0 + (i0 * 16 + j0), tl.where(x_1 <= v, v, 0.0).to(tl.float64), i0_inside)


@triton.jit
def scan_kernel_1(arena, in0_at, out0_at, batch):
    """A program runs along its rows, 16 elements at a time."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float64))
    row = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    row_inside = row < batch
    for start in range(0, 16, 16):
        i = start + tl.arange(0, 16)[None, :]
        terms = tl.load(in0 + (row * 16 + i), row_inside)
        running = tl.cumsum(terms, 1)
        tl.store(out0 + (row * 16 + i), running, row_inside)


@triton.jit
def mul_le_cast_sum_kernel(arena, in1, in0_at, out0_at, batch, iteration_1):
    """A program takes 2 rows, whole and in registers."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    j0 = tl.arange(0, 16)[None, :]
    x = tl.load(in0 + (i0 * 16 + j0), i0_inside)
    x_1 = tl.load(in0 + (i0 * 16 + 15), i0_inside)
    x_2 = tl.load(in1 + (batch * iteration_1 + i0), i0_inside)
    total = nm.reduce_add((x <= x_1 * x_2).to(tl.int64), 1, keep_dims=True)
    tl.store(out0 + i0, tl.minimum(total, 15), i0_inside)


@triton.jit
def where_kernel(arena, in1, in0_at, in2_at, out0_at, batch):
    """A program takes 2 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int8))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)
    i0_inside = i0 < batch
    x = tl.load(in0 + i0, i0_inside) != 0
    x_1 = tl.load(in1)
    x_2 = tl.load(in2 + i0, i0_inside)
    tl.store(out0 + i0, tl.where(x, x_1, x_2), i0_inside)


@triton.jit
def gather_or_all_not_kernel(in0, arena, in1_at, in2_at, out0_at, out1_at, faults_at, batch, first_fault):
    """A program takes 1 row, whole and in registers."""
    in0 = in0.to(tl.pointer_type(tl.int8))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.int8))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    out1 = (arena + out1_at).to(tl.pointer_type(tl.int8))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    j0 = tl.arange(0, 2)
    j0_inside = j0 < batch
    x = tl.load(in2 + j0, j0_inside)
    v = x < 0
    v_1 = tl.where(v, x + 16, x)
    v_2 = (0 <= v_1) & (v_1 < 16)
    t0 = tl.where(v_2, v_1, 0).to(tl.int32)
    x_1 = tl.load(in1 + j0, j0_inside) != 0
    x_2 = tl.load(in0 + t0, j0_inside) != 0
    v_3 = x_1 | x_2
    every = nm.reduce_min(tl.where(j0_inside, v_3, tl.full((), 1, tl.int1)).to(tl.int32), 0) != 0
    v_4 = tl.minimum(x, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0, (~every).to(tl.int8))
    tl.store(out1 + j0, v_3.to(tl.int8), j0_inside)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [2]), tl.where(v, x, v_4 + 1), j0_inside & (~v_2), sem="relaxed"
    )


@triton.jit
def eq_or_kernel(weights, arena, in0_at, in1_at, in2_at, out0_at, batch):
    """A program takes 32 elements."""
    in0 = (weights + in0_at).to(tl.pointer_type(tl.int64))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.int64))
    in2 = (arena + in2_at).to(tl.pointer_type(tl.int8))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int8))
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    i_inside = i < batch * 16
    i0 = i // 16
    i1 = i % 16
    x = tl.load(in2 + i, i_inside) != 0
    x_1 = tl.load(in0 + i1, i_inside)
    x_2 = tl.load(in1 + i0, i_inside)
    tl.store(out0 + i, (x | (x_1 == x_2)).to(tl.int8), i_inside)


@triton.jit
def copy_kernel_4(arena, in0_at, out0_at, batch, iteration_1):
    """A program takes 2 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    i0 = tl.program_id(0) * 2 + tl.arange(0, 2)
    i0_inside = i0 < batch
    i_group = i0 // 2 * 2
    x = nm.load(in0 + i0, i0_inside, i_group + 2 <= batch)
    tl.store(out0 + (batch * iteration_1 + i0), x, i0_inside)


@triton.jit
def copy_kernel_5(arena, out0, in0_at, batch, count_4):
    """A program takes 2 by 16 elements."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int64))
    program = tl.program_id(0)
    i0 = tl.arange(0, 2)[:, None]
    i0_inside = i0 < batch
    i1 = program * 16 + tl.arange(0, 16)[None, :]
    i1_inside = i1 < count_4
    x = tl.load(in0 + (i1 * batch + i0), i0_inside & i1_inside)
    tl.store(out0 + (i0 * count_4 + i1), x, i0_inside & i1_inside)


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    arena = arenas['cpu']
    faults = Faults(
        arena[FAULTS_AT:][:56], [('embedding_1', '12'), ('embedding', '16'), ('embedding_1_1', '12'), ('embedding_2',
        '16'), ('topk', '16'), ('gather', 'min(max(value_7, 0), 16)'), ('getitem_8', '16')]
    )
    device = code['cpu'].using(arenas, weights)
    gather_add_sum_div = device.launcher(gather_add_sum_div_kernel)
    blob = weights['cpu']
    matmul_add = device.launcher(matmul_add_kernel)
    append = device.launcher(append_kernel)
    append_1 = device.launcher(append_kernel_1)
    attention_cast_iota_add = device.launcher(attention_cast_iota_add_kernel)
    matmul = device.launcher(matmul_kernel)
    add_sum_div_sub = device.launcher(add_sum_div_sub_kernel)
    matmul_add_tanh = device.launcher(matmul_add_tanh_kernel)
    torch_aten_special_chebyshev_polynomial_t_n_scalar = externals[0]
    tanh = storage.typed(arena[TANH_AT:][:384], torch.float32)
    special_chebyshev_polynomial_t = storage.typed(arena[SPECIAL_CHEBYSHEV_POLYNOMIAL_T_AT:][:384], torch.float32)
    lt = device.launcher(lt_kernel)
    copy = device.launcher(copy_kernel)
    copy_1 = device.launcher(copy_kernel_1)
    copy_2 = device.launcher(copy_kernel_2)
    copy_3 = device.launcher(copy_kernel_3)
    gather_add_sum_div_1 = device.launcher(gather_add_sum_div_kernel_1)
    matmul_add_1 = device.launcher(matmul_add_kernel_1)
    append_2 = device.launcher(append_kernel_2)
    append_3 = device.launcher(append_kernel_3)
    attention_cast_iota_le = device.launcher(attention_cast_iota_le_kernel)
    matmul_1 = device.launcher(matmul_kernel_1)
    add_sum_div_sub_1 = device.launcher(add_sum_div_sub_kernel_1)
    matmul_add_tanh_1 = device.launcher(matmul_add_tanh_kernel_1)
    tanh_1 = storage.typed(arena[TANH_1_AT:][:32], torch.float32)
    special_chebyshev_polynomial_t_1 = storage.typed(arena[SPECIAL_CHEBYSHEV_POLYNOMIAL_T_1_AT:][:32], torch.float32)
    add_sum_div_sub_2 = device.launcher(add_sum_div_sub_kernel_2)
    matmul_2 = device.launcher(matmul_kernel_2)
    lt_mul_div_where = device.launcher(lt_mul_div_where_kernel)
    lt_1 = storage.integers(arena[LT_1_AT:][:1], torch.bool)
    amax_eq_ne_or = device.launcher(amax_eq_ne_or_kernel)
    lt_1_1 = device.launcher(lt_kernel_1)
    gt = storage.integers(arena[GT_AT:][:1], torch.bool)
    max_min = device.launcher(max_min_kernel)
    clamp = storage.integers(arena[CLAMP_AT:][:8], torch.int64)
    argsort = device.launcher(argsort_kernel)
    gather_amax_sub_div = device.launcher(gather_amax_sub_div_kernel)
    scan = device.launcher(scan_kernel)
    sub_sum_cast_mul = device.launcher(sub_sum_cast_mul_kernel)
    mul = device.launcher(mul_kernel)
    le_cast_sum_min = device.launcher(le_cast_sum_min_kernel)
    amax_sub_div_exp = device.launcher(amax_sub_div_exp_kernel)
    scan_1 = device.launcher(scan_kernel_1)
    mul_le_cast_sum = device.launcher(mul_le_cast_sum_kernel)
    where = device.launcher(where_kernel)
    gather_or_all_not = device.launcher(gather_or_all_not_kernel)
    bitwise_not = storage.integers(arena[BITWISE_NOT_AT:][:1], torch.bool)
    eq_or = device.launcher(eq_or_kernel)
    copy_4 = device.launcher(copy_kernel_4)
    copy_5 = device.launcher(copy_kernel_5)

    def forward(
        chunk, token, uniforms, is_finished, seen, is_end, pad, mask, positions, bias, settings, candidates, batch,
        chunk_1, length, count, new_output
    ):
        launches = 6
        if not chunk_1 != 1:
            faults.check()
            raise errors.DomainError('a chunk has no tokens, or at least two')
        logits = new_output(1, (batch, 16))
        # prompt
        if chunk_1 >= 2:
            launches += 9
            if not chunk_1 == max(chunk_1, 2):
                faults.check()
                raise errors.ShapeError(f'the chunk: found [{batch}, {chunk_1}], expected [{batch}, {max(chunk_1, 2)}]')
            if not length + max(chunk_1, 2) <= 12:
                faults.check()
                raise errors.DomainError('the context of 12 tokens is full')
            if not length + max(chunk_1, 2) == min(length + max(chunk_1, 2), 12):
                faults.check()
                raise errors.ShapeError(
                    f"'mask' differs from what was traced: found [{batch}, "
                    f"{min(length + max(chunk_1, 2), 12)}], expected [{batch}, " f"{length + max(chunk_1, 2)}]"
                )

            def steps(positions, chunk, mask):
                # narrow_1, embedding, 2 more, layer_norm
                gather_add_sum_div(
                    ((batch * max(chunk_1, 2) + 31) // 32,), blob, positions, chunk, arena, TRANSFORMER_WTE_WEIGHT_AT,
                    TRANSFORMER_WPE_WEIGHT_AT, TRANSFORMER_H_0_LN_1_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_AT,
                    LAYER_NORM_AT, ADD_AT, FAULTS_AT, batch, chunk_1, max(chunk_1, 2), 0, length
                )
                # addmm
                matmul_add(
                    ((batch * max(chunk_1, 2) + 31) // 32,), arena, blob, LAYER_NORM_AT,
                    TRANSFORMER_H_0_ATTN_C_ATTN_WEIGHT_AT, TRANSFORMER_H_0_ATTN_C_ATTN_BIAS_AT, ADDMM_AT, batch,
                    max(chunk_1, 2)
                )
                # view_3, split, view_4, append_to_cache
                append(
                    ((batch * max(chunk_1, 2) * 4 + 127) // 128,), arena, ADDMM_AT, CACHE_0_KEYS_AT, batch,
                    max(chunk_1, 2), length
                )
                # view_3, split, view_5, append_to_cache_1
                append_1(
                    ((batch * max(chunk_1, 2) * 4 + 127) // 128,), arena, ADDMM_AT, CACHE_0_VALUES_AT, batch,
                    max(chunk_1, 2), length
                )
                # scaled_dot_product_attention, to_1, 8 more, and_2
                attention_cast_iota_add(
                    (batch * ((max(chunk_1, 2) + 15) // 16),), arena, mask, ADDMM_AT, CACHE_0_KEYS_AT,
                    CACHE_0_VALUES_AT, SCALED_DOT_PRODUCT_ATTENTION_AT, batch, max(chunk_1, 2), length
                )
                # addmm_1
                matmul(
                    ((batch * max(chunk_1, 2) + 31) // 32,), arena, blob, SCALED_DOT_PRODUCT_ATTENTION_AT,
                    TRANSFORMER_H_0_ATTN_C_PROJ_WEIGHT_AT, ADDMM_1_AT, batch, max(chunk_1, 2)
                )
                # addmm_1, view_8, add_6, layer_norm_1
                add_sum_div_sub(
                    ((batch * max(chunk_1, 2) + 31) // 32,), arena, blob, ADDMM_1_AT, TRANSFORMER_H_0_LN_1_BIAS_1_AT,
                    ADD_AT, TRANSFORMER_H_0_LN_1_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_AT, ADDMM_1_AT, batch,
                    max(chunk_1, 2)
                )
                # addmm_2, view_10, tanh
                matmul_add_tanh(
                    ((batch * max(chunk_1, 2) + 31) // 32,), arena, blob, ADDMM_1_AT,
                    TRANSFORMER_H_0_MLP_C_FC_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_1_AT, TANH_AT, batch, max(chunk_1, 2)
                )

            device.run(steps, (batch, chunk_1, length), positions, chunk, mask)
            faults.check()
            # torch: special_chebyshev_polynomial_t
            torch_aten_special_chebyshev_polynomial_t_n_scalar(
                [storage.strided(tanh, 0, (batch, max(chunk_1, 2), 4), (max(chunk_1, 2) * 4, 4, 1))],
                [storage.strided(special_chebyshev_polynomial_t, 0, (batch, max(chunk_1, 2), 4), (max(chunk_1, 2) * 4,
                4, 1))]
            )
            length_0 = length + max(chunk_1, 2)
        else:
            length_0 = length
        if not length_0 <= 12:
            faults.check()
            raise errors.DomainError(
                f'decode: axis 2 of carry 4 reaches {length_0}, past its bound ' f'of 12; raise the bound'
            )

        def steps_1(candidates, token, is_finished, seen, logits):
            # lt_1
            lt((1,), candidates, arena, LT_1_AT)
            copy(((batch + 1) // 2,), token, arena, DECODE_AT, batch)
            copy_1(((batch + 1) // 2,), is_finished, arena, DECODE_1_AT, batch)
            copy_2(((batch * 16 + 31) // 32,), seen, arena, DECODE_2_AT, batch)
            # zeros_1
            copy_3(((batch * 16 + 31) // 32,), logits, batch)

        device.run(steps_1, (batch,), candidates, token, is_finished, seen, logits)
        length_2, running_3, count_4 = length_0, 1, 0
        # decode
        for iteration_1 in range(count):
            if not running_3 != 0:
                break
            launches += 17
            if not length_2 <= 11:
                faults.check()
                raise errors.DomainError('the context of 12 tokens is full')
            if not length_2 == min(length_2 + 1, 12) - 1:
                faults.check()
                raise errors.ShapeError(
                    f"'mask' differs from what was traced: found [{batch}, "
                    f"{min(length_2 + 1, 12)}], expected [{batch}, " f"{length_2 + 1}]"
                )

            def steps_2(positions, mask):
                # narrow_3, embedding_2, 2 more, layer_norm_3
                gather_add_sum_div_1(
                    ((batch + 1) // 2,), blob, positions, arena, TRANSFORMER_WTE_WEIGHT_AT, TRANSFORMER_WPE_WEIGHT_AT,
                    TRANSFORMER_H_0_LN_1_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_AT, DECODE_AT, LAYER_NORM_3_AT, ADD_1_AT,
                    FAULTS_AT, batch, 2, length_2
                )
                # addmm_4
                matmul_add_1(
                    ((batch + 15) // 16,), arena, blob, LAYER_NORM_3_AT, TRANSFORMER_H_0_ATTN_C_ATTN_WEIGHT_AT,
                    TRANSFORMER_H_0_ATTN_C_ATTN_BIAS_AT, ADDMM_4_AT, batch
                )
                # view_3_1, split_1, view_4_1, append_to_cache_2
                append_2(((batch * 4 + 7) // 8,), arena, ADDMM_4_AT, CACHE_0_KEYS_AT, batch, length_2)
                # view_3_1, split_1, view_5_1, append_to_cache_1_1
                append_3(((batch * 4 + 7) // 8,), arena, ADDMM_4_AT, CACHE_0_VALUES_AT, batch, length_2)
                # scaled_dot_product_attention_1, to_1_1, 5 more, and_2_1
                attention_cast_iota_le(
                    (batch,), arena, mask, ADDMM_4_AT, CACHE_0_KEYS_AT, CACHE_0_VALUES_AT,
                    SCALED_DOT_PRODUCT_ATTENTION_1_AT, batch, length_2
                )
                # addmm_1_1
                matmul_1(
                    ((batch + 15) // 16,), arena, blob, SCALED_DOT_PRODUCT_ATTENTION_1_AT,
                    TRANSFORMER_H_0_ATTN_C_PROJ_WEIGHT_AT, ADDMM_1_1_AT, batch
                )
                # addmm_1_1, view_8_1, add_6_1, layer_norm_1_1
                add_sum_div_sub_1(
                    ((batch + 1) // 2,), arena, blob, ADDMM_1_1_AT, TRANSFORMER_H_0_LN_1_BIAS_1_AT, ADD_1_AT,
                    TRANSFORMER_H_0_LN_1_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_AT, ADDMM_1_1_AT, ADD_1_AT, batch
                )
                # addmm_2_1, view_10_1, tanh_1
                matmul_add_tanh_1(
                    ((batch + 15) // 16,), arena, blob, ADDMM_1_1_AT, TRANSFORMER_H_0_MLP_C_FC_WEIGHT_AT,
                    TRANSFORMER_H_0_LN_1_BIAS_1_AT, TANH_1_AT, batch
                )

            device.run(steps_2, (batch, length_2), positions, mask)
            faults.check()
            # torch: special_chebyshev_polynomial_t_1
            torch_aten_special_chebyshev_polynomial_t_n_scalar(
                [storage.strided(tanh_1, 0, (batch, 1, 4), (4, 1, 1))],
                [storage.strided(special_chebyshev_polynomial_t_1, 0, (batch, 1, 4), (4, 4, 1))]
            )

            def steps_3(logits, settings, bias):
                # addmm_3_1
                matmul_1(
                    ((batch + 15) // 16,), arena, blob, SPECIAL_CHEBYSHEV_POLYNOMIAL_T_1_AT,
                    TRANSFORMER_H_0_MLP_C_PROJ_WEIGHT_AT, ADDMM_3_1_AT, batch
                )
                # addmm_3_1, view_12_1, add_7_1, layer_norm_2_1
                add_sum_div_sub_2(
                    ((batch + 1) // 2,), arena, blob, ADDMM_3_1_AT, TRANSFORMER_H_0_LN_1_BIAS_1_AT, ADD_1_AT,
                    TRANSFORMER_H_0_LN_1_WEIGHT_AT, TRANSFORMER_H_0_LN_1_BIAS_AT, ADDMM_3_1_AT, batch
                )
                # linear_1
                matmul_2(((batch + 15) // 16,), arena, blob, logits, ADDMM_3_1_AT, LM_HEAD_WEIGHT_AT, batch)
                # unbind, zeros_1, 5 more, add_2
                lt_mul_div_where(
                    ((batch * 16 + 31) // 32,), logits, settings, arena, bias, DECODE_2_AT, ADD_2_AT, batch
                )

            device.run(steps_3, (batch,), logits, settings, bias)
            holds_5 = lt_1[0]
            # if
            if holds_5 != 0:
                launches += 1
                # argmax
                amax_eq_ne_or(((batch + 1) // 2,), arena, blob, ADD_2_AT, CONSTANT_AT, IF_AT, batch)
            else:
                launches += 1
                # gt
                lt_1_1((1,), candidates, arena, GT_AT)
                holds_6 = gt[0]
                # if_1
                if holds_6 != 0:
                    launches += 8
                    # clamp
                    max_min((1,), candidates, arena, CLAMP_AT)
                    value_7 = clamp[0]
                    if not (value_7 <= 16 and value_7 >= 0):
                        faults.check()
                        raise errors.ShapeError(f'topk: k is {value_7}, but must lie between 0 and 16')
                    if (
                        not max(int(int(max(min(max(value_7, 0), 16) - 1, 0) < min(max(value_7, 0), 16)) *
                        int(min(max(value_7, 0), 16) >= 1) * min(max(value_7, 0), 16) == min(max(value_7, 0), 16)),
                        int(min(max(value_7, 0), 16) == 1)) != 0
                    ):
                        faults.check()
                        raise errors.ShapeError(
                            f'le: cannot broadcast [{batch}, ' f'{min(max(value_7, 0), 16)}] to [{batch}, '
                            f'{int(max(min(max(value_7, 0), 16) - 1, 0) < min(max(value_7, 0), 16)) * int(min(max(value_7, 0), 16) >= 1) * min(max(value_7, 0), 16)}'
                            f']'
                        )
                    if (
                        not max(int(int(max(min(max(value_7, 0), 16) - 1, 0) < min(max(value_7, 0), 16)) *
                        int(min(max(value_7, 0), 16) >= 1) * min(max(value_7, 0), 16) + max(min(max(value_7, 0), 16) -
                        1, 0) == min(max(value_7, 0), 16)), int(max(min(max(value_7, 0), 16) - 1, 0) == min(max(value_7,
                        0), 16) - 1)) != 0
                    ):
                        faults.check()
                        raise errors.ShapeError(
                            f'le: cannot broadcast [{batch}, '
                            f'{min(max(value_7, 0), 16) - max(min(max(value_7, 0), 16) - 1, 0)}] ' f'to [{batch}, '
                            f'{int(max(min(max(value_7, 0), 16) - 1, 0) < min(max(value_7, 0), 16)) * int(min(max(value_7, 0), 16) >= 1) * min(max(value_7, 0), 16)}'
                            f']'
                        )

                    def steps_4(settings, uniforms):
                        # topk
                        argsort(((batch + 1) // 2,), arena, ADD_2_AT, TOPK_AT, SCRATCH_AT, batch)
                        # unbind, topk, 4 more, cast_1
                        gather_amax_sub_div(
                            ((batch + 1) // 2,), arena, settings, ADD_2_AT, TOPK_AT, CAST_1_AT, FAULTS_AT, batch,
                            min(max(value_7, 0), 16), int(batch * min(max(value_7, 0), 16) >= 1), 4
                        )
                        # cumsum
                        scan(
                            ((batch + 1) // 2 * int(min(max(value_7, 0), 16) >= 1),), arena, CAST_1_AT, CUMSUM_AT,
                            batch, min(max(value_7, 0), 16)
                        )
                        # unbind, sub_1, 9 more, where_3
                        sub_sum_cast_mul(
                            ((batch + 1) // 2,), arena, settings, CUMSUM_AT, CAST_1_AT, CUMSUM_AT, batch,
                            min(max(value_7, 0), 16)
                        )
                        # cumsum_1
                        scan(
                            ((batch + 1) // 2 * int(min(max(value_7, 0), 16) >= 1),), arena, CUMSUM_AT, CUMSUM_1_AT,
                            batch, min(max(value_7, 0), 16)
                        )
                        # getitem_1, getitem_2, getitem_3, mul_2
                        mul(
                            (((min(max(value_7, 0), 16) - max(min(max(value_7, 0), 16) - 1, 0)) * batch + 31) // 32,),
                            arena, uniforms, CUMSUM_1_AT, MUL_2_AT, batch, max(min(max(value_7, 0), 16) - 1, 0),
                            min(max(value_7, 0), 16), iteration_1
                        )
                        # le, sum_1, 3 more, getitem_5
                        le_cast_sum_min(
                            ((batch + 1) // 2,), arena, CUMSUM_1_AT, MUL_2_AT, TOPK_AT, IF_AT, FAULTS_AT, batch,
                            int(max(min(max(value_7, 0), 16) - 1, 0) < min(max(value_7, 0), 16)),
                            int(min(max(value_7, 0), 16) >= 1), min(max(value_7, 0), 16),
                            int(min(max(value_7, 0), 16) >= 2), max(min(max(value_7, 0), 16) - 1, 0), 5
                        )

                    device.run(steps_4, (batch, iteration_1, value_7), settings, uniforms)
                else:
                    launches += 3

                    def steps_5(settings, uniforms):
                        # unbind, zeros_1, 6 more, cast_4
                        amax_sub_div_exp(((batch + 1) // 2,), arena, settings, ADD_2_AT, CAST_4_AT, batch)
                        # cumsum_2
                        scan_1(((batch + 1) // 2,), arena, CAST_4_AT, CUMSUM_2_AT, batch)
                        # getitem_1, getitem_6, 4 more, clamp_max_1
                        mul_le_cast_sum(((batch + 1) // 2,), arena, uniforms, CUMSUM_2_AT, IF_AT, batch, iteration_1)

                    device.run(steps_5, (batch, iteration_1), settings, uniforms)
            # where_5
            where(((batch + 1) // 2,), arena, pad, DECODE_1_AT, IF_AT, DECODE_AT, batch)
            # getitem_8, bitwise_or_1, all, bitwise_not
            gather_or_all_not((1,), is_end, arena, DECODE_1_AT, IF_AT, BITWISE_NOT_AT, DECODE_1_AT, FAULTS_AT, batch, 6)
            holds_8 = bitwise_not[0]
            # getitem_9, eq_1, bitwise_or_2
            eq_or(((batch * 16 + 31) // 32,), blob, arena, CONSTANT_AT, IF_AT, DECODE_2_AT, DECODE_2_AT, batch)
            copy_4(((batch + 1) // 2,), arena, DECODE_AT, DECODE_4_AT, batch, iteration_1)
            length_2, running_3, count_4 = length_2 + 1, holds_8, iteration_1 + 1
        tokens = new_output(0, (batch, count_4))
        # transpose_5
        copy_5(((batch + 1) // 2 * ((count_4 + 15) // 16),), arena, tokens, DECODE_4_AT, batch, count_4)
        faults.check()
        return (tokens, logits), ((batch, 1, length_2, 4), (batch, 1, length_2, 4)), launches

    return {None: forward}
