"""Runs the interpreter's programs in shuffled order, and finds the bytes on which two programs of a launch race.

A masked load that names no other value gives rubbish here, as it may on a GPU, and not the interpreter's zeros.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton._C.libtriton import ir
from triton.runtime.interpreter import interpreter_builder as builder


class Launch:
    """The bytes that each program of one launch reads and writes. Atomics do not count.

    One order is allowed for: a program may read what another wrote before it counted itself in, if it has since counted
    itself in at the same counter. That takes an acq_rel atomic on one element for the whole GPU, right after a barrier.
    """

    def __init__(self, programs):
        self.order = np.random.default_rng(programs).permutation(programs)
        self.reads, self.writes = {}, {}
        self.is_at_barrier = False
        self._released, self._acquired = {}, {}  # the bytes, by counter and by program
        self._ordered_reads, self._late_writes = set(), []

    def note(self, log, pointers, mask):
        addresses, active = np.broadcast_arrays(pointers.data, mask.data)
        width = np.arange(pointers.get_element_ty().primitive_bitwidth // 8, dtype=np.uint64)
        program, touched = builder.grid_idx[0], (addresses[active][:, None] + width).ravel()
        log.setdefault(program, []).append(touched)
        self.is_at_barrier = False
        if program in self._acquired and log is self.writes:
            self._late_writes.append(touched)
        elif program in self._acquired and np.isin(touched, self._acquired[program]).all():
            self._ordered_reads.add(id(touched))

    def count_in(self, counter):
        program = builder.grid_idx[0]
        self._released[counter] = _joined([*self.writes.get(program, []), self._released.get(counter, _joined([]))])
        self._acquired[program] = self._released[counter]

    def raced_bytes(self):
        """How many bytes one program writes and another reads or writes."""
        own = {program: np.unique(np.concatenate(parts)) for program, parts in self.writes.items()}
        written, writers = np.unique(_joined(own.values()), return_counts=True)
        foreign = (
            np.setdiff1d(_joined(x for x in parts if id(x) not in self._ordered_reads), own.get(program, written[:0]))
            for program, parts in self.reads.items()
        )
        rewritten = np.isin(_joined(self._late_writes), _joined(self._released.values()))
        return int((writers > 1).sum()) + int(rewritten.sum()) + sum(int(np.isin(x, written).sum()) for x in foreign)


def _joined(parts):
    return np.concatenate([np.empty(0, np.uint64), *parts])


@contextmanager
def watched():
    """Yields the list of the launches so far."""
    launches = []
    real = type(builder)

    def set_grid_dim(*grid):
        launches.append(Launch(grid[0]))
        real.set_grid_dim(builder, *grid)

    def set_grid_idx(x, y, z):
        real.set_grid_idx(builder, int(launches[-1].order[x]), y, z)

    def create_masked_load(pointers, mask, other, *rest, **options):
        launches[-1].note(launches[-1].reads, pointers, mask)
        loaded = real.create_masked_load(builder, pointers, mask, other, *rest, **options)
        if other is None:
            loaded.data[~np.broadcast_to(mask.data, loaded.data.shape)] = (
                np.nan if loaded.data.dtype.kind == "f" else 127
            )
        return loaded

    def create_masked_store(pointers, value, mask, *rest, **options):
        launches[-1].note(launches[-1].writes, pointers, mask)
        return real.create_masked_store(builder, pointers, value, mask, *rest, **options)

    def create_barrier():
        launches[-1].is_at_barrier = True

    def create_atomic_rmw(op, pointer, value, mask, semantics, scope):
        is_ordering = semantics == ir.MEM_SEMANTIC.ACQUIRE_RELEASE and scope != ir.MEM_SYNC_SCOPE.CTA
        if is_ordering and launches[-1].is_at_barrier and pointer.data.size == 1 and mask.data.all():
            launches[-1].count_in(int(pointer.data.item()))
        return real.create_atomic_rmw(builder, op, pointer, value, mask, semantics, scope)

    hooks = (set_grid_dim, set_grid_idx, create_masked_load, create_masked_store, create_barrier, create_atomic_rmw)
    with mock.patch.multiple(builder, **{hook.__name__: hook for hook in hooks}):
        yield launches
