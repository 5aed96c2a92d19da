"""Reductions and scans, against torch."""

import torch

import nox
from tests.functional.twins import table_tests
from tests.support import trace

CASES = [
    "*x.cummax(1), *i.cummin(-1), *b.cummax(0), *special.cummax(0), *special.flip(0).cummin(0), *void.cummax(0)",
    "(x * 200).logcumsumexp(-1), special.logcumsumexp(0), (v - inf).logcumsumexp(0), void.logcumsumexp(0)",
    "two.sum([0]), two.cumsum(0), *two.max(-1), *two.sort(), two.argmin(0), two.float().softmax(0)",
    "T.max(i, torch.tensor(0)), T.min(x, W(3, 1))",
    *(
        f"T.{name}(x), T.{name}(x, 1), T.{name}(x, (0, -1), keepdim=True), T.{name}(x.to(torch.bfloat16), 2)"
        for name in ("sum", "mean", "amax", "amin", "var", "std", "any", "all")
    ),
    *(
        f"T.{name}(i, 2), T.{name}(b, 1), T.{name}(j.to(torch.int8), 1)"
        for name in ("sum", "prod", "amax", "amin", "any", "all", "cumsum", "cumprod", "count_nonzero")
    ),
    *(
        f"T.{name}(i), T.{name}(i, 1), T.{name}(i, -1, True), T.{name}(special), T.{name}(x, None, True)"
        for name in ("argmax", "argmin")
    ),
    *(
        f"T.{name}(x), T.{name}(x, y), *T.{name}(i, 2), T.{name}(x, 0, True).indices, T.{name}(special)"
        for name in ("max", "min")
    ),
    *(
        f"T.{name}(x * 100, 1), T.{name}(x, -1), T.{name}(x.to(torch.float16), 0)"
        for name in ("softmax", "log_softmax")
    ),
    "T.prod(x), T.sum(i, 1, dtype=torch.float64), T.mean(i, 1, dtype=torch.float32), T.sum(two), T.sum(two, 0)",
    "T.sum(void, 0), T.prod(void, 0), T.mean(void, 0), T.any(void, 0), T.all(void, 0), T.softmax(void, 0)",
    "T.var(x, 2, False), T.var(x + 1e3, 1, correction=0.5), T.std(x, 1, correction=0), T.var(x.to(torch.float64), 1)",
    "T.mean((image + 9).to(torch.float16) * 1000)",
    *(f"T.norm(x, {p}), T.norm(x, {p}, 1, True)" for p in ("0", "1", "2", "3", "0.5", "inf", "-inf", "'fro'")),
    "T.logsumexp(x * 100, (0, 2)), T.logsumexp(special[:, None], 1), T.logsumexp(void, 0), T.logsumexp(i, 1, True)",
    "T.cumsum(x, 0), T.cumsum(x, -1), T.cumprod(x, 1), T.cumsum(void, 0), T.cumsum(i, 1, dtype=torch.float32)",
    "T.diff(x), T.diff(i, 2, 1), T.diff(b, dim=0)",
    ("T.amax(void, 0), T.sum(x, [])", "torch.cat([void, torch.full((1, 3), -inf)]).amax(0), x"),
]
REFUSALS = [
    ("T.sum(x, 3)", "axis 3 is out of range"),
    ("T.sum(x, (1, -2))", "one axis twice"),
    ("x.var(False)", "an axis is an int, not False"),
    ("T.sum(x, 1.0)", "an axis is an int"),
    ("T.argmax(x, (0, 1))", "an axis is an int"),
    ("T.argmax(x[:0], 0)", "axis 0 is empty"),
    ("T.norm(x, 'nuc')", "p is 'nuc'"),
    ("T.cumsum(b, 0, 'bool')", "cannot be a bool"),
]

TestReductions = table_tests(CASES, REFUSALS)


def test_a_log_softmax_that_is_spelled_out_keeps_a_tiny_log_probability():
    def spelled_out(x):
        shifted = x - x.amax(1, True)
        return shifted - shifted.exp().sum(1, True).log()

    x = torch.tensor([[0.0, -20.0]])
    (found,) = nox.compile(trace(spelled_out, x.shape), backend="reference")(x).values()
    torch.testing.assert_close(found.double(), x.double().log_softmax(1), rtol=1e-5, atol=0)
