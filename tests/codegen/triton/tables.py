"""A model's kernels read their dims from a table. A case of one or two kernels does so only within this."""

from unittest import mock

from nox.codegen.triton import runs


def reading_tables():
    return mock.patch.object(runs, "LEAST_NODES", 1)
