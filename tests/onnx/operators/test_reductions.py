"""Reductions and running totals."""

import nox
from tests.onnx.operators.expressions import table_tests

KINDS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

CASES = [
    *((7, f"Reduce{kind}(x), Reduce{kind}(x, axes=[0, 2], keepdims=0)") for kind in KINDS),
    *((18, f"Reduce{kind}(x, [-1]), Reduce{kind}(x, keepdims=0), Reduce{kind}(void, [1])") for kind in KINDS),
    *((18, f"Reduce{kind}(Cast(j, to=INT32), [1])") for kind in KINDS if kind != "LogSumExp"),
    (13, "ReduceSum(x, [1]), ReduceSum(x, noop_with_empty_axes=1), ReduceMean(x, axes=[1]), ReduceLogSum(Abs(x))"),
    (
        18,
        "ReduceSumSquare(x, noop_with_empty_axes=1), ReduceL2(x, np.zeros(0, int), noop_with_empty_axes=1)",
        "x * x, abs(x)",
    ),
    (20, "ReduceSum(void, [0]), ReduceProd(void, [0]), ReduceMax(void, [0]), ReduceMin(void, [0]), ReduceMax(b, [1])"),
    (18, "ReduceL2(Cast(Mul(x, 1000.0), to=FLOAT16), [1])", "(x * 1000).half().float().norm(2, 1, True).half()"),
    (7, "ArgMax(x), ArgMin(x, axis=2, keepdims=0)"),
    (13, "ArgMax(i, axis=-1), ArgMax(i, axis=-1, select_last_index=1), ArgMin(i, axis=1, select_last_index=1)"),
    *(
        (
            14,
            f"CumSum(x, -1, exclusive={e}, reverse={r}), CumSum(i, two, exclusive={e}), CumSum(void, 0, exclusive={e})",
        )
        for e, r in ((0, 0), (0, 1), (1, 0), (1, 1))
    ),
    (14, "CumSum(x, Neg(two)), CumSum(x, Sub(two, two))"),
    (26, "CumProd(x, 1, exclusive=1)", "F.pad(x, (0, 0, 1, -1), value=1).cumprod(1)"),
]
REFUSALS = [
    (18, "ReduceSum(x, Mul([1], two))", nox.UnsupportedError, "constants="),
    (13, "ReduceMax(x, axes=[3])", nox.ShapeError, "axis 3 is out of range"),
    (14, "CumSum(mat, two)", nox.ShapeError, "axis 2 is out of range"),
]

TestReductions = table_tests(CASES, REFUSALS)
