"""A module's architectures share kernels that were printed for the widest vectors, and each must run them rightly."""

import functools
import pickle
import re

import pytest
import torch

import nox
from nox.codegen.c import toolchain
from nox.codegen.render import read
from nox.runtime.cpu import native
from tests.codegen.c.template_models import MODELS, ROWS
from tests.fuzz.checks import TOLERANCE
from tests.processors import tiny_processor

pytestmark = pytest.mark.skipif("avx2" not in native.cpu_features(), reason="needs AVX2")
NARROWER = ("x86-64-v3", "x86-64")


@functools.cache
def compiled(model):
    graph, inputs = model()
    with tiny_processor(1 << 20):
        return nox.compile(graph, backend="c", arch=["x86-64-v4", *NARROWER]), graph, inputs


@pytest.mark.slow
def test_the_models_reach_every_template_and_microkernel():
    modules = [compiled(model)[0] for model in MODELS]
    text = "".join(kernel.source for module in modules for kernel in module.kernels)
    headers = "".join(
        read(f"kernels/c/{name}.h") for name in ("tile", "staged", "outer", "winograd", "depthwise", "attention")
    )
    declared = re.findall(r"^NOX_KERNEL \w+ (\w+)\(", headers, re.M)
    marks = [
        "nox_sort(",
        "nox_offer(",
        "double running NOX_UNUSED =",
        "running[BLOCK]",
        "areas[kept]",
        "FIELDS",
        "nox_next_segment(segment",
    ]
    assert {*declared} <= {*re.findall(r"\w+", text)} | {"nox_decode"}  # which other microkernels call
    assert [mark for mark in marks if mark not in text] == []


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", NARROWER)
def test_a_narrower_architecture_gives_the_results_of_the_reference(name, model, monkeypatch):
    (module, graph, inputs), (architecture,) = compiled(model), toolchain.architectures([name])
    monkeypatch.setattr(native, "cpu_features", lambda: architecture.features)
    shared, reference = pickle.loads(pickle.dumps(module)), nox.compile(graph, backend="reference")
    for given in map(inputs, ROWS):
        torch.testing.assert_close(dict(shared(*given)), dict(reference(*given)), rtol=TOLERANCE, atol=TOLERANCE)
