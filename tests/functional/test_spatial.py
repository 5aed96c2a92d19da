"""Convolution and pooling, against torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import nox
from tests.functional.twins import table_tests
from tests.support import assert_results, trace

CASES = [
    "T.conv1d(line, W(6, 4, 3), W(6)), T.conv1d(line, W(6, 2, 2), None, 2, 1, 3, 2), T.conv1d(line[0], W(2, 4, 3))",
    "T.conv2d(image, W(5, 4, 3, 3), W(5), padding=1), T.conv2d(image, W(4, 1, 3, 2), None, (2, 1), (0, 2), (1, 2), 4)",
    "T.conv2d(image, W(2, 4, 3, 5), padding='same'), T.conv2d(image, W(2, 4, 1, 1), stride=2, padding='valid')",
    "T.conv2d(image, image[:, :, :2, :2]), T.conv2d(image.to(torch.float64), W(2, 4, 2, 2).double())",
    "T.conv3d(volume, W(3, 2, 2, 3, 2), W(3), (1, 2, 3), 1)",
    ("T.conv(image, W(2, 4, 2, 2), padding=[(0, 1), (2, -1)])", "F.conv2d(F.pad(image, (2, -1, 0, 1)), W(2, 4, 2, 2))"),
    "T.conv_transpose1d(line, W(4, 3, 4), W(3), 2, 1), T.conv_transpose1d(line, W(4, 1, 2), None, 5, 0, 3, 4)",
    "T.conv_transpose2d(image, W(4, 3, 3, 2), W(6), (2, 3), (1, 0), (1, 2), 2, (2, 1))",
    "T.conv_transpose3d(volume, W(2, 3, 2, 1, 3), stride=2)",
    ("T.conv_transpose(line, W(4, 2, 3), padding=[(1, 0)])", "F.conv_transpose1d(line, W(4, 2, 3))[..., 1:]"),
    "T.max_pool1d(line, 2), T.max_pool2d(image, 3, 2, 1)",
    "T.max_pool3d(volume, (2, 1, 3), 1), T.max_pool2d(image[0], 2)",
    *(
        f"T.max_pool2d(image, {size}, {step}, {pad}, {gap}, True)"
        for size, step, pad, gap in ("2211", "3212", "1301", "2301")
    ),
    (
        "T.max_pool2d(image.round(), 3, 2, 1, ceil_mode=True, return_indices=True)",
        "F.max_pool2d(image.round(), 3, 2, 1, ceil_mode=True, return_indices=True)",
    ),
    (
        "T.max_pool(special[None, None] - inf * (special < 0).any(), 2, 2, 1, return_indices=True)[0]",
        "F.max_pool1d(special[None, None] - inf, 2, 2, 1)",
    ),
    ("T.max_pool1d(i.to('int8'), 2, 1, 1)", "F.max_pool1d(i.float(), 2, 1, 1).to(torch.int8)"),
    "T.avg_pool1d(line, 3), T.avg_pool3d(volume, 2, 1, 1), T.avg_pool2d(image, 2, divisor_override=3)",
    *(
        f"T.avg_pool2d(image, (3, 2), (2, 3), 1, {ceil}, {include})"
        for ceil in (False, True)
        for include in (False, True)
    ),
    *(
        f"T.avg_pool2d(image, (300, 40), None, {pad}, True, {include}), T.max_pool2d(image, 40, 200, {pad}, 3, True)"
        for pad in (0, 7)
        for include in (False, True)
    ),
    (
        "T.max_pool2d(image.round(), 50, None, 3, ceil_mode=True, return_indices=True)",
        "F.max_pool2d(image.round(), 50, None, 3, ceil_mode=True, return_indices=True)",
    ),
    ("T.avg_pool(line.to('float16'), 2)", "F.avg_pool1d(line.half(), 2)"),
    "T.adaptive_avg_pool1d(line, 4), T.adaptive_avg_pool2d(image, 1), T.adaptive_avg_pool2d(image, (None, 20))",
    "T.adaptive_avg_pool3d(volume, (2, 3, n))",
    (
        "T.adaptive_max_pool1d(line, 4), T.adaptive_max_pool2d(image, 1), T.adaptive_max_pool3d(volume, (2, 3, 4))",
        "F.adaptive_max_pool1d(line, 4), F.adaptive_max_pool2d(image, 1), F.adaptive_max_pool3d(volume, (2, 3, 4))",
    ),
    (
        "T.adaptive_avg_pool(line, 3), T.adaptive_max_pool(line, 3)",
        "F.adaptive_avg_pool1d(line, 3), F.adaptive_max_pool1d(line, 3)",
    ),
]
REFUSALS = [
    ("T.conv2d(image, W(2, 3, 1, 1))", "channels do not fit"),
    ("T.conv2d(image, W(2, 4, 1))", "spatial axes"),
    ("T.conv2d(mat, W(2, 4, 1, 1))", "spatial axes"),
    ("T.conv2d(image, W(3, 2, 1, 1), groups=2)", "2 groups do not divide 3"),
    ("T.conv2d(image, W(2, 4, 1, 1), W(3))", "one value for each channel"),
    ("T.conv2d(image, W(2, 4, 9, 9))", "does not fit"),
    ("T.conv2d(image, W(2, 4, 1, 1), stride=0)", "stride is 0"),
    ("T.conv2d(image, W(2, 4, 1, 1), stride=(1, 1, 1))", "expected 1 or 2 values"),
    ("T.conv2d(image, W(2, 4, 1, 1), padding='full')", "'full'"),
    ("T.conv2d(image, W(2, 4, 1, 1), stride=2, padding='same')", "at this stride"),
    ("T.conv_transpose1d(line, W(4, 1, 1), groups=3)", "3 groups do not divide 4"),
    ("T.max_pool2d(image, 0, 1)", "does not fit"),
    ("T.avg_pool2d(image, 2, 1.5)", "stride is 1.5"),
    ("T.adaptive_avg_pool1d(line, 0)", "cannot pool"),
]

TestSpatial = table_tests(CASES, REFUSALS)


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_transposed_conv_takes_an_infinity_only_as_far_as_its_taps_reach(backend):
    settings = [((3, 3), (2, 2), (1, 1)), ((2, 5), (3, 2), (1, 3)), ((4, 3), (2, 1), (2, 2)), ((3, 1), (4, 2), (6, 1))]
    weights = [torch.randn(4, 3, *size) for size, _, _ in settings]
    x = torch.randn(2, 4, 5, 4).index_put((torch.tensor(1),) * 4, torch.tensor(torch.inf))

    def convs(lib):
        each = [{"stride": stride, "dilation": gap, "padding": 1, "groups": 2} for _, stride, gap in settings]
        return lambda x: [lib.conv_transpose2d(x, w, **options) for w, options in zip(weights, each)]

    graph = trace(convs(nox), (2, 4, "n", 4), domain={"n": (2, 6)})
    assert_results(nox.compile(graph, backend=backend)(x), convs(F)(x))


@pytest.mark.parametrize("backend", ["reference", "c"])
@pytest.mark.parametrize(("stride", "gap"), [(1, 1), (1, 2), (3, 1), (4, 2), (2, 3), (3, 5)])
def test_a_transposed_conv_of_symbolic_size_takes_an_infinity_no_further(stride, gap, backend):
    options = {"stride": stride, "dilation": gap, "padding": 1, "groups": 2}
    graph = trace(lambda x, w: nox.conv_transpose1d(x, w, **options), (2, 4, 6), (4, 3, "k"), domain={"k": (1, 7)})
    module, x = nox.compile(graph, backend=backend), torch.randn(2, 4, 6)
    x[1, 1, 2] = torch.inf
    for w in (torch.randn(4, 3, size) for size in range(1, 8)):
        assert_results(module(x, w), F.conv_transpose1d(x, w, **options))


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_transposed_conv_refuses_a_call_that_leaves_it_no_window(backend):
    weight, x = torch.randn(4, 3, 2), torch.randn(2, 4, 1)
    graph = trace(lambda x: nox.conv_transpose1d(x, weight, stride=2), (2, 4, "n"), domain={"n": (0, 3)})
    module = nox.compile(graph, backend=backend)
    with pytest.raises(nox.ShapeError, match=r"conv_transpose1d: .* extent of 0"):
        module(x[..., :0])
    assert_results(module(x), [F.conv_transpose1d(x, weight, stride=2)])


@pytest.mark.parametrize(
    "options", [{}, {"stride": (2, 3), "padding": 1, "output_padding": 1, "dilation": 2, "groups": 2}]
)
def test_an_infinite_constant_weight_reaches_only_its_own_outputs(options):
    x, weight = torch.rand(1, 4, 5, 4) + 1, torch.randn(4, 3, 3, 2)
    weight[0, 0, 0, 0] = torch.inf
    graph = trace(lambda x: nox.conv_transpose2d(x, weight, **options), x.shape)
    assert_results(nox.compile(graph, backend="c")(x), [F.conv_transpose2d(x, weight, **options)])


def test_a_transposed_conv_by_an_input_stores_no_term_for_each_tap():
    x, weight = torch.randn(1, 8, 32, 32), torch.randn(8, 8, 3, 3)
    module = nox.compile(trace(nox.conv_transpose2d, x.shape, weight.shape), backend="c")
    assert module.plan.arena_bytes["cpu"] < 4 * x.nbytes
    assert_results(module(x, weight), [F.conv_transpose2d(x, weight)], atol=1e-4)


def test_a_window_far_larger_than_its_input_is_cut():
    graph = trace(lambda x: x.avg_pool2d(1280, ceil_mode=True), (1, 2, 7, 7))
    assert max(math.prod(value.shape) for node in graph.builder.nodes for value in node.outputs) <= 2 * 16 * 16
