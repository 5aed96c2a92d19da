"""format2, compiled by nox 0.1.0.

input  x: float32[2, new]
state  cache: float32[2, past]
state  calls: int64[]
output sums: float32[2]
dim    past: 0 to 10
dim    new: 1 to 4
arena  cpu: 768 B
"""

import triton
import triton.language as tl
from nox import errors
from nox.runtime import triton_math as nm


@triton.jit
def append_kernel(in0, arena, out0_at, new, past):
    """A program takes 8 elements."""
    out0 = (arena + out0_at).to(tl.pointer_type(tl.float32))
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    i_inside = i < new * 2
    i0 = i // 2
    i1 = i % 2
    x = tl.load(in0 + (i1 * new + i0), i_inside)
    tl.store(out0 + (i + past * 2), x, i_inside)


@triton.jit
def sum_kernel(arena, out0, in0_at, new, past):
    """A program takes 2 rows, 1 column at a time."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.float32))
    i0 = tl.arange(0, 2)
    total_so_far = tl.full([2], 0.0, tl.float32)
    for j0 in nm.steps(new + past):
        x = tl.load(in0 + (i0 + j0 * 2))
        total_so_far = total_so_far + x
    tl.store(out0 + i0, total_so_far)


@triton.jit
def add_kernel(arena, in0_at, out0_at):
    """A program takes 1 element."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    x = tl.load(in0)
    tl.store(out0, x + 1)


@triton.jit
def copy_kernel(arena, in0_at, out0_at):
    """A program takes 1 element."""
    in0 = (arena + in0_at).to(tl.pointer_type(tl.int64))
    out0 = (arena + out0_at).to(tl.pointer_type(tl.int64))
    x = tl.load(in0)
    tl.store(out0, x)


def instantiate(arenas, weights, code, externals):
    """Runs once for each instance. The dims that reach `forward` have been checked against the domain."""
    device = code['cpu'].using(arenas, weights)
    append = device.launcher(append_kernel)
    arena = arenas['cpu']
    sum_1 = device.launcher(sum_kernel)
    add = device.launcher(add_kernel)
    commit = code['commit']
    copy = device.launcher(copy_kernel)

    def forward(x, past, new, new_output):
        if not new + past <= 10:
            raise errors.DomainError(f"the state 'cache' reaches {new + past} on axis 1, but the domain allows past only from 0 to 10; call reset_state, or compile with a wider domain")
        sums = new_output(0, (2,))

        def steps(x, sums):
            # cat
            append(((new * 2 + 7) // 8,), x, arena, 0, new, past)
            # cat, sum
            sum_1((1,), arena, sums, 0, new, past)
            # add
            add((1,), arena, 256, 512)

        device.run(steps, (new, past), x, sums)
        def copy_state():
            copy((1,), arena, 512, 256)
        commit(copy_state, ((2, new + past), ()))
        return (sums,), ((2, new + past), ()), 4

    return {None: forward}
