"""Fit, compiled by nox 0.2.0.

input  x: float32[n, 6]
state  weight: float32[6]
state  optimizer.0.settings: float64[4]
state  optimizer.0.steps: int64[]
state  weight.momentum_buffer: float32[3]
output loss: float32[]
dim    n: 1 to 4096
arena  cpu: 2.0 KiB
"""

import ctypes
import torch
from nox.runtime import storage
from nox.runtime.faults import Faults

# Offsets in the arena on cpu, in bytes.
WEIGHT_AT = 0
FAULTS_AT = 1024
MEAN_AT = 1280
MUL_GRAD_AT = 1280
WEIGHT_UPDATE_2_AT = 1280
MEAN_1_AT = 1536
MUL_GRAD_1_AT = 1536


class Frame(ctypes.Structure):
    """What the C code reads: the addresses of tensors, and the values of dims."""

    _fields_ = [
        ("threads", ctypes.c_int64),
        ("clock", ctypes.c_int64),
        ("strayed", ctypes.c_int64),
        ("stray_offset", ctypes.c_int64),
        ("arena", ctypes.c_int64),
        ("weights", ctypes.c_int64),
        ("scratch", ctypes.c_int64),
        ("at_x", ctypes.c_int64),
        ("dim_n", ctypes.c_int64),
        ("at_loss", ctypes.c_int64),
    ]


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    native = code['cpu']
    frame = native.make_frame(Frame, arena=arenas['cpu'], weights=weights['cpu'], scratch=native.scratch(0))
    run_0 = native.run('run_0')
    all_reduce = externals[0]
    arena = arenas['cpu']
    mean = storage.typed(arena[MEAN_AT:][:4], torch.float32)
    mean_view = storage.strided(mean, 0, (1,), (1,))
    mean_1 = storage.typed(arena[MEAN_1_AT:][:4], torch.float32)
    mean_1_view = storage.strided(mean_1, 0, (1,), (1,))
    started = code['started']
    run_1 = native.run('run_1')
    run_2 = native.run('run_2')
    faults = Faults(arena[FAULTS_AT:][:8], [('loss', '1', 'it is not finite, so the step has changed nothing')])
    ranks_agree = externals[1]
    commit = code['commit']
    reduce_scatter = externals[2]
    mul_grad = storage.typed(arena[MUL_GRAD_AT:][:24], torch.float32)
    mul_grad_view = storage.strided(mul_grad, 0, (2, 3), (3, 1))
    mul_grad_1 = storage.typed(arena[MUL_GRAD_1_AT:][:24], torch.float32)
    mul_grad_1_view = storage.strided(mul_grad_1, 0, (2, 3), (3, 1))
    run_3 = native.run('run_3')
    all_gather = externals[3]
    weight_update_2 = storage.typed(arena[WEIGHT_UPDATE_2_AT:][:24], torch.float32)
    weight_update_2_view = storage.strided(weight_update_2, 0, (2, 3), (3, 1))
    weight = storage.typed(arena[WEIGHT_AT:][:24], torch.float32)
    weight_view = storage.strided(weight, 0, (2, 3), (3, 1))
    run_4 = native.run('run_4')

    def forward(x, n, new_output):
        frame.threads = native.threads()
        frame.at_x = x.data_ptr()
        frame.dim_n = n
        loss = new_output(0, ())
        frame.at_loss = loss.data_ptr()
        # mul_sub_sum_kernel: mul, sub, square, mean
        run_0()
        # torch.distributed: mean
        started.append(all_reduce([mean_view], [mean_1_view]))
        # cast_kernel: mean
        run_1()
        started.popleft().wait()  # for mean_1
        # div_sub_ne_cast_kernel: mean, loss
        # div_mul_sub_add_kernel: mean_grad, mul, 2 more, mul_grad
        run_2()
        faults.check()
        # If any rank has met an error, all raise it here.
        ranks_agree([], [])

        def change_state():
            # torch.distributed: mul_grad
            started.append(reduce_scatter([mul_grad_view], [mul_grad_1_view]))
            started.popleft().wait()  # for mul_grad_1
            # cast_eq_sub_where_kernel: optimizer, weight.update, mul_grad
            # cast_mul_sub_kernel: weight.update
            run_3()
            # torch.distributed: weight.update
            started.append(all_gather([weight_update_2_view], [weight_view]))
            # add_kernel: optimizer
            # copy_kernel
            run_4()
            started.popleft().wait()  # for weight

        commit(change_state, ((6,), (4,), (), (3,)), is_repeatable=False)
        return (loss,), ((6,), (4,), (), (3,)), 11

    return {None: forward}
