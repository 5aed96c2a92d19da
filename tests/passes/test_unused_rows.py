"""Work on rows that a slice drops is not done."""

import pytest
import torch

import nox
from nox.graph.freeze import freeze
from nox.ops.linear import Matmul
from nox.passes.unused_rows import skip_unused_rows
from tests.support import M, N, trace

DOMAIN = {N: (1, 5), M: (1, 9)}


def layer(functional, x, w, position, keeps_all=False):
    q, k, v = (functional.linear(x, each) for each in (w, w * 2, w + 1))
    y = x + functional.scaled_dot_product_attention(q / 8, k, v, is_causal=True)
    y = functional.layer_norm(y + functional.linear(y.tanh(), w), [8])
    return (y[:, position], y) if keeps_all else (y[:, position],)


def rows_of_matmuls(graph):
    nodes = skip_unused_rows(freeze(graph)).body.nodes
    return [graph.domain.maximum(x.output.type.numel) // 8 for x in nodes if x.op == Matmul() and x.output.rank == 2]


@pytest.mark.parametrize("position", [0, -1])
def test_only_keys_and_values_are_computed_for_every_token(position, target):
    w = torch.randn(8, 8) / 3
    graph = trace(lambda x: layer(nox, x, nox.constant(w), position), (N, M, 8), domain=DOMAIN)
    assert rows_of_matmuls(graph) == [5, 45, 45, 5]
    module = nox.compile(graph, **target)
    for x in (torch.randn(1, 1, 8), torch.randn(4, 7, 8)):
        torch.testing.assert_close(module(x)["y0"].cpu(), layer(torch.nn.functional, x, w, position)[0])


def test_a_result_that_has_another_user_is_computed_once():
    graph = trace(lambda x, w: layer(nox, x, w, 0, keeps_all=True), (N, M, 8), (8, 8), domain=DOMAIN)
    assert rows_of_matmuls(graph) == [45] * 4


def test_a_bad_index_in_a_dropped_row_still_raises():
    graph = trace(lambda x, ids: (x[ids] @ x)[:, 0], (8, 8), ((N, M), "int64"), domain=DOMAIN)
    with pytest.raises(nox.InputError):
        nox.compile(graph, backend="c")(torch.randn(8, 8), torch.tensor([[1, 8]]))
