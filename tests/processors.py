"""Schedules for a made-up processor, so that small graphs on any machine reach what large ones do on some."""

import contextlib
from unittest import mock

from nox.codegen.c import bands, gemm, toolchain
from nox.codegen.c.processor import Processor
from nox.codegen.c.templates import matmul


@contextlib.contextmanager
def tiny_processor(cache_bytes=1024, has_spare_adders=True):
    processor = Processor(cache_bytes, has_spare_adders, may_have_bfloat16_dots=True)
    with (
        mock.patch.multiple(toolchain, this_processor=lambda _: processor, usual_processor=lambda _: processor),
        mock.patch.multiple(gemm, LEAST_PAIRED_ROWS=2, _LEAST_PAIRED_K=8, _LEAST_PAIRED_COLUMNS=1),
        mock.patch.multiple(matmul, LEAST_PAIRED_ROWS=2),
        mock.patch.multiple(bands, _LEAST_ROWS_FOR_FAR_WEIGHTS=16),
    ):
        yield
