"""format3, compiled by nox 0.1.2.

input  x: float32[n, 5000]
state  level: float32[2]
state  _nox_draws: int64[]
state  _nox_key: int64[]
output classes: float32[n, 5000]
output noise: float32[4]
dim    n: 1 to 64
arena  cpu: 1.2 KiB
"""

import ctypes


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
        ("at_classes", ctypes.c_int64),
        ("at_noise", ctypes.c_int64),
        ("dim_n", ctypes.c_int64),
    ]


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    native = code['cpu']
    frame = native.make_frame(Frame, arena=arenas['cpu'], weights=weights['cpu'], scratch=native.scratch(40064))
    run_0 = native.run('run_0')
    commit = code['commit']
    run_1 = native.run('run_1')

    def forward(x, n, new_output):
        frame.threads = native.threads()
        frame.at_x = x.data_ptr()
        frame.dim_n = n
        classes = new_output(0, (n, 5000))
        frame.at_classes = classes.data_ptr()
        noise = new_output(1, (4,))
        frame.at_noise = noise.data_ptr()
        # tanh_amax_sub_exp_kernel: tanh, softmax
        # cast_add_mul_shr_kernel: rand
        # mul_kernel: mul
        # add_kernel: rand
        run_0()

        def change_state():
            # copy_kernel
            # copy_kernel_1
            run_1()

        commit(change_state, ((2,), (), ()))
        return (classes, noise), ((2,), (), ()), 6

    return {None: forward}
