"""Pooling over windows, over whole planes and over regions."""

import nox
from tests.onnx.operators.expressions import table_tests

OVERHANGING = [
    "kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1",
    "kernel_shape=[1, 2], strides=[3, 4], ceil_mode=1",
    "kernel_shape=[2, 3], strides=[2, 3], pads=[0, 2, 1, 0], dilations=[2, 1], ceil_mode=1",
]
SAME = [f"kernel_shape=[3, 4], strides=[2, 3], auto_pad='SAME_{side}'" for side in ("UPPER", "LOWER")]
REGIONS = "[[0.0, 0, 0, 4, 3], [0, 1.5, 2, 30, 9], [0, 40, 40, 50, 50], [0, 3, 3, 1, 1]]"

CASES = [
    (7, "MaxPool(line, kernel_shape=[2]), AveragePool(volume, kernel_shape=[2, 3, 2])"),
    (7, "LpPool(line, kernel_shape=[3], p=3)"),
    *((19, f"MaxPool(image, {settings}), LpPool(image, {settings})") for settings in OVERHANGING + SAME),
    *((19, f"AveragePool(image, {settings})") for settings in OVERHANGING + SAME),
    *((19, f"AveragePool(image, {settings}, count_include_pad=1)") for settings in OVERHANGING[:2] + SAME),
    # With dilation the standard's own test counts what hangs over the end, and ONNX Runtime does not.
    (
        19,
        "AveragePool(line, kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1)",
        "F.pad(line, (0, 1)).unfold(2, 3, 2)[..., ::2].mean(-1)",
    ),
    *(
        (12, f"MaxPool(Round({x}), {settings}, storage_order={order}, outputs=2)")
        for x, settings in (("image", OVERHANGING[2]), ("volume", "kernel_shape=[2, 2, 3]"))
        for order in (0, 1)
    ),
    (12, "MaxPool(Cast(i, to=INT8), kernel_shape=[2], pads=[1, 1])"),
    (
        12,
        "MaxPool(line, kernel_shape=[2], dilations=[3], auto_pad='SAME_UPPER')",
        "F.max_pool1d(F.pad(line, (1, 2), value=-inf), 2, 1, 0, 3)",
    ),
    # SAME never crops, although ONNX Runtime does when the stride exceeds the kernel.
    (12, "MaxPool(line, kernel_shape=[1], strides=[4], auto_pad='SAME_LOWER')", "line[..., ::4]"),
    (7, "GlobalAveragePool(image), GlobalMaxPool(volume), GlobalLpPool(line), GlobalLpPool(image, p=1)"),
    (7, f"MaxRoiPool(image, {REGIONS}, pooled_shape=[2, 3])"),
    (7, f"MaxRoiPool(image, {REGIONS}, pooled_shape=[1, 2], spatial_scale=0.5)"),
]
REFUSALS = [
    (12, "MaxPool(image, kernel_shape=[2])", nox.ModelError, "kernel in 1 dims"),
    (12, "MaxPool(line, kernel_shape=[2], strides=[0])", nox.ModelError, "positive strides"),
    (12, "AveragePool(line)", nox.ModelError, "kernel_shape"),
    (12, "AveragePool(line, kernel_shape=[9])", nox.ShapeError, "does not fit"),
]

TestPooling = table_tests(CASES, REFUSALS)
