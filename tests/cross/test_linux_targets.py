"""Exports that reach every template and microkernel give the module's results under QEMU, on NEON and on 32 bits."""

import functools
import shutil

import numpy as np
import pytest
import torch

import nox
from tests.codegen.c.template_models import MODELS, ROWS
from tests.export.support import make, run
from tests.fuzz.checks import TOLERANCE

TARGETS = {  # the compiler, the module's arch, and each emulator to run the program in
    "neon": ("aarch64-linux-gnu-gcc", "armv8-a", ["qemu-aarch64 -cpu cortex-a53", "qemu-aarch64 -cpu cortex-a76"]),
    "armhf": ("arm-linux-gnueabihf-gcc", None, ["qemu-arm"]),
    "i686": ("i686-linux-gnu-gcc", None, ["qemu-i386"]),
}


@functools.cache
def compiled(model):
    graph, inputs = model()
    return graph, nox.compile(graph, backend="c"), inputs


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("target", TARGETS)
def test_an_export_gives_the_results_of_the_module(target, model, tmp_path):
    (compiler, arch, emulators), (graph, module, inputs) = TARGETS[target], compiled(model)
    if missing := [tool for tool in (compiler, emulators[0].split()[0]) if not shutil.which(tool)]:
        pytest.skip(f"needs {missing}")
    exported = nox.compile(graph, backend="c", arch=arch) if arch else module
    folder = make(exported.export_c(tmp_path / "c"), f"CC={compiler}", "LDFLAGS=-static")
    for n in ROWS:
        given = inputs(n)
        paths = [tmp_path / f"x{i}.npy" for i in range(len(given))]
        for path, x in zip(paths, given):
            np.save(path, x.numpy())
        for emulator in emulators:
            run(*emulator.split(), folder / "model_run", folder / "weights.bin", tmp_path / "out", *paths)
            for i, (name, right) in enumerate(module(*given).items()):
                found = torch.from_numpy(np.load(tmp_path / f"out/{i}.npy"))
                tolerance = TOLERANCE if right.is_floating_point() else 0  # other lanes add in another order
                torch.testing.assert_close({name: found}, {name: right}, rtol=tolerance, atol=tolerance)
