import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nox
from tests.functional.twins import table_tests

CASES = [
    "T.interpolate(image, scale_factor=2)",
    "T.interpolate(image, (5, 7))",
    "T.interpolate(line, m)",
    "T.interpolate(image, (8, 1), mode='nearest-exact')",
    "T.interpolate(image, scale_factor=(1.7, 0.6), mode='bilinear')",
    "T.interpolate(image, scale_factor=1.7, mode='bilinear', recompute_scale_factor=True)",
    "T.interpolate(image, (1, 9), mode='bilinear', align_corners=True)",
    "T.interpolate(image, (w, h), mode='bicubic')",
    "T.interpolate(volume, (3, m, 7), mode='trilinear')",
    "T.interpolate(image, (4, m), mode='bilinear', antialias=True)",
    "T.interpolate(image, (m, 3), mode='bicubic', antialias=True)",
    "T.interpolate(image, (n, m), mode='bilinear', antialias=True, align_corners=True)",
    "T.interpolate(image, 2, mode='area')",
    # Some kernels ignore a factor that leaves an extent the same, or doubles it.
    "T.interpolate(image, scale_factor=(1.1, 2.1)), T.interpolate(line, scale_factor=1.1)",
    "T.interpolate(image, scale_factor=1.1, mode='bilinear'), T.interpolate(image, scale_factor=1.1, mode='bicubic')",
    "T.interpolate(image, scale_factor=(1.1, 0.6), mode='bicubic', antialias=True)",
    "T.interpolate(line, scale_factor=41), T.interpolate(line, scale_factor=1.9999999999)",
    # In floats, 0.7 makes 62 of 90.
    "T.interpolate(T.ones(1, 1, 90), scale_factor=0.7), T.interpolate(T.ones(1, 1, 89 + n), scale_factor=0.7)",
    "T.interpolate(image.to(torch.float16), scale_factor=2, mode='bilinear')",
]
REFUSALS = [
    ("T.interpolate(image)", "either size or scale_factor"),
    ("T.interpolate(image, 3, mode='lanczos')", "lanczos"),
    ("T.interpolate(image, scale_factor=-1)", "positive"),
]

TestInterpolation = table_tests(CASES, REFUSALS)

MODES = {
    1: [{"mode": "linear"}, {"mode": "linear", "align_corners": True}],
    2: [{"mode": "bilinear"}, {"mode": "bicubic"}, {"mode": "bicubic", "antialias": True}],
    3: [{"mode": "trilinear"}],
}
LONGEST = {1: 600, 2: 130, 3: 30}


def resizer(rank, dtype, options, compiling):
    """A module that resizes `x` to the shape of `like`, for any two shapes."""
    sources, targets = "abc"[:rank], "pqr"[:rank]
    with nox.Graph("resizer", domain=dict.fromkeys(sources + targets, (1, LONGEST[rank]))) as graph:
        x, like = nox.Tensor("x", (1, 1, *sources), dtype), nox.Tensor("like", tuple(targets))
        graph.add_input(x)
        graph.add_input(like)
        for number, each in enumerate(options):
            graph.add_output(nox.interpolate(x, like.shape, **each), name=f"y{number}")
    return nox.compile(graph, **compiling)


@pytest.mark.parametrize(
    ("rank", "dtype", "compiling"),
    [
        (1, torch.float32, {"dtype": "float16"}),
        (2, torch.float32, {}),
        (3, torch.float32, {}),
        (2, torch.float64, {}),
        (1, torch.bfloat16, {}),
    ],
)
def test_every_pair_of_sizes_gives_the_pixels_of_torch(rank, dtype, compiling):
    options = [{"mode": "nearest"}, {"mode": "nearest-exact"}, *MODES[rank]]
    module, rng = resizer(rank, dtype, options, compiling), np.random.default_rng(rank)
    tolerance = {torch.float32: 5e-6, torch.float64: 1e-12, torch.bfloat16: 1e-2}[dtype]
    for _ in range(100):
        source, target = (2 * rng.integers(1, LONGEST[rank] // 2, (2, rank))).tolist()  # even ones have more ties
        x = torch.from_numpy(rng.random((1, 1, *source))).to(dtype)
        for found, each in zip(module(x, torch.empty(target)).values(), options, strict=True):
            expected = F.interpolate(x, target, **each)
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=f"{source} to {target}, {each}")


def fixed(x, **options):
    with nox.Graph("fixed") as graph:
        graph.add_output(nox.interpolate(nox.Tensor("x", x.shape, x.dtype), **options), name="y")
    return nox.compile(graph, backend="reference")(x)["y"]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(("source", "target"), [(416, 320), (2, 82), (480, 224), (26, 22), (14, 46), (7, 21)])
def test_fixed_sizes_give_the_pixels_of_torch(source, target, mode):
    x = torch.arange(float(source)).reshape(1, 1, source)
    assert torch.equal(fixed(x, size=target, mode=mode), F.interpolate(x, target, mode=mode))


@pytest.mark.parametrize("width", [6, 100])
def test_only_a_small_image_keeps_the_rows_that_a_factor_does_not_add_to(width):
    x, factors = torch.arange(4.0 * width).reshape(1, 1, 4, width), (1.2, 1.5)
    assert torch.equal(fixed(x, scale_factor=factors), F.interpolate(x, scale_factor=factors))


def test_bytes_saturate_after_each_axis():
    x = torch.randint(256, (1, 3, 20, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    found = fixed(x, size=33, mode="bicubic")
    torch.testing.assert_close(found, F.interpolate(x, 33, mode="bicubic"), rtol=0, atol=1)
