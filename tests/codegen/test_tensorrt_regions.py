"""What needs no TensorRT. tests/tensorrt has the rest."""

import sys

import pytest
import torch

import nox
from nox.codegen.target import Options
from nox.codegen.tensorrt.regions import Engine
from nox.compiler.job import Job
from nox.compiler.passes import PASSES, run_passes
from nox.graph.freeze import freeze
from tests.support import N, trace

W = torch.ones(8, 8)


def labels(function):
    """Of the nodes after the partition, with an engine as the list of its own. Transposes are left out."""
    job = Job.of(freeze(trace(function, (N, 8), domain={N: (1, 9)})), Options(backend="tensorrt"))
    (parted,) = run_passes(job, PASSES[: [each.name for each in PASSES].index("partition") + 1])

    def listed(region):
        ops = (node.op for node in region.nodes if node.op.label != "transpose")
        return [listed(op.part.function.body) if isinstance(op, Engine) else op.label for op in ops]

    return listed(parted.body)


def test_a_region_does_not_reach_around_a_node_that_needs_it():
    first, between, second = labels(lambda x: ((y := x @ W).cumsum(0) + y.exp()) @ W)
    assert (first, second) == (["matmul", "exp"], ["add", "matmul"]) and isinstance(between, str)


def test_branches_on_either_side_of_nox_share_one_engine():
    found = labels(lambda x: (x @ W) + (x.cumsum(0).cumsum(1) @ W))
    assert found[-1] == ["matmul", "matmul", "add"] and len(found) == 3


def test_work_without_a_matmul_stays_with_nox():
    found = labels(lambda x: (x.exp().cumsum(0) @ W, x.tanh()))
    assert {"exp", "tanh"} <= {*found[:-1]} and found[-1] == ["matmul"]


def test_without_tensorrt_a_plan_can_be_made_and_compiling_says_what_to_install(monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    graph = trace(lambda x: (x @ W).cumsum(0), (N, 8), domain={N: (1, 9)})
    assert nox.plan(graph, backend="tensorrt").arena_bytes["cuda"] > 0
    with pytest.raises(nox.CompileError, match="extra `tensorrt`"):
        nox.compile(graph, backend="tensorrt", arch="sm_80")
    with pytest.raises(nox.DeviceError, match="pass device='cuda'"):
        nox.plan(graph, backend="tensorrt", device="cpu")


def test_weights_without_data_can_be_planned():
    w, least = torch.empty(8, 8, device="meta"), torch.empty(8, device="meta")
    graph = trace(lambda x: nox.maximum(x @ nox.constant(w), nox.constant(least)).cumsum(0), (4, 8))
    assert nox.plan(graph, backend="tensorrt").arena_bytes["cuda"] > 0
