"""Sets up Triton's interpreter for this process."""

import contextlib
import dataclasses
import inspect
import os
from unittest import mock


def choose():
    """Must come before Triton is first imported."""
    os.environ.setdefault("TRITON_INTERPRET", "1")
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder as builder

        # It would redo each integer sum and product in 64 bits, for an assertion that it then skips.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@contextlib.contextmanager
def surplus_programs():
    """Gives two more programs to each kernel that a CUDA graph may give too many."""
    from triton.runtime.interpreter import GridExecutor

    def launch(executor, *arguments, real=GridExecutor.__call__, **options):
        if "tl.program_id(0) >= " in inspect.getsource(executor.fn):
            executor.grid = (executor.grid[0] + 2,)
        return real(executor, *arguments, **options)

    with mock.patch.object(GridExecutor, "__call__", launch):
        yield
