"""Sizes in bytes, aligned for an arena."""

ALIGNMENT_BYTES = 256


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
