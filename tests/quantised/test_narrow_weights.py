"""16-bit constants that are cast to float32 stay 16-bit, and give the results of their float32 copies."""

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.graph.freeze import freeze
from tests.support import N, assert_results, trace

NARROW = [torch.bfloat16, torch.float16]


def widened(data):
    return nox.constant(data).cast("float32")


def constants(graph):
    return [x.constant for node in freeze(graph).body.walk() for x in node.inputs if x.constant is not None]


def weight_bytes(graph, **options):
    return sum(nox.plan(graph, **options).weight_bytes.values())


def tied_model(table):
    """A branch on many rows, and a loop on one."""
    with nox.Graph("tied", domain={N: (1, 20)}) as graph:
        ids, weights = nox.Tensor("ids", (N,), "int64"), widened(table)
        with nox.If(ids[0] > 0) as choice:
            with choice.then() as branch:
                branch.add_output(nox.linear(nox.embedding(ids, weights), weights))
            with choice.else_() as branch:
                branch.add_output(nox.zeros(N, len(table)))
        loop = nox.Loop(2)
        loop.init_inputs = [choice.output[:1]]
        with loop.body() as body:
            body.add_output(nox.linear(body.inputs[0][:, : table.shape[1]], weights))
        graph.add_output(choice.output, "many")
        graph.add_output(loop.output, "one")
    return graph


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_branches_loops_and_lookups_share_one_16_bit_copy(dtype, target):
    table = (torch.randn(192, 72) / 8).to(dtype)
    graph, wide = tied_model(table), table.float()
    assert {data.dtype for data in constants(graph) if data.numel() > 64} == {dtype}
    if target["backend"] != "reference":
        assert weight_bytes(graph, **target) < table.nbytes * 1.05
    module = nox.compile(graph, **target)
    for n in (1, 3, 20):
        ids = torch.randint(1, 192, (n,))
        many = wide[ids] @ wide.T
        assert_results(module(ids.to(target.get("device", "cpu"))), (many, (many[:1, :72] @ wide.T)[:, :72] @ wide.T))


@pytest.mark.parametrize("arch", ["native", "portable"])
def test_every_16_bit_number_is_widened_exactly(arch):
    numbers = [torch.arange(-(2**15), 2**15).short().view(dtype) for dtype in NARROW]
    weights = [torch.stack([each, torch.zeros_like(each)]) for each in numbers]
    module = nox.compile(trace(lambda x: [x @ widened(w) for w in weights], (N, 2), domain={N: (1, 4)}), arch=arch)
    for n in (1, 4):
        assert_results(module(torch.ones(n, 2)), [each.float().expand(n, -1) for each in numbers], rtol=0, atol=0)


def test_other_users_and_siblings_get_the_same_values(target):
    a, c, stack, filters = (
        torch.randn(shape).bfloat16() for shape in [(67, 64), (67, 80), (3, 67, 70), (32, 16, 3, 3)]
    )

    def model(ops, wide, x, image):
        siblings = x @ wide(a) + 1, x @ wide(c)
        picked = x @ wide(stack)[x.shape[0] % 3], x @ wide(stack), wide(a.T) @ x.T, wide(a)[: x.shape[0]] * 2
        return *siblings, *picked, ops.conv2d(image, wide(filters), padding=1)

    graph = trace(lambda *xs: model(nox, widened, *xs), (N, 67), (1, 16, 8, 8), domain={N: (1, 9)})
    module = nox.compile(graph, **target)
    for n in (2, 9):
        inputs = torch.randn(n, 67), torch.randn(1, 16, 8, 8)
        found = module(*(x.to(target.get("device", "cpu")) for x in inputs))
        assert_results(found, model(F, torch.Tensor.float, *inputs), atol=1e-4)


def test_a_weight_that_float16_cannot_hold_keeps_its_matmul_wide():
    weights, x = (torch.randn(64, 64) * 1e6).bfloat16(), torch.randn(2, 64)
    module = nox.compile(trace(lambda x: x @ widened(weights), x.shape), dtype="float16", backend="reference")
    assert_results(module(x), x @ weights.float(), atol=10)


@pytest.mark.parametrize("scheme", ["int8", "int4", "static-int8"])
def test_quantising_them_is_quantising_their_float32_copies(scheme):
    table, hidden, ids = torch.randn(160, 64).bfloat16(), torch.randn(64, 64).half(), torch.tensor([3, 159, 0])

    def results(wide):
        def model(ids):
            tied = wide(table)
            return nox.linear(nox.linear(nox.embedding(ids, tied), wide(hidden)), tied)

        small = nox.quantize(trace(model, ((3,), "int64")), scheme, [ids])
        assert max(data.numel() for data in constants(small) if data.is_floating_point()) <= 160
        return nox.compile(small, backend="reference")(ids)["y0"]

    torch.testing.assert_close(results(widened), results(lambda data: nox.constant(data.float())))


def test_learned_weights_whose_peak_is_one_by_chance_are_quantised():
    weights = (torch.randn(64, 64) / 8).bfloat16()
    weights[3, 5] = 1
    assert not nox.quantize(trace(lambda x: x @ widened(weights), (2, 64)), "int8").quantization.left_in_float
