"""Runs the interpreter's programs in shuffled order, and finds the bytes on which two programs of a launch race.

A masked load that names no other value gives rubbish here, as it may on a GPU, and not the interpreter's zeros.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder


class Launch:
    """The bytes that each program of one launch reads and writes. Atomics do not count."""

    def __init__(self, programs):
        self.order = np.random.default_rng(programs).permutation(programs)
        self.reads, self.writes = {}, {}

    def note(self, log, pointers, mask):
        addresses, active = np.broadcast_arrays(pointers.data, mask.data)
        width = np.arange(pointers.get_element_ty().primitive_bitwidth // 8, dtype=np.uint64)
        log.setdefault(builder.grid_idx[0], []).append((addresses[active][:, None] + width).ravel())

    def raced_bytes(self):
        """How many bytes one program writes and another reads or writes."""
        own = {program: np.unique(np.concatenate(parts)) for program, parts in self.writes.items()}
        written, writers = np.unique(np.concatenate([np.empty(0, np.uint64), *own.values()]), return_counts=True)
        foreign = (
            np.setdiff1d(np.concatenate(parts), own.get(program, written[:0])) for program, parts in self.reads.items()
        )
        return int((writers > 1).sum()) + sum(int(np.isin(each, written).sum()) for each in foreign)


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

    hooks = (set_grid_dim, set_grid_idx, create_masked_load, create_masked_store)
    with mock.patch.multiple(builder, **{hook.__name__: hook for hook in hooks}):
        yield launches
