"""Losses, against torch."""

from tests.functional.twins import table_tests

CASES = [
    "T.mse_loss(x.half(), y), T.l1_loss(x, target=y.double())",
    "T.mse_loss(x, y), T.mse_loss(x, y, reduction='none'), T.l1_loss(x, y, reduction='sum')",
    "T.cross_entropy(x[..., 0], k), T.cross_entropy(x, abs(i[:, 0]) % 3, W(3).abs(), ignore_index=1)",
    "T.nll_loss(x[..., 0], k, reduction='none'), T.nll_loss(x[0, :, 0], two), T.nll_loss(x[..., 0], k * 0 - 100)",
]
REFUSALS = [
    ("T.nll_loss(x[..., 0], k - 3)", "out of range"),
    ("T.mse_loss(x, y, reduction='max')", "reduction is 'max'"),
]

TestLosses = table_tests(CASES, REFUSALS)
