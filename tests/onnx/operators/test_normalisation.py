"""Normalisations, and the losses that the standard defines by function bodies."""

import nox
from tests.onnx.operators.expressions import table_tests

STATISTICS = "W(4), -W(4), W(4) + 1, W(4).abs()"

CASES = [
    *((opset, f"BatchNormalization(image, {STATISTICS}, epsilon=0.1)") for opset in (7, 9, 15)),
    (7, "BatchNormalization(x, *[Abs(Gather(y, 0))] * 4, spatial=0)"),
    (15, f"BatchNormalization(line, {STATISTICS}, training_mode=1, momentum=0.7, outputs=3)"),
    (7, "InstanceNormalization(image, W(4), -W(4)), LRN(image, size=3, alpha=0.5), LpNormalization(x, axis=1, p=1)"),
    (13, "LpNormalization(Mul(x, 0.0)), LpNormalization(x), MeanVarianceNormalization(image)"),
    (9, "MeanVarianceNormalization(image, axes=[1, 3])"),
    (17, "LayerNormalization(line, Gather(Gather(line, 0), 0))"),
    (17, "LayerNormalization(x, Gather(y, 0), Gather(x, 0), axis=1, outputs=3)"),
    (21, "GroupNormalization(image, W(4), -W(4), num_groups=2)"),
    (
        18,
        "GroupNormalization(image, W(2), -W(2), num_groups=2)",
        "F.group_norm(image, 2, W(2).repeat_interleave(2), -W(2).repeat_interleave(2))",
    ),
    (23, "RMSNormalization(x, v)", "F.rms_norm(x, [m], v, 1e-5)"),
    (13, "NegativeLogLikelihoodLoss(x, Mod(Gather(i, 0, axis=1), 3), W(3).abs(), ignore_index=1)"),
    (13, "SoftmaxCrossEntropyLoss(x, Mod(Gather(i, 0, axis=1), 3), reduction='none', outputs=2)"),
]
REFUSALS = [
    (15, f"BatchNormalization(x, {STATISTICS})", nox.ShapeError, "one value for each channel"),
    (21, "GroupNormalization(image, W(4), W(4), num_groups=3)", nox.ShapeError, "3 groups do not divide 4"),
    (17, "LayerNormalization(image, W(2, 1, 1))", nox.ShapeError, "cannot broadcast"),
    (13, "LpNormalization(x, p=3)", nox.ModelError, "p=3"),
]

TestNormalisation = table_tests(CASES, REFUSALS)
