import math

import pytest
import torch

import nox
from tests.functional.twins import table_tests

TestOrderStatistics = table_tests(
    [
        "x.median(), i.median(), void.median(), special.median(), special.nanmedian()",
        "*x.median(1), *i.median(-1, True), *special.median(0), *special.nanmedian(0), *two.median(0)",
        "*x.kthvalue(2), *x.kthvalue(n, 0, True), *two.kthvalue(1)",
        "x.quantile(0.3), x.quantile(0.8, 1, True), special.quantile(0.1), special.nanquantile(0.4), v[0].quantile(1)",
        "x.quantile(k / 2, 0, interpolation='nearest'), x.log().nanquantile(k / 3, -1, interpolation='midpoint')",
        "*j.mode(), *b.mode(1, True), *x.round().mode(0), *two.mode()",
    ],
    [
        ("x.kthvalue(0)", "k is 0"),
        ("x.kthvalue(4, 1)", "k is 4"),
        ("v[:0].median(0)", "no median"),
        ("x.quantile(1.5)", "between 0 and 1"),
    ],
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.uint8, torch.bool])
def test_a_running_extreme_is_carried_along_a_row_of_several_tiles(dtype, target):
    data = (torch.randn(2, 1100, generator=torch.Generator().manual_seed(0)) * 20).round().to(torch.int64).to(dtype)
    if dtype.is_floating_point:
        data[0, 1050], data[1, :3] = math.nan, torch.tensor([-math.inf, 0.0, -0.0])
    with nox.Graph() as graph:
        for result in nox.Tensor("x", data.shape, dtype).cummin(1):
            graph.add_output(result)
    found = [y.cpu() for y in nox.compile(graph, **target)(data.to(target.get("device", "cpu"))).values()]
    torch.testing.assert_close(found, list(data.cummin(1)), rtol=0, atol=0, equal_nan=True)
