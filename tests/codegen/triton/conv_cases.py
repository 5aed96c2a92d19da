"""1x1 convs, which the matmul template computes."""

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, Case, at
from tests.support import M, N

FILTERS = torch.randn(72, 520, 1, 1, generator=torch.Generator().manual_seed(0)) / 16


def channels_first(x):
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def channels_last(x):
    return x.permute(0, *range(2, x.ndim), 1)


def residual(x, w, bias, skip):
    return channels_last(nox.relu(nox.conv2d(channels_first(x), w, bias) + channels_first(skip)))


CONVS = {
    "1x1 conv with a residual": Case(
        residual, [(N, M, 5, 40), (72, 40, 1, 1), (72,), (N, M, 5, 72)], at((3, 7), (1, 1), (0, 2)), "nm.dot"
    ),
    "strided 1x1 conv": Case(
        lambda x, w: channels_last(nox.conv2d(channels_first(x), w, stride=(2, 3), dilation=2)),
        [((2, N, M, 24), F16), ((72, 24, 1, 1), F16)],
        at((13, 17), (1, 1), (4, 6)),
        "nm.dot",
        tolerance=2e-3,
    ),
    "1x1 conv that splits its channels": Case(
        lambda x: channels_last(nox.conv2d(channels_first(x), FILTERS, stride=2)),
        [(N, 5, 5, 520)],
        at((3,), (1,)),
        "is_last",
    ),
    "channels-first 1x1 conv": Case(
        lambda x, w, bias: nox.relu(nox.conv2d(x, w, bias)),
        [(N, 24, 6, 6), (40, 24, 1, 1), (40,)],
        at((3,), (1,)),
        "nm.dot",
    ),
    "grouped conv of one tap": Case(
        lambda x, w: channels_last(nox.conv1d(channels_first(x), w, groups=3)),
        [((2, N, 48), BF16), ((72, 16, 1), BF16)],
        at((37,), (1,)),
        "nm.dot",
        tolerance=1e-2,
    ),
    "1x1x1 conv": Case(
        lambda x, w: channels_last(nox.conv3d(channels_first(x), w, stride=(1, 2, 1))),
        [(N, 3, 5, 4, 8), (12, 8, 1, 1, 1)],
        at((3,), (1,)),
        "nm.dot",
    ),
}
