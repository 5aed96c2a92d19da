"""Matmuls and convolutions."""

import nox
from tests.onnx.operators.expressions import table_tests

CASES = [
    (7, "MatMul(x, v), MatMul(v, v), MatMul(W(2, 3), x)"),
    (7, "MatMul(x, Transpose(y, perm=[0, 2, 1])), MatMul(void, W(3, 2))"),
    (7, "Gemm(mat, mat, v, transA=1, alpha=0.5, beta=2.0), Gemm(mat, mat, W(1), transB=1)"),
    (11, "Gemm(void, W(3, 2)), Gemm(void, void, W(3, 1), transA=1), Gemm(mat, mat, Mul(v, inf), transA=1, beta=0.0)"),
    (13, "Gemm(Gather(i, 0), Gather(j, 0), two, transB=1, alpha=2.0)", "2 * i[0] @ j[0].T + 2"),
    (7, "Conv(line, W(6, 2, 3), W(6), group=2, pads=[2, 0]), Conv(volume, W(3, 2, 2, 2, 3), strides=[1, 2, 3])"),
    *(
        (11, f"Conv(image, W(2, 4, 4, 3), auto_pad='{mode}', strides={strides})")
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
        for strides in ([1, 1], [2, 3], [3, 5])
    ),
    (
        11,
        "Conv(line, W(2, 4, 2), auto_pad='SAME_LOWER', strides=[2], dilations=[3])",
        "F.conv1d(F.pad(line, (1 + w % 2, 1)), W(2, 4, 2), stride=2, dilation=3)",
    ),
    (7, "ConvTranspose(image, W(4, 3, 3, 2), W(6), group=2, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2])"),
    (11, "ConvTranspose(line, W(4, 2, 3), dilations=[2], strides=[3]), ConvTranspose(volume, W(2, 1, 2, 2, 2))"),
    *(
        (11, f"ConvTranspose(image, W(4, 2, 3, 4), auto_pad='{mode}', strides=[2, 2])")
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    *(
        (11, f"ConvTranspose(Slice(line, [0], [6], [2]), W(4, 2, 3), strides=[3], output_shape=[{n}])")
        for n in (15, 18, 20)
    ),
    # SAME multiplies the extent by the stride, also where the kernel is smaller. ONNX Runtime stops short there.
    (
        11,
        "ConvTranspose(line, W(4, 2, 1), strides=[2], auto_pad='SAME_UPPER')",
        "F.conv_transpose1d(line, W(4, 2, 1), stride=2, output_padding=1)",
    ),
]
REFUSALS = [
    (13, "MatMul(x, i)", nox.ModelError, "float32 and int64"),
    (13, "MatMul(mat, mat)", nox.ShapeError, "cannot multiply"),
    (13, "Gemm(x, mat)", nox.ModelError, "multiplies matrices"),
    (13, "Gemm(void, W(3, 1), W(2))", nox.ShapeError, "cannot broadcast"),
    (11, "Conv(image, W(2, 4, 3, 3), kernel_shape=[2, 2])", nox.ModelError, "kernel_shape"),
    (11, "Conv(image, W(2, 4, 3, 3), pads=[1, 1])", nox.ModelError, "expected 4 values"),
    (11, "Conv(image, W(2, 4, 3, 3), auto_pad='SAME')", nox.ModelError, "auto_pad='SAME'"),
    (11, "Conv(image, W(2, 4, 3))", nox.ModelError, "kernel in 1 dims"),
]

TestMatmuls = table_tests(CASES, REFUSALS)
