"""An imported operator accepts the indices that eager torch accepts, and no others."""

import pytest
import torch
from torch.nn import functional as F

import nox
from tests.frontends.pytorch.support import imported, model_of

OPERATORS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax", include_self=False),
    "index_add": lambda x, i: x.index_add(-1, i, x[:, :2], alpha=2),
    "index_copy": lambda x, i: x.clone().index_copy_(0, i, x[2:]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, x[0].abs(), ignore_index=-5),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :2, :2], i.expand(1, 2, 2), 2),
    "subscript": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "take": lambda x, i: x[0].take(i),
}
ROUTES = {
    "export": lambda f, *args: imported(model_of(lambda self, x, i: f(x, i)), args),
    "compile": lambda f, *args: torch.compile(f, backend="nox", options={"backend": "reference"}),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("route", ROUTES)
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
