import pytest
import torch
import torch.nn.functional as F

import nox
from nox.graph.freeze import freeze
from nox.passes.precision import lower_precision
from tests.support import N, trace

DOMAIN = {N: (1, 4000)}
TOLERANCE = {"float16": 3e-3, "bfloat16": 3e-2}  # a few roundings to 11 and to 8 bits
LOWEST = torch.finfo(torch.float32).min


def types(function, *specs, dtype="float16"):
    """The types of the results of each kind of node."""
    found = {}
    for node in lower_precision(freeze(trace(function, *specs, domain=DOMAIN)), dtype).body.walk():
        found.setdefault(node.op.label, set()).update(str(value.dtype) for value in node.outputs)
    return found


def assert_near(function, expected, inputs, specs, dtype="float16", **options):
    module = nox.compile(trace(function, *specs, domain=DOMAIN), dtype=dtype, **(options or {"backend": "reference"}))
    found, wanted = module(*inputs)["y0"].cpu(), expected(*inputs)
    assert found.dtype is torch.float32
    assert 0 < (found - wanted).norm() / wanted.norm() < TOLERANCE[dtype]
    return module


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_a_conv_block_is_stored_narrow_and_stays_near(target, dtype):
    first, second, bias = torch.randn(8, 3, 3, 3) / 5, torch.randn(8, 8, 3, 3) / 8, torch.randn(8)

    def net(ops):
        def block(x):
            y = ops.relu(ops.conv2d(x, first, bias, padding=1))
            return ops.relu(ops.conv2d(y, second, bias, padding=1) + y).mean((2, 3))

        return block

    found = types(net(nox), (2, 3, 6, 6), dtype=dtype)
    assert found["conv"] == found["add"] == {dtype} and found["sum"] == {"float32"}
    assert_near(net(nox), net(F), [torch.randn(2, 3, 6, 6)], [(2, 3, 6, 6)], dtype, **target)


def test_weights_and_arena_shrink():
    weights = [torch.randn(64, 64) for _ in range(3)]
    graph = trace(lambda x: ((x @ weights[0]).relu() @ weights[1]).relu() @ weights[2], (N, 64), domain=DOMAIN)
    wide, narrow = (nox.plan(graph, backend="triton", device="cuda", dtype=dtype) for dtype in (None, "float16"))
    assert narrow.weight_bytes["cuda"] * 2 == wide.weight_bytes["cuda"]
    table_bytes = 256  # of the dims
    assert (narrow.arena_bytes["cuda"] - table_bytes) * 2 == wide.arena_bytes["cuda"] - table_bytes


def test_statistics_do_not_overflow():
    w = torch.randn(16, 16) * 500  # the squares of the matmul pass 65504

    def net(x):
        y = x @ w
        return y * ((y * y).mean(-1, keepdim=True) + 1e-12).rsqrt()

    assert_near(net, net, [torch.randn(3, 16)], [(N, 16)])


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("by_selection", [False, True])
@pytest.mark.parametrize("attends", [False, True])
def test_a_row_that_is_wholly_masked_stays_finite(dtype, by_selection, attends):
    def net(ops):
        def attention(x, mask):
            scores = x @ x.transpose(-1, -2) * 0.1
            scores = ops.where(mask > 0, scores, LOWEST) if by_selection else scores + (1 - mask) * LOWEST
            return scores.softmax(-1) @ x if attends else scores.softmax(-1)

        return attention

    mask = torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]]).view(2, 1, 4)
    specs = [(2, 4, 8), (2, 1, 4)]
    assert ("attention" in types(net(nox), *specs, dtype=dtype)) == attends
    assert_near(net(nox), net(torch), [torch.randn(2, 4, 8), mask], specs, dtype)


def test_a_tiny_floor_is_not_rounded_to_zero():
    w = torch.randn(4, 4)
    module = nox.compile(
        trace(lambda x: 1 / (x @ w).abs().clamp(min=1e-12), (1, 4)), dtype="float16", backend="reference"
    )
    torch.testing.assert_close(module(torch.zeros(1, 4))["y0"], torch.full((1, 4), 1e12))


def test_positions_are_not_rounded():
    frequencies, w = torch.rand(1, 4), torch.randn(4, 4)

    def net(x, positions):
        counted = nox.arange(N).cast("float32").reshape(-1, 1)
        return x @ w, positions.cast("float32") @ frequencies, nox.cat([counted] * 4, 1) @ w

    graph = trace(net, (N, 4), ((N, 1), "int64"), domain=DOMAIN)
    positions = torch.arange(4000).view(-1, 1)
    found = nox.compile(graph, dtype="bfloat16", backend="reference")(torch.randn(4000, 4), positions)
    torch.testing.assert_close(found["y1"], positions.float() @ frequencies)
    torch.testing.assert_close(found["y2"], positions.float().repeat(1, 4) @ w)


@pytest.mark.parametrize(
    ("table", "stored"), [(torch.randn(512, 8), "float16"), (torch.arange(4096.0).view(512, 8), "float32")]
)
def test_embeddings_are_narrowed_but_tables_of_whole_numbers_are_not(table, stored):
    assert types(lambda ids: nox.embedding(ids, table), ((N,), "int64"))["gather"] == {stored}


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_indices_and_coordinates_held_in_floats_are_not_rounded(dtype):
    w, labels, table = torch.randn(8, 8) / 30, torch.arange(3000.0, 3008).view(8, 1), torch.arange(2001.0, 2065)

    def net(x, seen):
        y, chosen = x @ w, (x > 0).cast("float32") @ table.view(8, 8)
        counts = (seen.cast("float32") @ torch.ones(2049, 2)).cast("int64")
        return nox.cat([y, labels], 1)[:, 8], nox.where(y > 0, labels, y).amax(1), y + 100.5, chosen, counts

    graph = trace(net, (8, 8), ((1, 2049), "bool"))
    inputs = torch.randn(8, 8), torch.ones(1, 2049, dtype=torch.bool)
    found, wanted = (nox.compile(graph, backend="reference", dtype=each)(*inputs) for each in (dtype, None))
    torch.testing.assert_close(list(found.values()), list(wanted.values()), rtol=0, atol=0.01)
    assert types(net, (8, 8), ((1, 2049), "bool"), dtype=dtype)["matmul"] == {dtype, "float32"}


def test_scores_are_scaled_before_they_overflow_where_attention_is_not_recovered():
    def net(x):
        return (x @ x.transpose(-1, -2) / 20).softmax(-1) @ x

    assert types(net, (2, 4, 400))["matmul"] == {"float16"}
    assert_near(net, net, [torch.randn(2, 4, 400) * 20], [(2, 4, 400)])


def test_weights_beyond_the_range_keep_their_matmul_wide():
    w = torch.randn(4, 4) * 1e6
    assert types(lambda x: x @ w, (N, 4))["matmul"] == {"float32"}


def test_matmuls_inside_control_flow_are_narrowed(target):
    w = torch.randn(8, 8) / 3

    def net(x):
        outer, loop = x.tanh(), nox.Loop(max_iter=3)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            branch = nox.If(loop.iteration > 0)
            with branch:
                with branch.then() as g:
                    g.add_output(outer @ w + body.inputs[0] @ w)
                with branch.else_() as g:
                    g.add_output(body.inputs[0] @ w + outer)
            body.add_output(branch.output)
        return loop.outputs[0] @ w + outer

    def expected(x):
        y = x @ w + x.tanh()
        for _ in range(2):
            y = x.tanh() @ w + y @ w
        return y @ w + x.tanh()

    assert types(net, (N, 8))["matmul"] == {"float16"}
    assert_near(net, expected, [torch.randn(3, 8)], [(3, 8)], **target)


def test_other_types_are_refused():
    with pytest.raises(nox.UnsupportedError, match=r"int8.*float16"):
        nox.compile(trace(lambda x: x + 1, (2,)), dtype="int8")
