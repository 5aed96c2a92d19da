"""Builds an export as its user would, and compares it with the module."""

import runpy
import subprocess

import numpy as np
import pytest
import torch

import nox

STRICT = "-Wall -Wextra -Werror"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def make(folder, *arguments, cflags=STRICT):
    run("make", "-s", "-j2", "-C", folder, f"CFLAGS={cflags}", *arguments)
    return folder


def python_side(folder, name="model"):
    """The globals of the export's Python file."""
    return runpy.run_path(str(folder / f"{name}.py"))


class Twins:
    """A module and its export, which are called alike and must answer alike."""

    def __init__(self, graph, folder, *arguments, **options):
        self.module = nox.compile(graph, backend="c", **options)
        self.folder = make(self.module.export_c(folder), *arguments)
        side = python_side(folder)
        self.model, self.error = side["Model"](), side["Error"]

    def agree(self, *inputs):
        expected, found = self.module(*inputs), self.model(*map(np.asarray, inputs))
        assert list(found) == list(expected)
        for name, right in expected.items():
            torch.testing.assert_close(torch.from_numpy(found[name]), right, rtol=0, atol=0, equal_nan=True)
        return found

    def refuse(self, *inputs, match):
        with pytest.raises(nox.NoxError):
            self.module(*inputs)
        with pytest.raises(self.error, match=match):
            self.model(*map(np.asarray, inputs))

    def reset(self):
        self.module.reset_state()
        self.model.reset_state()
