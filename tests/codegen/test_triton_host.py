"""The Triton back end's library calls and host code, in the interpreter and, where there is one, on a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.support import K, M, N, check, trace


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton(request):
    return {"backend": "triton", "device": request.param}


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize(
    ("spatial", "taps", "options"),
    [
        ((M,), (3,), {"stride": 2, "padding": [(2, 0)], "groups": 2}),
        ((M, 5), (3, 2), {"dilation": (2, 1), "padding": [(1, 1), (0, 3)]}),
        ((3, M, 2), (2, 1, 2), {"stride": (1, 3, 1), "padding": [(1, 1), (2, 2), (0, 0)], "groups": 4}),
    ],
    ids=["1d", "2d", "3d"],
)
def test_convs_match_torch(triton, spatial, taps, options, dtype):
    weight = torch.randint(-2, 3, (4, 4 // options.get("groups", 1), *taps)).to(getattr(torch, dtype))

    def expected(x):
        padded = F.pad(x.double(), [n for pair in reversed(options["padding"]) for n in pair])
        return getattr(F, f"conv{len(taps)}d")(padded, weight.double(), **{**options, "padding": 0}).to(x.dtype)

    module = check(
        lambda x: nox.conv(x, weight, **options),
        expected,
        ((N, 4, *spatial), dtype),
        domain={N: (0, 3), M: (3, 8)},
        points=[{N: 2, M: 7}, {N: 1, M: 3}, {N: 0, M: 4}],
        **({"rtol": 1e-3, "atol": 1e-2} if dtype == "float16" else {}),
        **triton,
    )
    assert module.library_calls.keys() == ([] if dtype == "int32" else ["conv"])


def test_a_conv_of_nothing_but_padding_gives_zeros(triton):
    weight = torch.randn(2, 3, 1, 1)
    graph = trace(lambda x: nox.conv2d(x, weight, padding=1), (1, 3, N, 2), domain={N: (0, 2)})
    module = nox.compile(graph, **triton)
    module(torch.randn(1, 3, 2, 2))
    assert module(torch.randn(1, 3, 0, 2))["y0"].cpu().equal(torch.zeros(1, 2, 2, 4))


def test_a_residual_block_has_one_kernel_in_place_behind_each_conv(triton):
    weights, bias = torch.randn(4, 8, 8, 3, 3) / 8, torch.randn(8)
    statistics = torch.randn(8), torch.rand(8) + 0.5, torch.randn(8), torch.randn(8)

    def net(ops):
        def blocks(x):
            x = ops.relu(ops.conv2d(x, weights[0], bias, padding=1))
            y = ops.relu(ops.batch_norm(ops.conv2d(x, weights[1], padding=1), *statistics))
            y = ops.relu(ops.conv2d(y, weights[2], bias, padding=1) + x)
            return ops.conv2d(y, weights[3], bias, padding=1).mean((2, 3))

        return blocks

    module = check(net(nox), net(F), (N, 8, 4, 4), domain={N: (1, 2)}, points=[{N: 2}], **triton)
    assert module.stats.launches == 1 + 4 * 2  # the first brings the input to channels-last
    assert len(module.plan.buffers) == 1 + 4


@pytest.mark.parametrize(
    ("net", "launches"),
    [
        pytest.param(lambda x, y: x[0] @ y[0], 1, id="matrices"),
        pytest.param(lambda x, y: x @ y, 1, id="stacks"),
        pytest.param(lambda x, y: y.transpose(1, 2) @ x.transpose(1, 2), 1, id="by columns"),
        pytest.param(lambda x, y: x[:1, 1:2] @ y[:, :, 1:], 1, id="one broadcast row and a slice"),
        pytest.param(lambda x, y: x.flip(1) @ y, 2, id="a negative stride is copied"),
        pytest.param(lambda x, y: x[:, :1].expand(2, 3, -1) @ y, 2, id="overlapping rows are copied"),
    ],
)
def test_cublas_reads_views_where_they_lie_if_it_can(triton, net, launches):
    specs = ((2, 3, K), "float64"), ((2, K, 5), "float64")
    module = check(net, net, *specs, domain={K: (0, 9)}, points=[{K: 0}, {K: 1}, {K: 7}], **triton)
    assert module.library_calls.keys() == ["matmul"] and module.stats.launches == launches


def test_integer_matmuls_are_exact_and_call_no_library(triton):
    def net(x, y):
        return (x + 2**40) @ y

    assert not check(net, net, ((2, 3, 4), "int64"), ((4, 5), "int64"), rtol=0, atol=0, **triton).library_calls


def test_autocast_changes_nothing(triton):
    weight, columns = torch.randn(3, 3, 1, 1), torch.randn(5, 3)

    def net(ops):
        return lambda x: ops.conv2d(x, weight) @ columns

    module, x = nox.compile(trace(net(nox), (1, 3, 4, 5)), **triton), torch.randn(1, 3, 4, 5)
    with torch.autocast(triton["device"], torch.bfloat16):
        found = module(x)["y0"].cpu()
    torch.testing.assert_close(found, net(F)(x))


def test_debug_allows_a_branch_and_a_carry_their_whole_planned_storage(triton):
    def net(x):
        branch, loop = nox.If(x.abs().sum() > 0), nox.Loop(max_iter=2)
        with branch:
            with branch.then() as g:
                g.add_output(x + 1)
            with branch.else_() as g:
                g.add_output(x[:1])
        loop.init_inputs = [branch.output]
        loop.grow(0, 0, 9)
        with loop, loop.body() as body:
            body.add_output(nox.cat([body.inputs[0], x]))
        return loop.outputs[0]

    check(net, lambda x: torch.cat([x + 1, x, x]), (3, N), domain={N: (1, 4)}, points=[{N: 2}], debug=True, **triton)


def test_the_host_code_differs_between_devices_only_in_the_name():
    weight = torch.randn(4, 4, 2, 2)
    graph = trace(lambda x: nox.conv2d(x, weight).softmax(1).softmax(2), (N, 4, 3, 3), domain={N: (1, 2)})
    sources = nox.compile(graph, backend="triton").source, nox.compile(graph, arch="sm_80").source
    on_cpu, on_cuda = (source.partition("def instantiate")[2] for source in sources)
    assert "device.run(" in on_cpu and on_cpu.replace("'cpu'", "'cuda'") == on_cuda


def test_the_interpreter_must_be_chosen_before_triton_is_imported():
    script = """
import os, triton, nox
os.environ["TRITON_INTERPRET"] = "1"
with nox.Graph() as graph:
    graph.add_output(nox.Tensor("x", (4,)) + 1)
try:
    nox.compile(graph, backend="triton")
except nox.DeviceError as error:
    print(error)
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert "TRITON_INTERPRET=1 before Triton is first imported" in done.stdout
