"""Sizes in bytes, spelt for a person."""


def human(size_bytes: int) -> str:
    """A size in the unit that suits it."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes} B"
