import pytest
import torch
import torch.nn.functional as F

import nox
from nox.graph.freeze import freeze
from nox.passes.dead_code import remove_dead_code
from nox.passes.fold_scales import fold_scales
from tests.support import N, check, trace

DOMAIN = {N: (1, 4)}


def labels(function, *specs):
    folded = fold_scales(remove_dead_code(freeze(trace(function, *specs, domain=DOMAIN))))
    found = [node.op.label for node in folded.body.walk()]
    return [label for label in found if label not in ("reshape", "broadcast")]


def agrees(function, expected, *specs, **options):
    check(function, expected, *specs, domain=DOMAIN, points=[{N: 3}], backend="c", **{"atol": 1e-4, **options})


@pytest.mark.parametrize("groups", [1, 2])
def test_batch_norm_after_a_biased_conv_leaves_one_addition(groups):
    w, bias = torch.randn(6, 4 // groups, 3, 3), torch.randn(6)
    statistics = torch.randn(6), torch.rand(6) + 0.5, torch.randn(6), torch.randn(6)

    def net(ops):
        return lambda x: ops.batch_norm(ops.conv2d(x, w, bias, groups=groups), *statistics)

    assert labels(net(nox), (N, 4, 6, 6)) == ["conv", "add"]
    agrees(net(nox), net(F), (N, 4, 6, 6))


def test_column_scales_fold_into_a_matmul_behind_its_reshape():
    w, shift, scale = torch.randn(5, 7), torch.randn(7), torch.rand(7) + 1

    def net(x):
        return ((x @ w - shift) / scale) * 0.5

    assert labels(net, (N, 3, 5)) == ["matmul", "add"]
    agrees(net, net, (N, 3, 5))


W, ROWS, COLUMNS = torch.randn(4, 4), torch.rand(4, 1) + 1, torch.rand(4) + 1


@pytest.mark.parametrize(
    "net",
    [
        pytest.param(lambda x: (x @ W) * ROWS, id="a scale for each row"),
        pytest.param(lambda x: (x @ W * COLUMNS, x @ W), id="the matmul is returned too"),
        pytest.param(lambda x: (x @ W).reshape(-1, 8) * COLUMNS.repeat(2), id="a reshape mixes the columns"),
        pytest.param(lambda x: (x @ W) * torch.tensor([1, 2, 3, torch.inf]), id="an infinite scale"),
        pytest.param(lambda x: (x @ W) * (COLUMNS * 1e-38), id="the weights would underflow"),
    ],
)
def test_what_is_no_plain_channel_scale_stays(net):
    assert "mul" in labels(net, (N, 4, 4))
    agrees(net, net, (N, 4, 4))


def test_a_constant_divided_by_the_matmul_is_no_scale():
    assert labels(lambda x: nox.div(COLUMNS, x @ W), (N, 4)) == ["matmul", "div"]


def test_scales_fold_inside_a_loop_and_leave_the_graph_as_it_was():
    def net(x):
        loop = nox.Loop(max_iter=N)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            body.add_output(body.inputs[0] @ W * (COLUMNS / 4))
        return loop.outputs[0]

    assert "mul" not in labels(net, (N, 4))
    graph, x = trace(net, (N, 4), domain=DOMAIN), torch.randn(2, 4)
    expected = (x @ W * (COLUMNS / 4)) @ W * (COLUMNS / 4)
    for backend in ("c", "reference", "c"):
        torch.testing.assert_close(nox.compile(graph, backend=backend)(x)["y0"], expected)


def test_a_scale_behind_a_widening_folds_only_if_the_result_is_narrowed_again():
    w, spec = torch.full((8, 8), 10.0).half(), ((N, 8), "float16")

    def scaled(x):
        return (x @ w).to(torch.float32) * 1000  # more than float16 holds

    assert labels(scaled, spec) == ["matmul", "cast", "mul"]
    assert "mul" not in labels(lambda x: scaled(x).flatten().to(torch.float16), spec)
