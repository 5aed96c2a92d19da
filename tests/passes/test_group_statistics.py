import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nox
from tests.support import M, N, assert_results, check, trace

DOMAIN = {N: (1, 20), M: (1, 20)}
POINTS = [{N: 1, M: 1}, {N: 7, M: 20}]


@pytest.mark.parametrize(("groups", "channels"), [(8, 16), (3, 30), (1, 24)])
def test_a_group_norm_of_a_channels_last_tensor_matches_torch(groups, channels, target):
    weight, bias = torch.randn(2, channels)

    def model(f):
        return lambda x: f.group_norm((x + 100).permute(0, 3, 1, 2) - 100, groups, weight, bias)

    check(model(nox), model(F), (2, N, M, channels), domain=DOMAIN, points=POINTS, **target)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [1, 2])
def test_an_exported_group_norm_keeps_the_channels_innermost(scale):
    model = nn.Sequential(
        nn.Conv2d(4, 24, 1), nn.Upsample(scale_factor=scale), nn.GroupNorm(6, 24), nn.Conv2d(24, 4, 1)
    )
    nn.init.normal_(model[2].weight)
    x, file = torch.randn(2, 4, 9, 11), io.BytesIO()
    torch.onnx.export(
        model, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {2: "h"}}, opset_version=17
    )
    module = nox.compile(nox.load_onnx(file.getvalue(), domain={"h": (2, 20)}), backend="c")
    assert_results(module(x), model(x).detach())
    sweeps = [kernel.source for kernel in module.kernels if kernel.name.startswith(("sub", "mul"))]
    assert {n for each in sweeps for n in re.findall(r"omp simd.*\n.* < (\w+);", each)} == {"24"}


def test_a_reduction_of_repeated_elements_stores_no_partial_results():
    graph = trace(lambda a, b: (a.permute(1, 0, 2) - b).square().sum([2, 3]), (16, 300, 4), (400, 1, 16, 4))
    assert nox.plan(graph).arena_bytes["cpu"] == 0
