"""Activations, against torch."""

from tests.functional.twins import table_tests

ACTIVATIONS = "celu elu hardsigmoid hardtanh leaky_relu logsigmoid relu relu6 selu sigmoid softplus"
GATED = "gelu hardswish mish silu softsign"

CASES = [
    *(f"T.{name}(special), T.{name}(x * 4)" for name in ACTIVATIONS.split()),
    *(f"T.{name}(special[:8]), T.{name}(x * 4), T.{name}(x.to(torch.float16))" for name in GATED.split()),
    "T.gelu(x, approximate='tanh'), T.elu(x, 0.5), T.celu(x, 2.0), T.softplus(x, 3), T.leaky_relu(x, 0.2), T.relu(i)",
    "T.hardtanh(x, -0.5, 0.2), T.prelu(x, W(3)), T.prelu(x, W(1)), T.glu(image, 1), T.sigmoid(i), T.hardtanh(i)",
]
REFUSALS = [
    ("T.gelu(x, 'fast')", "approximate is 'fast'"),
    ("T.glu(x, 1)", "do not add up"),
]

TestActivations = table_tests(CASES, REFUSALS)
