"""An imported operator accepts the indices that eager torch accepts, and no others."""

import pytest
import torch
from torch.nn import functional as F

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

OPERATORS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :2]),
    "index_copy": lambda x, i: x.clone().index_copy_(0, i, x[2:]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, x[0].abs(), ignore_index=-5),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :2, :2], i.expand(1, 2, 2), 2),
    "subscript": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[2:]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "take": lambda x, i: x[0].take(i),
}
ROUTES = {
    "export": lambda f, *args: imported(model_of(lambda self, x, i: f(x, i)), args),
    "compile": lambda f, *args: torch.compile(f, backend="nox", options={"backend": "reference"}),
    "script": lambda f, *args: imported(torch.jit.trace(f, args), args),
}


CASES = [(name, route) for name in OPERATORS for route in ROUTES if (name, route) != ("max_unpool", "script")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("name", "route"), CASES)
def test_an_index_is_refused_where_torch_refuses_it(name, route):
    function, x = OPERATORS[name], torch.randn(4, 4)
    module = ROUTES[route](function, x, torch.tensor([0, 1]))
    for i in torch.tensor([[0, 2], [0, -1], [0, 4], [0, -5]]):
        try:
            expected = function(x, i)
        except (IndexError, RuntimeError):
            with pytest.raises(nox.InputError):
                module(x, i)
        else:
            found = module(x, i)
            torch.testing.assert_close(found if route == "compile" else found["output"], expected)


def test_the_kernel_that_looks_up_an_embedding_checks_its_index():
    module = imported(torch.nn.Embedding(5, 8), torch.tensor([0, 4]), backend="c")
    assert len(module.kernels) == 1
    with pytest.raises(nox.InputError, match="index -1 is out of range for an axis of size 5"):
        module(torch.tensor([0, -1]))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_dividing_an_integer_by_zero_is_refused_by_the_kernel_that_divides(divide, target):
    a, b = torch.tensor([[7, -7], [5, 0]]), torch.tensor([[2, 3], [-4, 1]])
    module = nox.compile(nox.from_torch(model_of(lambda self, a, b: divide(a, b)), (a, b)), **target)
    assert len(module.kernels) <= 1
    torch.testing.assert_close(module(a, b)["output"].cpu(), divide(a, b))
    with pytest.raises(nox.InputError, match="divided by 0"):
        module(b, a)


def test_dividing_by_a_size_of_zero_is_refused():
    model = model_of(lambda self, x: torch.tensor([7, -7]) // (x.shape[0] - 2))
    module = imported(model, shapes={"x": ("n",)}, domain={"n": (2, 5)})
    assert module(torch.ones(4))["output"].tolist() == [3, -4]
    with pytest.raises(nox.InputError, match="divided by 0"):
        module(torch.ones(2))


@pytest.mark.parametrize(
    "select", [torch.masked_select, lambda x, mask: x.masked_select(mask)], ids=["torch", "method"]
)
def test_a_mask_may_select_more_elements_than_the_tensor_has(select):
    model, x = model_of(lambda self, x, mask: select(x, mask)), torch.randn(5)
    module = imported(model, (x, torch.rand(4, 5) > 0.5), shapes={"mask": ("n", 5)}, domain={"n": (1, 6)})
    for mask in torch.ones(6, 5, dtype=torch.bool), torch.rand(1, 5) > 0.5:
        assert_matches(module, model, x, mask)
