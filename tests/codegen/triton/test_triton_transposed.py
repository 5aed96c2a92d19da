"""Matmuls by the transpose of weights that another matmul keeps, and of a transposed left operand."""

from dataclasses import replace

import pytest
import torch

import nox
from bench import cubins
from tests.codegen.triton.cases import Case, at
from tests.codegen.triton.quantised_cases import weights_of
from tests.support import N, trace


def floats(shape, dtype):
    data = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 16).to(dtype)
    return lambda: nox.constant(data).cast("float32")


def forms(outputs, inputs):
    shape, grid = (outputs, inputs), (outputs, -(-inputs // 32))
    return {
        "float32": floats(shape, torch.float32),
        "bfloat16": floats(shape, torch.bfloat16),
        "int8": weights_of(shape, (outputs,), axis=0),
        "int4": weights_of(shape, grid, 4, block_size=32),
    }


def both_ways(weights):
    return lambda x, g: (nox.linear(x, weights()), (g @ weights()).relu())


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(70, 140, (40, 1)), (520, 24, (9,))])
@pytest.mark.parametrize("form", forms(1, 1))
def test_a_matmul_by_the_transpose_is_right_and_reads_the_same_weights(form, outputs, inputs, rows):
    weights = forms(outputs, inputs)[form]
    case = Case(both_ways(weights), [(N, inputs), (N, outputs)], at(*zip(rows)))
    module = case.check(backend="triton")
    once = trace(lambda x: nox.linear(x, weights()), (9, inputs))
    assert module.plan.weight_bytes == nox.plan(once, backend="triton").weight_bytes
    assert not module.library_calls


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", forms(1, 1))
def test_siblings_that_are_also_read_transposed_are_kept_once(form, dtype):
    layers = [forms(outputs, 128)[form] for outputs in (128, 64, 96)]

    def forward(x):
        return [nox.linear(x, weights()) for weights in layers]

    def with_gradient(x):
        ys = forward(x)
        return *ys, *nox.grad(sum(y.tanh().sum() for y in ys), [x])

    graphs = (trace(model, (N, 128), domain={N: (1, 300)}) for model in (forward, with_gradient))
    once, found = (nox.plan(graph, device="cuda", dtype=dtype).weight_bytes["cuda"] for graph in graphs)
    assert found <= 1.02 * once


def test_a_transposed_left_operand_with_a_symbolic_k_is_right():
    case = Case(lambda g, x: g.t() @ x, [(N, 24), (N, 40)], at((70,), (1,), (0,)))
    assert not case.check(backend="triton").library_calls


@pytest.mark.slow
def test_they_build_without_spills_with_wide_loads_and_tensor_cores():
    rows, layers = {N: (1, 1024)}, forms(1536, 576)
    graphs = {
        "float32": trace(both_ways(layers["int8"]), (N, 576), (N, 1536), domain=rows),
        "float16": trace(both_ways(layers["int4"]), (N, 576), (N, 1536), domain=rows),
        "bfloat16": trace(lambda g, x: g.t() @ x, (N, 256), (N, 128), domain=rows),
    }
    programs = [cubins.program_of(graph, dtype) for dtype, graph in graphs.items()]
    checked = cubins.check([replace(each, steps=each.steps[-1:]) for each in programs])
    assert [each.problems for each in checked] == [[]] * len(checked)
    built = {(type(each.launch.kernel.template.op).__name__, each.gpu.name) for each in checked}
    assert built == {(op, gpu) for op in ("TransposedDecodingMatmul", "TiledMatmul") for gpu in ("sm_80", "sm_90")}
