"""What generated C asks of its process: threads, stack and mapped libraries."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.codegen.c import toolchain
from nox.runtime import cache
from tests.support import M, N, assert_results, trace

ON_SMALL_STACKS = """
import sys, threading, torch, nox
inputs, expected = torch.load(sys.argv[2])
module, found = nox.load(sys.argv[1], threads=3), []
threading.stack_size(128 * 1024)
thread = threading.Thread(target=lambda: found.extend(module(*inputs).values()))
thread.start()
thread.join()
torch.testing.assert_close(found, expected, rtol=0, atol=0)
"""


def large_frames():
    """A graph with each kind of kernel that works in large arrays, some inputs, and its results."""
    small, wide = torch.randn(64, 64, 3, 3) / 24, torch.randn(128, 16, 7, 7) / 28
    values, scale = torch.randint(-99, 99, (512, 80), dtype=torch.int8), torch.tensor(0.001)

    def model(lib, weight):
        return lambda image, x, row: (
            lib.conv2d(image, small, padding=1),
            lib.conv2d(image[:, :16], wide, padding=3),
            lib.scaled_dot_product_attention(x, x, x) @ weight(),
            (row.tanh() * 3).softmax(-1),
        )

    specs = (1, 64, 40, 40), (2, N, 512), (M, 32000)
    graph = trace(model(nox, lambda: nox.dequantize_linear(values, scale)), *specs, domain={N: (1, 9000), M: (1, 8)})
    inputs = [torch.randn(1, 64, 40, 40), torch.randn(2, 150, 512), torch.randn(8, 32000)]
    return graph, inputs, model(F, lambda: values * scale)(*inputs)


def test_kernels_run_on_threads_with_small_stacks(tmp_path):
    graph, inputs, expected = large_frames()
    module = nox.compile(graph, backend="c", threads=3)
    assert_results(found := module(*inputs), expected, atol=1e-4)
    assert module.plan.thread_scratch_bytes == nox.plan(graph).thread_scratch_bytes > toolchain.STACK_BYTES
    module.save(tmp_path / "saved")
    torch.save((inputs, list(found.values())), tmp_path / "data.pt")
    command = [sys.executable, "-c", ON_SMALL_STACKS, tmp_path / "saved", tmp_path / "data.pt"]
    subprocess.run(command, env=os.environ | {"OMP_STACKSIZE": "128K"}, check=True)


@pytest.mark.skipif("x86_64" not in toolchain.cpu_features(), reason="builds for AVX-512, whose arrays are largest")
def test_the_compiler_reports_less_stack_than_the_limit_for_the_deepest_call(tmp_path, monkeypatch):
    frames = {}

    def collect(folder):
        for report in folder.glob("*.su"):
            frames.setdefault(report.stem.startswith("tiles"), []).extend(
                map(str.split, report.read_text().splitlines())
            )

    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "_require_small_frames", collect)
    nox.compile(large_frames()[0], backend="c", arch="x86-64-v4")
    assert not [frame for each in frames.values() for frame in each if frame[-1] == "dynamic"]
    generated, microkernels = (sorted(int(frame[-2]) for frame in frames[key]) for key in (False, True))
    assert sum(generated[-2:]) + sum(microkernels[-4:]) < toolchain.STACK_BYTES


def test_short_sequences_and_matmuls_work_in_small_arrays():
    values = torch.randint(-99, 99, (32, 40), dtype=torch.int8)

    def model(x):
        return nox.scaled_dot_product_attention(x, x, x) @ nox.dequantize_linear(values, torch.tensor(0.01))

    module = nox.compile(trace(model, (2, N, 32), domain={N: (1, 7)}), backend="c")
    lengths = dict(re.findall(r"float (\w+)\[(\d+)\]", "".join(kernel.source for kernel in module.kernels)))
    assert int(lengths["wide_keys"]) == 7 * 32 and int(lengths["decoded"]) <= 32 * 48
    x = torch.randn(2, 7, 32)
    assert_results(module(x), F.scaled_dot_product_attention(x, x, x) @ (values * 0.01), atol=1e-4)


def test_a_kernel_with_too_large_a_frame_is_not_built():
    source = "int use(char *); int large(void) { char room[70000]; return use(room); }"
    with pytest.raises(nox.CompileError, match=r"large needs 700\d\d bytes of stack"):
        toolchain.build_library([], source, toolchain.architectures([])[0])


def test_threads_are_bounded_however_they_are_asked_for(monkeypatch, tmp_path):
    graph, x = trace(lambda x: x * 2, (1 << 20,)), torch.ones(1 << 20)
    module = nox.compile(graph, backend="c")
    module.save(tmp_path)
    for make in (lambda: nox.compile(graph, threads=100_000), lambda: nox.load(tmp_path, threads=100_000)):
        with pytest.raises(nox.InputError, match=r"threads is 100000.*1024"):
            make()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 100_000)
    for each in (module, nox.load(tmp_path, threads=1024)):
        assert torch.equal(each(x)["y0"], x * 2)
        assert each.instance.code["cpu"].threads() <= max(16, os.cpu_count())


def test_a_library_is_unmapped_with_its_last_module():
    module, x = nox.compile(trace(lambda x: x * 12.25, (1 << 20,)), backend="c", threads=2), torch.ones(1 << 20)
    image = module.compiled.executable.binaries["cpu"].architectures[0].library.content
    compiled, clone = module.compiled, module.clone()

    def is_mapped():
        gc.collect()
        return cache.key_of(image) in Path("/proc/self/maps").read_text()

    del module
    assert is_mapped() and clone(x)["y0"][-1] == 12.25
    del clone
    assert not is_mapped()
    assert nox.Module(compiled, None, {})(x)["y0"][-1] == 12.25
