import math

import pytest
import torch

import nox


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_parts_of_a_float_are_exact_down_to_subnormal_numbers_and_signed_zeros(dtype, target):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny * info.eps, info.tiny, 0.3, 1, 6, info.max, math.inf], dtype=dtype)
    data = torch.cat([sizes, -sizes, torch.tensor([math.nan], dtype=dtype)])

    def results(x):
        mantissa, power = x.frexp()
        numbers = x[:-1, None]  # torch's conversions do not keep the sign of a NaN
        return x.signbit(), x.copysign(numbers), x.nextafter(x[:, None]), mantissa, power, mantissa.ldexp(power)

    with nox.Graph() as graph:
        for result in results(nox.Tensor("x", data.shape, dtype)):
            graph.add_output(result)
    found = [y.cpu() for y in nox.compile(graph, **target)(data.to(target.get("device", "cpu"))).values()]
    expected = [*results(data)[:-1], data]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert all(torch.equal(a[b == 0].signbit(), b[b == 0].signbit()) for a, b in zip(found, expected))
