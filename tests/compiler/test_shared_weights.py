import functools

import pytest
import torch

import nox
import nox.functional as F
from tests.graph.flow import cond
from tests.support import N, assert_results, trace

WEIGHT = torch.randn(64, 96)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_branches_and_gears_share_one_copy_of_a_weight(backend):
    def model(x):
        return cond(x.sum() > 0, lambda: x @ WEIGHT, lambda: x.exp() @ WEIGHT.clone())

    module = nox.compile(trace(model, (N, 64), domain={N: (1, 9)}), backend=backend, gears=[{N: 4}])
    assert module.plan.weight_bytes["cpu"] < 1.4 * WEIGHT.nbytes
    x = torch.rand(4, 64)
    assert_results(module(x), x @ WEIGHT, atol=1e-4)
    assert_results(module(-x), (-x).exp() @ WEIGHT, atol=1e-4)


def test_weights_that_differ_in_one_element_stay_apart():
    other, x = WEIGHT.clone(), torch.randn(64, 96)
    other[33, 1] += 1
    assert_results(nox.compile(trace(lambda x: (x * WEIGHT, x * other), (64, 96)))(x), (x * WEIGHT, x * other))


def test_modules_that_are_compiled_together_share_their_weights(tmp_path):
    graphs = {
        "one": trace(lambda x: x @ WEIGHT, (4, 64)),
        "many": trace(lambda x: x.relu() @ WEIGHT, (N, 64), domain={N: (1, 9)}),
    }
    modules, x = nox.compile_together(graphs, gears={"many": [{N: 2}]}, threads=1), torch.randn(4, 64)
    one, many = (module.compiled.executable.weights for module in modules.values())
    assert one is many and len(one.blobs["cpu"]) == nox.plan(graphs["one"]).weight_bytes["cpu"]
    modules["many"].save(tmp_path)
    assert_results(modules["one"](x), x @ WEIGHT, atol=1e-4)
    assert_results(nox.load(tmp_path)(x), x.relu() @ WEIGHT, atol=1e-4)
    with pytest.raises(nox.InputError, match="same names"):
        nox.compile_together(graphs, gears={"other": []})


def language_model(table, head):
    """The looked-up rows, and their logits. `table` and `head` make the two matrices."""

    def model(ids):
        rows = F.embedding(ids, table())
        return rows, rows @ head().transpose(0, 1)

    return trace(model, ((N,), "int64"), domain={N: (1, 9)})


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize(("scheme", "stored_twice"), [(None, True), ("int8", True), ("dynamic-int8", False)])
def test_an_embedding_reads_the_copy_that_the_output_head_uses(backend, scheme, stored_twice):
    table, ids = torch.randn(301, 126), torch.tensor([0, 300, 17, 299])
    head = table.T.contiguous().T if stored_twice else table
    constant = functools.cache(nox.constant)
    graph = language_model(lambda: constant(table), lambda: constant(head))
    graph = nox.quantize(graph, scheme) if scheme else graph
    module = nox.compile(graph, backend=backend)
    assert module.plan.weight_bytes["cpu"] < 1.3 * table.numel() * (1 if scheme else 4)
    result, expected = module(ids), nox.compile(graph, backend="reference")(ids)
    assert torch.equal(result["y0"], expected["y0"])
    assert_results(result, tuple(expected.values()), atol=1e-3)
    with pytest.raises(nox.InputError):
        module(torch.tensor([301]))  # in the padding of the last panel


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_an_embedding_reads_a_head_of_four_bits(backend):
    values, scale, ids = torch.randint(-8, 8, (301, 125), dtype=torch.int8), torch.rand(301), torch.tensor([300, 1])

    def table():
        return F.dequantize_linear(nox.constant(values), scale, axis=0)

    module, expected = nox.compile(language_model(table, table), backend=backend), values * scale[:, None]
    assert module.plan.weight_bytes["cpu"] < 0.7 * values.numel()
    assert_results(module(ids), (expected[ids], expected[ids] @ expected.T), atol=1e-3)


def test_a_table_that_differs_from_the_head_in_its_last_element_stays_apart():
    table, ids = torch.randn(301, 126), torch.tensor([300])
    head = table.clone()
    head[-1, -1] += 1
    module = nox.compile(language_model(lambda: nox.constant(table), lambda: nox.constant(head)))
    assert_results(module(ids), (table[ids], table[ids] @ head.T), atol=1e-3)
