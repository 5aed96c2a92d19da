"""`as_strided` addresses the memory that eager torch would have, by both routes."""

import pytest
import torch
from torch.nn import functional as T

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of


def reads(x):
    n, y = x.shape[0], x * 2
    return [
        y.as_strided((n - 1, 2, 3), (6, 5, 1), 1),
        y[1:, ::2].t().as_strided((n, 4), (1, 0)),  # a view's offset is kept, and its gaps are read
        y.split(2, 1)[1][1:].as_strided((n, 2), (6, 1), 0),
        (x.t() + 1).as_strided((2, n), (1, 6)),
        torch.as_strided_copy(y.t().contiguous(), (n - 3, 2), (2, n), n),
        y.as_strided((n, 2), (y.stride(0), 1)).as_strided((), (), 7),
        y.cumsum(0).cumsum(0).as_strided((3,), (2,)),
        y.sort(0).values.as_strided((3,), (2,)),
        x[1:].as_strided((n, 2), (2, 3)),
        T.adaptive_avg_pool1d(y[None].transpose(1, 2), 1),
    ]


def writes(x):
    n, y, z = x.shape[0], x * 2, x.t() + 1
    y.fill_diagonal_(7)
    z.as_strided((n, 2), (6, 2), 1).mul_(3)
    return [y, z, torch.as_strided_scatter(y[1:, ::2], x[2:, 0], (n - 2,), (3,), 3)]


@pytest.mark.parametrize("function", [reads, writes])
def test_an_import_has_the_strides_of_eager_torch(function):
    model = model_of(lambda _, x: function(x))
    module = imported(model, shapes={"x": ("n", 6)}, domain={"n": (3, 9)}, backend="c", fallback=False)
    for n in (3, 6, 8):
        assert_matches(module, model, torch.randn(n, 6))


@pytest.mark.parametrize("function", [reads, writes])
def test_torch_compile_has_the_strides_of_eager_torch(function):
    torch.compiler.reset()
    options = {"backend": "reference", "fallback": False}
    compiled = torch.compile(lambda x: [y + 1 for y in function(x)], backend="nox", dynamic=True, options=options)
    for x in (torch.randn(5, 6), torch.randn(7, 9)[2:, 1:7]):
        torch.testing.assert_close(compiled(x), [y + 1 for y in function(x)])


def test_a_write_that_is_not_in_a_compiled_input_fails():
    def function(x):
        return torch.as_strided_scatter(x, x[0], (2,), (1,), 0) + 1

    compiled = torch.compile(function, backend="nox", options={"backend": "reference"})
    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(x[:, :2]), function(x[:, :2]))
    with pytest.raises(nox.NoxError, match="reaches memory outside"):
        compiled(x[:, ::2])


def test_a_read_beyond_an_imported_input_fails():
    module = imported(model_of(lambda _, x: x.as_strided((3,), (2,))), shapes={"x": ("n",)}, domain={"n": (2, 9)})
    with pytest.raises(nox.NoxError, match="reaches memory outside"):
        module(torch.ones(4))


def test_strides_that_torch_misreports_are_refused():
    model = model_of(lambda _, x: (x.permute(0, 3, 1, 2).roll(1, 2) + 1).as_strided((9,), (1,)))
    with pytest.raises(nox.UnsupportedError, match="misreports the strides of this roll"):
        nox.from_torch(model, torch.ones(2, 3, 4, 5))
