"""Tensors beside pages that cannot be touched, which show the stray accesses that only optimised code makes."""

import ctypes
import mmap

import torch


def between_guard_pages(data, at_end):
    """A copy of `data` that ends where a guard page begins, or begins where one ends."""
    room = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        address = ctypes.c_void_p(whole.data_ptr() + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - data.nbytes) * at_end
    return whole[start : start + data.nbytes].view(data.dtype).view(data.shape).copy_(data)
