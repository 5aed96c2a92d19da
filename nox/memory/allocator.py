"""An allocator of offsets, for buffers whose lifetimes are not known ahead. When they are, `pack` does better."""

from bisect import bisect_left
from numbers import Integral

from nox.errors import DeviceError, InputError


class BestFitAllocator:
    """Hands out ranges of an arena, each from the smallest hole that holds it. It owns no memory itself.

    The arena grows on demand, up to `capacity` bytes if that is given. Sizes are rounded up to a multiple of
    `alignment`, so every offset is one too. `peak_bytes` is the largest that the arena has been.
    """

    def __init__(self, capacity: int | None = None, alignment: int = 1) -> None:
        self.capacity = None if capacity is None else _integer("capacity", capacity, minimum=0)
        self.alignment = _integer("alignment", alignment, minimum=1)
        self.peak_bytes = 0
        self._sizes: dict[int, int] = {}  # What was asked for, by offset.
        self._top = 0  # The end of the highest live block.
        self._holes: list[tuple[int, int]] = []  # Sorted (start, end). None touches another, or the top.

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset. An empty block takes no room and lies at offset 0."""
        size = _integer("size", size, minimum=0)
        if size == 0:
            return 0
        padded = self._padded(size)
        fitting = [(end - start, at) for at, (start, end) in enumerate(self._holes) if end - start >= padded]
        if fitting:
            _, at = min(fitting)
            offset, end = self._holes.pop(at)
            if offset + padded < end:
                self._holes.insert(at, (offset + padded, end))
        else:
            offset = self._grow(padded)
        self._sizes[offset] = size
        return offset

    def free(self, offset: int, size: int) -> None:
        """Release the block that `allocate(size)` put at `offset`, and merge it with its free neighbours."""
        offset, size = _integer("offset", offset, minimum=0), _integer("size", size, minimum=0)
        if (offset, size) == (0, 0):
            return
        if offset not in self._sizes:
            raise InputError(
                f"no live block starts at offset {offset}: it was already freed or never allocated; "
                "free each offset that allocate() returned exactly once"
            )
        if size != self._sizes[offset]:
            raise InputError(
                f"the block at offset {offset} has {self._sizes[offset]} bytes, not {size}; "
                "pass the size that was given to allocate()"
            )
        del self._sizes[offset]
        start, end = offset, offset + self._padded(size)
        at = bisect_left(self._holes, (start, end))
        if at < len(self._holes) and self._holes[at][0] == end:
            _, end = self._holes.pop(at)
        if at > 0 and self._holes[at - 1][1] == start:
            at -= 1
            start, _ = self._holes.pop(at)
        if end == self._top:
            self._top = start
        else:
            self._holes.insert(at, (start, end))

    def _padded(self, size: int) -> int:
        return size + -size % self.alignment

    def _grow(self, size: int) -> int:
        offset = self._top
        if self.capacity is not None and offset + size > self.capacity:
            free = [self.capacity - offset, *(end - start for start, end in self._holes)]
            raise DeviceError(
                f"cannot allocate {size} bytes: {sum(free)} of {self.capacity} are free and the largest free range "
                f"has {max(free)}; free some blocks or raise the capacity"
            )
        self._top += size
        self.peak_bytes = max(self.peak_bytes, self._top)
        return offset


def _integer(name: str, value: object, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; expected an integer, {minimum} or more")
    return int(value)
