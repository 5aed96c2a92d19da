"""Matmuls that read run-time weights where they lie, or the packed weights of their transpose."""

import dataclasses

import pytest
import torch

import nox
from nox.codegen.c import toolchain
from nox.ops.linear import Matmul
from nox.runtime.cpu import native
from tests.codegen.c.test_c_matmuls import RUNNABLE, kernel_sources
from tests.fuzz.subject import emit
from tests.guard_pages import between_guard_pages
from tests.support import K, M, N, assert_results, check, trace

FORMS = ["float32", "float16", "bfloat16", "int8", "int4", "int4 with one zero point", "int4 by blocks of rows"]


def frozen(form, outputs, inputs):
    """A function that makes the weights `[outputs, inputs]` in an open graph, and their values."""
    if not form.startswith("int"):
        data = (torch.randn(outputs, inputs) / 16).to(getattr(torch, form))
        return lambda: nox.constant(data).cast("float32"), data.float()
    levels, block = (256, inputs) if form == "int8" else (16, 32)
    grid = (outputs, -(-inputs // block))
    values, scale = torch.randint(levels, (outputs, inputs), dtype=torch.uint8), torch.rand(grid) / levels / 4
    zero = torch.full(grid, 8, dtype=torch.uint8) if "one" in form else torch.randint(levels, grid, dtype=torch.uint8)
    scale = scale.bfloat16() if "one" in form else scale
    scales, zeros = (each.float().repeat_interleave(block, 1)[:, :inputs] for each in (scale, zero))
    blocks = None if form == "int8" else block
    return lambda: nox.dequantize_linear(nox.constant(values), scale, zero, 1, blocks, "float32"), (
        values - zeros
    ) * scales


def forward(form, x, w):
    return emit(lambda b, *both: b.emit(Matmul(quantises_rows="rows" in form), *both), x, w.t())


def weight_bytes(function, *specs, **options):
    return nox.plan(trace(function, *specs, domain={N: (1, 600)}), backend="c", **options).weight_bytes["cpu"]


def test_run_time_weights_are_right_either_way_round_and_need_no_arena():
    def model(x, by_rows, by_columns, bias):
        return (x @ by_rows + bias).relu(), x @ by_columns.t()

    specs, domain = [(N, K), (K, M), (M, K), (M,)], {N: (0, 600), K: (0, 1100), M: (0, 300)}
    module = nox.compile(trace(model, *specs, domain=domain), backend="c", threads=3)
    assert module.plan.arena_bytes["cpu"] == 0
    sizes = [(1, 1, 1), (5, 1100, 3), (16, 373, 130), (17, 8, 300), (523, 377, 137), (31, 0, 9), (0, 3, 5), (40, 3, 0)]
    for at_end, (n, k, m) in enumerate(sizes * 2):
        inputs = [torch.randn(shape) for shape in [(n, k), (k, m), (m, k), (m,)]]
        found = module(*(between_guard_pages(x, at_end >= len(sizes)) if x.numel() else x for x in inputs))
        assert_results(found, [y.float() for y in model(*(x.double() for x in inputs))], atol=1e-4)


def test_stacks_and_slices_of_run_time_weights_are_read_where_they_lie():
    def model(x, w):
        return x @ w[:, 3:40, 1:21], x @ w[:, 5:25, :37].transpose(1, 2)

    points = [{N: 2}, {N: 39}]
    module = check(model, model, (3, N, 37), (3, 41, 43), domain={N: (1, 40)}, points=points, backend="c", debug=True)
    assert module.plan.arena_bytes["cpu"] == 0


def test_run_time_weights_are_packed_once_for_a_loop_and_for_several_matmuls():
    def looped(x, w):
        loop = nox.Loop(max_iter=5)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            body.add_output((body.inputs[0] @ w.t()).tanh())
        return loop.outputs[0]

    def unrolled(x, w):
        for _ in range(5):
            x = (x @ w.t()).tanh()
        return x

    for model in (looped, unrolled):
        module = check(model, unrolled, (16, 32), (32, 32), backend="c", atol=1e-2)
        assert "nox_stage" not in kernel_sources(module)
        assert module.stats.launches <= 1 + 2 * 5 + 2


def test_state_that_a_matmul_reads_is_not_overwritten_by_its_epilogue():
    w, x = torch.randn(70, 600) / 9, torch.randn(70, 70) / 9
    with nox.Graph() as graph:
        graph.add_state("w", nox.Tensor("w", (70, 600)), w)
        state = graph.get_state("w")
        graph.update_state("w", state - nox.Tensor("x", (70, 70)) @ state)
        graph.add_output(state[0, 0] + 0, "corner")
    module = nox.compile(graph, backend="c")
    module(x)
    torch.testing.assert_close(module.state["w"], w - x @ w)


@pytest.mark.parametrize("form", FORMS)
def test_weights_that_are_also_read_transposed_and_looked_up_exist_once(form):
    weights, data = frozen(form, 555, 150)

    def model(x, g, ids):
        w = weights()
        return forward(form, x, w), (g @ w) * torch.linspace(1, 2, 150), nox.embedding(ids, w)

    specs = (N, 150), (N, 555), ((N,), "int64")
    module = nox.compile(trace(model, *specs, domain={N: (1, 600)}), backend="c", threads=3)
    once = weight_bytes(lambda x: forward(form, x, weights()), (N, 150))
    assert module.plan.weight_bytes["cpu"] < 1.3 * once  # the lookup has its own scales
    assert module.plan.arena_bytes["cpu"] < 1024
    for rows in (1, 7, 9, 517):
        x, g, ids = torch.randn(rows, 150), torch.randn(rows, 555), torch.randint(555, (rows,))
        y, gradient, found = module(x, g, ids).values()
        torch.testing.assert_close(y, x @ data.T, rtol=0, atol=0.1 if "rows" in form else 2e-5)
        torch.testing.assert_close(gradient, g @ data * torch.linspace(1, 2, 150), rtol=0, atol=1e-4)
        torch.testing.assert_close(found, data[ids])


@pytest.mark.parametrize("arch", [*RUNNABLE[1:], "neon tiles", "packed for wider vectors"])
def test_staged_matmuls_are_right_on_each_architecture_that_runs_here(arch, monkeypatch):
    neon = next(each for each in toolchain.ARCHITECTURES if each.name == "armv8-a")
    stand_in = dataclasses.replace(neon, name="neon tiles", features=frozenset(), flags=())
    monkeypatch.setattr(toolchain, "ARCHITECTURES", (*toolchain.ARCHITECTURES, stand_in))
    if arch == "packed for wider vectors":
        if "avx2" not in native.cpu_features():
            pytest.skip("needs AVX2")
        older = frozenset(feature for feature in native.cpu_features() if "avx512" not in feature)
        monkeypatch.setattr(native, "cpu_features", lambda: older)
        arch = ["x86-64-v4", "x86-64-v3"]
    (floats, a), (nibbles, b) = frozen("float32", 70, 150), frozen("int4", 70, 150)

    def model(first, second):
        return lambda x, w: (x @ first().t() @ first(), x @ second().t() @ second(), x @ w.t() @ w)

    options = {"domain": {N: (1, 40)}, "points": [{N: 5}, {N: 39}], "backend": "c", "arch": arch, "atol": 3e-4}
    module = check(model(floats, nibbles), model(lambda: a, lambda: b), (N, 150), (21, 150), **options)
    assert sum("nox_stage" in kernel.source for kernel in module.kernels) == 4


def test_equal_weights_are_shared_after_narrowing_and_unequal_ones_are_not():
    w = torch.randn(96, 64) / 8
    other = w.clone()
    other[41, 13] += 1
    assert weight_bytes(lambda x: x @ w.T @ w, (N, 64), dtype="bfloat16") == w.numel() * 2
    assert weight_bytes(lambda x: x @ w.T.contiguous() @ w, (N, 64)) == w.nbytes
    check(lambda x: x @ w.T @ other, lambda x: x @ w.T @ other, (9, 64), backend="c")


def test_a_matrix_of_a_stack_that_a_loop_takes_is_shared_too():
    stack = torch.randn(3, 64, 48) / 8

    def looped(x):
        loop = nox.Loop(max_iter=3)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            w = nox.constant(stack)[loop.iteration]
            body.add_output((body.inputs[0] @ w.t()).tanh() @ w)
        return loop.outputs[0]

    def unrolled(x):
        for w in stack:
            x = (x @ w.T).tanh() @ w
        return x

    module = check(looped, unrolled, (30, 48), backend="c")
    assert module.plan.weight_bytes["cpu"] == stack.nbytes


def test_staged_matmuls_keep_their_digits_at_a_long_k():
    w, x, g = torch.rand(70000, 16), torch.rand(1, 16), torch.rand(30, 70000)
    graph = trace(lambda x, g, v: (x @ w.T, g @ w, g @ v), (1, 16), (N, 70000), (70000, 16), domain={N: (1, 30)})
    module = nox.compile(graph, backend="c")
    for rows in (3, 30):
        for found in list(module(x, g[:rows], w).values())[1:]:
            torch.testing.assert_close(found.double(), g[:rows].double() @ w.double(), rtol=5e-7, atol=0)
