"""Activations and the softmax family."""

import torch

import nox
from tests.functional import twins
from tests.onnx.operators.expressions import each, load, table_tests

CASES = [
    (7, "Elu(x), Elu(x, alpha=2.0), HardSigmoid(x), LeakyRelu(x), Relu(x), Selu(x, gamma=2.0), Sigmoid(Mul(x, 50.0))"),
    (7, "Softplus(Mul(x, 100.0)), Softsign(x), PRelu(x, v), PRelu(image, W(4, 1, 1))"),
    (14, "Celu(x, alpha=0.5), HardSwish(Mul(x, 3.0)), ThresholdedRelu(x), Shrink(x, bias=0.25), Shrink(i, lambd=2.5)"),
    (20, "Gelu(x), Gelu(x, approximate='tanh'), Mish(x), Relu(Cast(i, to=INT32))"),
    (24, "Swish(x, alpha=2.0)", "x * torch.sigmoid(2 * x)"),
    *(
        (opset, f"{op}(x), {op}(x, axis=0), {op}(x, axis=1), {op}(x, axis=-1), {op}(void, axis=1)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for opset in (11, 13)
    ),
    (9, "Softmax(x)", "x.flatten(1).softmax(1).view(x.shape)"),
]
REFUSALS = [
    (13, "Softmax(x, axis=3)", nox.ShapeError, "axis 3 is out of range"),
    (20, "Gelu(x, approximate='fast')", nox.ModelError, "approximate='fast'"),
    (16, "PRelu(v, x)", nox.ShapeError, "cannot broadcast"),
]

TestActivations = table_tests(CASES, REFUSALS)


@each([(13, "LogSoftmax(s, axis=1)"), (13, "Sub(d := Sub(s, ReduceMax(s, axes=[1])), Log(ReduceSum(Exp(d), [1])))")])
def test_a_tiny_log_probability_is_not_rounded_to_zero(case):
    module = nox.compile(load(case[0], f"(s := Mul(x, 8.0), {case[1]})[1]"), backend="reference")
    (found,) = twins.run(module, twins.POINTS[-1]).values()
    expected = (twins.sample(twins.POINTS[-1], "x") * 8).double().log_softmax(1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-14)
