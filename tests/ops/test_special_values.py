"""Elementwise ops at signed zeros, infinities, NaN and subnormals, where a shortcut in algebra changes the result."""

import math

import onnx
import onnxruntime
import pytest
import torch

import nox
from tests.support import trace

MAGNITUDES = [0.0, 1e-40, 1e-20, 0.5, 1.0, 2.0, 2.5, 3.0, 1e20, 3e38, math.inf]
VALUES = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES), math.nan])
EXPONENTS = [0, 0.5, -0.5, 1, -1, 1.5, 2, -2, 3, -3, 4, math.inf]
UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor isfinite isinf isnan log log10 log1p "
    "log2 nan_to_num neg reciprocal round rsqrt sigmoid sin sinh sqrt square tan tanh trunc"
)


def call(name, *operands, **options):
    """A function of nox or torch and the inputs. An operand that is a function is given the inputs."""
    return lambda ops, *inputs: getattr(ops, name)(*(x(*inputs) if callable(x) else x for x in operands), **options)


def first(*inputs):
    return inputs[0]


def second(*inputs):
    return inputs[1]


OF_ONE = {name: call(name, first) for name in UNARY.split()}
OF_ONE |= {"sign": lambda ops, x: ops.sign(ops.nan_to_num(x))}
OF_ONE |= {f"x {op} {c}": call(op, first, c) for op in ("add", "sub", "mul", "div") for c in (0, -0.0, 1, -1, 2)}
OF_ONE |= {f"{c} + x": lambda ops, x, c=c: c + x for c in (0, -0.0)} | {"0 - x": lambda ops, x: 0 - x}
POWERS = {f"x ** {c}": call("pow", first, c) for c in EXPONENTS}
POWERS |= {f"x ** tensor({c})": call("pow", first, torch.tensor(float(c))) for c in EXPONENTS}
POWERS |= {f"{c} ** x": call("pow", c, first) for c in (0, 1, -1, 2)}
OF_TWO = {name: call(name, first, second) for name in ("add", "sub", "mul", "div", "pow", "atan2", "logaddexp")}
OF_TWO |= {name: call(name, first, second) for name in ("eq", "ne", "lt", "le", "fmod", "remainder", "floor_divide")}
OF_TWO |= {"trunc": call("div", first, second, rounding_mode="trunc")}


def assert_same(found, expected, what):
    rtol = {2: 2e-2, 4: 2e-6, 8: 1e-13}.get(expected.itemsize, 0)
    found = found.cpu()
    torch.testing.assert_close(found, expected, rtol=rtol, atol=2e-45, equal_nan=True, msg=lambda why: f"{what}: {why}")
    assert torch.equal(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan()), f"the signs of {what}"


def compare(table, inputs, options, folded=False):
    def everything(*operands):
        return [function(nox, *(map(nox.constant, inputs) if folded else operands)) for function in table.values()]

    module = nox.compile(trace(everything, *((tuple(x.shape), x.dtype) for x in inputs)), **options)
    for (name, function), found in zip(table.items(), module(*inputs).values(), strict=True):
        assert_same(found, function(torch, *inputs), name)


def pairs():
    """Without those whose quotient overflows: torch's vectorised remainder is then NaN, and C's is exact."""
    a, b = torch.cartesian_prod(VALUES, VALUES).T
    kept = ~((a / b).isinf() & a.isfinite() & (b != 0))
    return [a[kept], b[kept]]


def test_ops_of_one_tensor_match_torch(target):
    compare(OF_ONE, [VALUES], target)


def test_ops_of_two_tensors_match_torch(target):
    compare(OF_TWO, pairs(), target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_powers_match_torch_for_numbers_and_for_tensors(dtype, target):
    values = VALUES if dtype.itemsize > 2 else VALUES[(VALUES.abs() != 1e-20) & (VALUES.abs() != 1e20)]
    compare(POWERS, [values.to(dtype)], target)


def test_constants_are_folded_to_the_same_values():
    compare(OF_ONE | POWERS, [VALUES], {"backend": "reference"}, folded=True)
    compare(OF_TWO, pairs(), {"backend": "reference"}, folded=True)


def test_an_exponent_of_one_half_that_arrives_at_run_time_takes_no_root(target):
    table = {"given": call("pow", first, second), "chosen": lambda ops, x, e: x ** ops.where(e > 0, 0.5, 2.0)}
    compare(table, [VALUES, torch.tensor(0.5)], target)


def test_imported_powers_match_torch():
    class Powers(torch.nn.Module):
        def forward(self, x):
            return [x**0.5, x**-0.5, x**-2, x ** torch.tensor(0.5), x ** torch.tensor(-0.5)]

    module = nox.compile(nox.from_torch(Powers(), (VALUES,)))
    for place, (found, expected) in enumerate(zip(module(VALUES).values(), Powers()(VALUES), strict=True)):
        assert_same(found, expected, place)


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, -2])
def test_the_pow_of_onnx_matches_onnx_runtime(exponent):
    signature = f"power (float[{len(VALUES)}] x) => (float[{len(VALUES)}] y) <float e = {{{exponent}}}>"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {signature} {{y = Pow(x, e)}}')
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": VALUES.numpy()})
    assert_same(nox.compile(nox.load_onnx(model))(VALUES)["y"], torch.from_numpy(expected), "Pow")
