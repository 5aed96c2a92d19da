"""`interpolate` gives the pixels of eager torch by both routes, and not those of torch's decompositions."""

import pytest
import torch
import torch.nn.functional as F

from tests.frontends.pytorch.support import assert_matches, imported, model_of

aten = torch.ops.aten


def resized(self, line, square, small):
    channels_last = small.repeat(1, 4, 1, 20).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return (
        F.interpolate(line, 320),
        F.interpolate(line, 96, mode="nearest-exact"),
        F.interpolate(line, scale_factor=1.001, mode="linear"),
        F.interpolate(square, scale_factor=1.05, mode="bilinear"),
        F.interpolate(square, scale_factor=1.05, mode="bicubic"),
        F.interpolate(square, (4, 7), mode="bilinear", antialias=True, align_corners=True),
        F.interpolate(small, scale_factor=(1.2, 1.5)),
        F.interpolate(small[None], scale_factor=1.2, mode="trilinear"),
        F.interpolate(channels_last, scale_factor=(1.2, 1.5)),
        aten.upsample_nearest2d(small, [9, 7], 1.7),
        aten.upsample_linear1d(line, [500], False, 2.0),
        aten._upsample_bicubic2d_aa(square, [4, 4], False, 0.45, None),
    )


def images():
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator) for shape in [(1, 2, 416), (1, 2, 10, 10), (1, 2, 4, 6)]]


def test_from_torch_gives_the_pixels_of_eager_torch():
    model = model_of(resized)
    assert_matches(imported(model, tuple(images())), model, *images())


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_gives_the_pixels_of_eager_torch(dynamic):
    model = model_of(resized)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="nox", dynamic=dynamic, options={"backend": "reference"})
    torch.testing.assert_close(compiled(*images()), model(*images()))
