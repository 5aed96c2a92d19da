"""Which convs leave cuDNN, and that no pass over memory stands before or behind them."""

import pytest
import torch
import torch.nn.functional as F

import nox
from bench import cubins
from nox.runtime.program import Call, Launch
from tests.codegen.triton.conv_cases import CONVS
from tests.support import N, check, trace


def work(graph, dtype=None):
    steps = cubins.program_of(graph, dtype).steps
    return [step.label if isinstance(step, Launch) else "cuDNN" for step in steps if isinstance(step, Launch | Call)]


@pytest.mark.parametrize("name", CONVS)
def test_a_pointwise_conv_is_one_kernel_with_its_epilogue(name):
    assert [label.split("_")[0] for label in work(CONVS[name].graph())] == ["conv"]


@pytest.mark.parametrize("name", CONVS)
def test_a_pointwise_conv_builds_with_wide_accesses_and_no_spills(name):
    checked = cubins.check([cubins.program_of(CONVS[name].graph())])
    assert [each.problems for each in checked if each.problems] == []


@pytest.mark.parametrize(
    ("channels", "filters", "options", "dtype"),
    [(3, 8, {}, "float32"), (8, 12, {}, "float16"), (8, 8, {"padding": 1}, "float32"), (8, 8, {}, "float64")],
)
def test_a_pointwise_conv_that_the_template_does_not_suit_stays_with_cudnn(channels, filters, options, dtype):
    specs = ((2, channels, 4, 4), dtype), ((filters, channels, 1, 1), dtype)
    assert "cuDNN" in work(trace(lambda x, w: nox.conv2d(x, w, **options), *specs))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_bottleneck_block_passes_over_memory_only_behind_its_3x3_conv(dtype):
    def conv(x, filters, taps=1, stride=1):
        return nox.conv2d(x, torch.randn(filters, x.shape[1], taps, taps), torch.randn(filters), stride, taps // 2)

    def block(x):
        y = nox.relu(conv(nox.relu(conv(x.relu(), 16)), 16, 3, 2))
        return nox.relu(conv(y, 64) + conv(x.relu(), 64, stride=2))

    graph = trace(lambda x: block(x.permute(0, 3, 1, 2)), (N, 8, 8, 32), domain={N: (1, 4)})
    assert [label.split("_")[0] for label in work(graph, dtype)[1:]] == ["conv", "cuDNN", "add", "conv", "conv"]


@pytest.mark.parametrize(
    ("amounts", "stride", "pads"),
    [((1, 1, 2, 2), 1, 0), ((0, 1, 0, 1), 2, 0), ((2, 0, 1, 0), 1, 0), ((0, 1, 0, 0), 3, 0), ((0, 9, 0, 9), 1, 1)],
)
def test_a_pad_between_convs_leaves_the_first_its_epilogue(amounts, stride, pads):
    first, second = torch.randn(8, 4, 1, 1), torch.randn(8, 1, 3, 3)

    def layers(ops):
        return lambda x: ops.conv2d(ops.pad(ops.relu(ops.conv2d(x, first)), amounts), second, stride=stride, groups=8)

    spec, domain = (1, 4, N, 70), {N: (3, 40)}
    check(layers(nox), layers(F), spec, domain=domain, points=[{N: 3}, {N: 8}], backend="triton")
    assert sum("pad" in label for label in work(trace(layers(nox), spec, domain=domain))) == pads
