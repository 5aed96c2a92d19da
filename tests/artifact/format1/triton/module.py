"""format1, compiled by nox 0.1.0.

input  at: int64[N]
state  total: float32[]
output picked: float32[N]
output sum: float32[]
dim    N: 1 to 8
where  2*N <= 12
arena  cpu: 512 B
"""

import triton
import triton.language as tl
from nox.runtime import triton_math as nm
from nox.runtime.faults import Faults


@triton.jit
def gather_exp_sum_add_kernel(weights, arena, in2, out0, out1, in0_at, in1_at, faults_at, N, first_fault):
    """A program takes 1 row, whole and in registers."""
    in0 = (weights + in0_at).to(tl.pointer_type(tl.float32))
    in1 = (arena + in1_at).to(tl.pointer_type(tl.float32))
    faults = (arena + faults_at).to(tl.pointer_type(tl.int64))
    j0 = tl.arange(0, 8)
    j0_inside = j0 < N
    j_group = j0 // 4 * 4
    x = nm.load(in2 + j0, j0_inside, j_group + 4 <= N)
    v = x < 0
    v_1 = tl.where(v, x + 64, x)
    v_2 = (0 <= v_1) & (v_1 < 64)
    t0 = tl.where(v_2, v_1, 0).to(tl.int32)
    x_1 = tl.load(in0 + t0, j0_inside)
    v_3 = nm.exp(x_1)
    total = nm.reduce_add(tl.where(j0_inside, v_3, 0.0), 0)
    x_2 = tl.load(in1)
    v_4 = tl.minimum(x, tl.full((), 9223372036854775806, tl.int64))
    tl.store(out0, x_2 + total)
    nm.store(out1 + j0, v_3, j0_inside, j_group + 4 <= N)
    tl.atomic_xchg(
        tl.broadcast_to(faults + first_fault, [8]), tl.where(v, x, v_4 + 1), j0_inside & (~v_2), sem="relaxed"
    )


@triton.jit
def copy_kernel(in0, arena, out0_at):
    """A program takes 1 element."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    x = tl.load(in0)
    tl.store(out0, x)


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    device = code['cpu'].using(arenas, weights)
    gather_exp_sum_add = device.launcher(gather_exp_sum_add_kernel)
    blob = weights['cpu']
    arena = arenas['cpu']
    faults = Faults(arena[256:264], [('index_select', '64')])
    copy = device.launcher(copy_kernel)

    def forward(at, N, new_output):
        picked = new_output(0, (N,))
        sum_1 = new_output(1, ())
        # index_select, grow, sum, add
        gather_exp_sum_add((1,), blob, arena, at, sum_1, picked, 0, 0, 256, N, 0)
        faults.check()
        copy((1,), sum_1, arena, 0)
        return (picked, sum_1), ((),), 2

    return {None: forward}
