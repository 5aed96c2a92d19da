"""Sets up Triton's interpreter for this process."""

import contextlib
import dataclasses
import os


def choose():
    """Must come before Triton is first imported."""
    os.environ.setdefault("TRITON_INTERPRET", "1")
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder as builder

        # It would redo each integer sum and product in 64 bits, for an assertion that it then skips.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
