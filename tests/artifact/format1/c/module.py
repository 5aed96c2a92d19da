"""format1, compiled by nox 0.1.0.

input  at: int64[N]
state  total: float32[]
output picked: float32[N]
output sum: float32[]
dim    N: 1 to 8
where  2*N <= 12
arena  cpu: 512 B
"""

import ctypes
from nox.runtime.faults import Faults


class Frame(ctypes.Structure):
    """What the C code reads: the addresses of tensors, and the values of dims."""

    _fields_ = [
        ("threads", ctypes.c_int64),
        ("clock", ctypes.c_int64),
        ("strayed", ctypes.c_int64),
        ("stray_offset", ctypes.c_int64),
        ("arena", ctypes.c_int64),
        ("weights", ctypes.c_int64),
        ("at_picked", ctypes.c_int64),
        ("at_sum_1", ctypes.c_int64),
        ("at_at", ctypes.c_int64),
        ("dim_N", ctypes.c_int64),
    ]


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    native = code['cpu']
    frame = native.make_frame(Frame, arena=arenas['cpu'], weights=weights['cpu'])
    run_0 = native.run('run_0')
    arena = arenas['cpu']
    faults = Faults(arena[256:264], [('index_select', '64')])
    run_1 = native.run('run_1')

    def forward(at, N, new_output):
        frame.threads = native.threads()
        frame.at_at = at.data_ptr()
        frame.dim_N = N
        picked = new_output(0, (N,))
        frame.at_picked = picked.data_ptr()
        sum_1 = new_output(1, ())
        frame.at_sum_1 = sum_1.data_ptr()
        # gather_exp_sum_add_kernel: index_select, grow, sum, add
        run_0()
        faults.check()
        # copy_kernel
        run_1()
        return (picked, sum_1), ((),), 2

    return {None: forward}
