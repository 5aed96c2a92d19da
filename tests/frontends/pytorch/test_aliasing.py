"""Under torch.compile, tensors share memory exactly where they do in eager torch."""

import pytest
import torch
from torch._dynamo import graph_break
from torch.nn import functional as F

from tests.frontends.pytorch.support import assert_matches, imported, model_of


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(function, dynamic=False, backend="reference", **options):
    return torch.compile(function, backend="nox", dynamic=dynamic, options={"backend": backend, **options})


def layout(tensors):
    owners = [x.untyped_storage().data_ptr() for x in tensors]
    return [(owners.index(owner), x.stride(), x.storage_offset()) for owner, x in zip(owners, tensors)]


def assert_as_eager(fast, function, rows=4):
    """The input is a window of a larger tensor, whose contents are compared too."""
    first = torch.randn(9, 9)
    found, expected = ([x, *f(x[2 : 2 + rows, 1:7])] for f, x in ((fast, first.clone()), (function, first)))
    torch.testing.assert_close(found, expected)
    assert layout(found) == layout(expected)


def views(y):
    return (
        y[1], y[1:, ::2], y.t(), y.expand(2, -1, -1), y.unflatten(1, (2, 3))[y.shape[0] // 2], *y.split(4, 1),
        y.unbind(1)[2], y.chunk(2, 1)[1], y.diagonal(1), y.unfold(1, 3, 1), y.detach(), y[:, 2:].t()[1], y, y,
        F.dropout(y, training=False), y.view(torch.int32)[:, :0],
    )  # fmt: skip


def written_views(x):
    y = (x * 2).t().flatten().view(6, -1)
    parts = y[1], y.diagonal(-1), y.unfold(0, 2, 2)
    for part in parts:
        part += 1
    return parts


FUNCTIONS = {
    "of an input": views,
    "of a mutated input": lambda x: views(x.add_(1)),
    "of an intermediate": lambda x: views(x * 2),
    "of a hidden base": lambda x: (*(x.t() * 2).chunk(2), (x[0] + 1).expand(3, -1), (x + 2)[:, ::2]),
    "that were written": written_views,
}


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize(("dynamic", "mode"), [(False, torch.no_grad), (True, torch.inference_mode)])
def test_views_share_memory_as_in_torch(kind, dynamic, mode):
    fast = compiled(FUNCTIONS[kind], dynamic)
    with mode():
        for rows in (4, 5) if dynamic else (4,):
            assert_as_eager(fast, FUNCTIONS[kind], rows)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reads_again", [False, True])
def test_a_write_after_a_graph_break_reaches_the_base(dynamic, reads_again):
    def function(x):
        y = x.t() * 2
        row = y[1]
        graph_break()
        row += 1
        return y * 3 if reads_again else y, row

    assert_as_eager(compiled(function, dynamic, "c"), function)


@pytest.mark.parametrize("rows", [(0, 2, None), (None, 1)])
def test_inputs_may_overlap_differently_from_call_to_call(rows):
    def function(y, row):
        row += 1
        return y * 3, row

    fast = compiled(function)
    for i in rows:
        found, expected = (f(y := torch.ones(3, 2), torch.ones(2) if i is None else y[i]) for f in (fast, function))
        torch.testing.assert_close(found, expected)


def test_a_graph_that_writes_to_an_input_takes_numbers_and_arrays():
    fast, x = compiled(lambda x, scale, array: x.mul_(scale) + torch.from_numpy(array), True), torch.ones(2)
    assert [fast(x, scale, torch.ones(2).numpy()).tolist() for scale in (2.0, 3.0)] == [[3, 3], [7, 7]]


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_results_that_are_distinct_in_torch_have_their_own_memory(backend):
    def forward(self, x):
        return x.clone(), x.clone(), x + 1, x + 1, x * 1, self.table.clone(), torch.ones(2), torch.ones(2)

    model, x = model_of(forward, table=torch.randn(3)), torch.randn(3)
    fast = compiled(model, backend=backend, freeze=True)
    tensors = [x, model.table, *fast(x), *fast(x)]
    assert len({each.data_ptr() for each in tensors}) == len(tensors)
    for result in tensors[2:]:
        result.zero_()
    torch.testing.assert_close(fast(x), model(x))


def test_a_view_of_a_frozen_weight_is_a_view_of_the_weight():
    model = model_of(lambda self, x: (self.weight[1], x + self.weight), weight=torch.nn.Parameter(torch.ones(2, 2)))
    with torch.no_grad():
        compiled(model, freeze=True)(torch.ones(2))[0].zero_()
    assert model.weight.tolist() == [[1, 1], [0, 0]]


def test_a_returned_view_may_join_a_computation_that_needs_gradients():
    row = compiled(lambda x: (x * 2)[0])(torch.ones(2, 2))
    row += torch.ones(2, requires_grad=True)
    assert row.requires_grad


def test_a_write_that_torch_traces_wrongly_is_refused():
    with pytest.raises(Exception, match="writes through unfold"):
        compiled(lambda x: x.unfold(0, 2, 3).add_(1))(torch.ones(6))


def test_an_imported_dropout_returns_its_input_itself():
    def forward(self, x):
        y = x * 2
        self.dropout(y).add_(1)
        return y

    model = model_of(forward, dropout=torch.nn.Dropout())
    assert_matches(imported(model, torch.ones(2)), model, torch.randn(2))
