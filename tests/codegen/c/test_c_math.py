import math

import pytest
import torch

import nox
from tests.support import N, trace

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 1e-30, 88.7, 88.8, -87.0, 3.4e38, -3.4e38]
FUNCTIONS = ["exp", "expm1", "log", "log1p", "erf", "tanh", "sin", "cos", "tan", "atan", "asin", "acos"]


def compiled(function, *dtypes):
    return nox.compile(trace(function, *[((N,), dtype) for dtype in dtypes], domain={N: (1, 1 << 20)}), backend="c")


def test_the_vectorised_functions_keep_their_stated_error():
    sizes = torch.logspace(-12, 2, 200_000)
    x = torch.cat(
        [sizes, -sizes, torch.linspace(-10, 10, 200_001), torch.logspace(-38, 38, 99_999), torch.tensor(SPECIAL)]
    )
    # Multiples of pi / 2, and the two floats that lie nearest to any.
    x = torch.cat(
        [
            x,
            torch.arange(9999).double().mul(math.pi / 2).float(),
            torch.tensor([16367173 * 2.0**72, 10741887 * 2.0**11]),
        ]
    )
    results = compiled(lambda x: [getattr(nox, name)(x) for name in FUNCTIONS], "float32")(x)
    for name, found in zip(FUNCTIONS, results.values()):
        expected = getattr(torch, name)(x.double()).float()
        torch.testing.assert_close(
            found, expected, rtol=6e-7, atol=1.3e-38, equal_nan=True, msg=lambda m, n=name: n + m
        )


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_the_vectorised_functions_of_two_operands_agree_with_libm(name):
    plain = torch.cat([torch.randn(300) * 3, torch.logspace(-38, 38, 100), torch.arange(-9, 10) / 2])
    edges = torch.tensor([*SPECIAL, 1 + 2**-23, 1 - 2**-24, 2**24 - 1, 1e8, -1e8, 1e-45])
    a, b = torch.cartesian_prod(*[torch.cat([plain, edges])] * 2).T.contiguous()
    found = compiled(getattr(nox, name), "float32", "float32")(a, b)["y0"]
    expected = getattr(torch, name)(a.double(), b.double()).float()
    torch.testing.assert_close(found, expected, rtol=6e-7, atol=2e-45, equal_nan=True)
    assert torch.equal(found.signbit()[~found.isnan()], expected.signbit()[~found.isnan()])


def test_powers_and_angles_are_exact_where_a_float_can_be():
    bases, exponents = torch.cartesian_prod(torch.arange(-15.0, 16), torch.arange(7.0)).T.contiguous()
    found = compiled(nox.pow, "float32", "float32")(bases, exponents)["y0"]
    assert found.tolist() == [int(a) ** int(b) for a, b in zip(bases, exponents)]
    sines, cosines = compiled(lambda x: (x.sin(), x.cos()), "float32")(
        torch.tensor([-0.0, math.pi / 2, math.pi])
    ).values()
    assert sines[0].signbit() and sines[:2].tolist() == [0, 1] and cosines[::2].tolist() == [1, -1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_convert_exactly_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = compiled(lambda x: x.cast("float32"), dtype)(every)["y0"]
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    halfway = (wide[1:].double() + wide[:-1].double()).div(2).float()
    x = torch.cat([wide, halfway, halfway.nextafter(wide[1:]), halfway.nextafter(wide[:-1]), torch.tensor(SPECIAL)])
    narrow = compiled(lambda x: x.cast(dtype), "float32")(x)["y0"]
    torch.testing.assert_close(narrow, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_division_never_traps(dtype):
    least = torch.iinfo(dtype).min
    module = compiled(lambda a, b: (a.div(b, "trunc"), a.fmod(b)), dtype, dtype)
    quotient, rest = module(torch.tensor([7, least, -7], dtype=dtype), torch.tensor([0, -1, 2], dtype=dtype)).values()
    assert (quotient.tolist(), rest.tolist()) == ([0, least, -3], [0, 0, -1])


def test_minimum_and_maximum_pass_a_nan_on_wherever_it_lies():
    module = compiled(lambda x: (x.amax(), x.amin(), x.relu(), x.minimum(-x), x.argmax()), "float32")
    for place in (0, 17, 99):
        x = torch.randn(100).index_fill(0, torch.tensor(place), math.nan)
        expected = [x.amax(), x.amin(), x.relu(), x.minimum(-x), x.argmax()]
        torch.testing.assert_close(list(module(x).values()), expected, equal_nan=True)


def test_erf_and_tanh_are_right_to_the_last_place_near_their_limits():
    x = torch.linspace(-12, -2, 100_000)
    erf, tanh = compiled(lambda x: (x.erf(), x.tanh()), "float32")(x).values()
    assert (erf - x.double().erf()).abs().max() < 2**-24 and (tanh - x.double().tanh()).abs().max() < 2**-24


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_the_middle_of_gelu_is_as_accurate_as_its_parts(name):
    x = torch.cat([torch.linspace(-14, 14, 400_001), torch.logspace(-38, 38, 999), torch.tensor(SPECIAL)])
    module = compiled(lambda x: (1 + getattr(nox, name)(x), x * (getattr(nox, name)(x / 1.5) + 1)), "float32")
    assert all(f"nox_one_plus_{name}f" in kernel.source for kernel in module.kernels)
    alone, scaled = module(x).values()
    torch.testing.assert_close(alone.double(), 1 + getattr(x.double(), name)(), rtol=0, atol=2e-7, equal_nan=True)
    torch.testing.assert_close(scaled, x * (getattr(x / 1.5, name)() + 1), rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_the_gradient_of_a_maximum_finds_a_gelu_that_is_computed_again(name):
    def pooled(x):
        y = (x * (1 + getattr(nox, name)(x / 1.5))).amax(1)
        return y, *nox.grad(y.sum(), [x])

    x = torch.randn(300, 40, requires_grad=True)
    (expected,) = torch.autograd.grad((x * (1 + getattr(x / 1.5, name)())).amax(1).sum(), x)
    torch.testing.assert_close(nox.compile(trace(pooled, x.shape), backend="c")(x.detach())["y1"], expected)
