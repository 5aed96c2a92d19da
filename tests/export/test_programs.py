"""An export does what its module does: the same results, bit for bit, and the same refusals."""

from pathlib import Path

import numpy as np
import pytest
import sympy
import torch

import nox
from tests.export.support import Twins, make, python_side
from tests.runtime.test_cuda_waits import counting
from tests.support import M, N, trace


def test_dims_are_checked_and_gears_are_taken(tmp_path):
    domain = nox.Domain({N: (0, 9), M: [2, 4, 7]}, [N * M <= 40])
    graph = trace(lambda x, y: (x.softmax(1) + y, x.sum()), (N, M), (M,), domain=domain)
    twins = Twins(graph, tmp_path, gears=[{N: 3, M: 4}])
    for n, m in ((3, 4), (0, 2), (5, 7)):
        twins.agree(torch.randn(n, m), torch.randn(m))
    twins.refuse(torch.zeros(10, 2), torch.zeros(2), match=r"N is 10 \(axis 0 of the input 'x0'\).* allows 0 to 9")
    twins.refuse(torch.zeros(1, 3), torch.zeros(3), match=r"allows only \[2, 4, 7\]")
    twins.refuse(torch.zeros(1, 2), torch.zeros(4), match="axis 0 of the input 'x1' is 4, but .* needs 2")
    twins.refuse(torch.zeros(9, 7), torch.zeros(7), match="M = 7, N = 9 breaks the domain's constraint")
    assert "forward_at_" in (tmp_path / "model.c").read_text()


def test_dims_that_appear_only_in_formulas_are_found(tmp_path):
    graph = trace(
        lambda x, y: x.sum() + y.sum() + nox.arange(M).sum(), (2 * N + M,), (M // 2,), domain={N: (1, 9), M: (0, 9)}
    )
    twins = Twins(graph, tmp_path)
    for first, second in ((7, 1), (2, 0), (27, 4)):
        twins.agree(torch.randn(first), torch.randn(second))
    twins.refuse(torch.zeros(3), torch.zeros(2), match="no point of the domain")


def test_shapes_that_leave_a_used_dim_open_are_refused(tmp_path):
    twins = Twins(trace(lambda x: x.sum() + nox.arange(N), (N // 2,), domain={N: (2, 6)}), tmp_path)
    twins.agree(torch.randn(3))
    twins.refuse(torch.zeros(2), match="do not decide N")


def test_loops_that_end_by_data_and_their_errors(tmp_path):
    twins = Twins(counting(None, longest=45), tmp_path)
    for stop in (1, 17, 40):
        twins.agree(torch.tensor(stop))
    twins.refuse(torch.tensor(10**9), match="index 40 is out of range for an axis of size 40")
    twins.agree(torch.tensor(3))


def test_branches_and_sizes_that_depend_on_data(tmp_path):
    def net(x):
        kept, branch = x[x > 0], nox.If(x.sum() > 0)
        with branch.then() as graph:
            graph.add_output(nox.cat([kept, kept]))
        with branch.else_() as graph:
            graph.add_output(kept[:1])
        return branch.outputs[0], nox.nonzero(x < 0)

    twins = Twins(trace(net, (N,), domain={N: (0, 50)}), tmp_path)
    for x in (torch.randn(50) + 1, torch.randn(9) - 1, -torch.ones(4), torch.zeros(0)):
        twins.agree(x)


def test_a_failed_call_leaves_the_state_as_it_was(tmp_path):
    past = sympy.Symbol("past")
    state = {"cache": nox.Tensor("cache", (M, past, 2)), "total": nox.Tensor("total", (M,))}
    with nox.Graph(domain={M: (1, 3), N: (1, 4), past: (0, 6)}, state_tensors=state) as graph:
        x, at = nox.Tensor("x", (M, N, 2)), nox.Tensor("at", (), "int64")
        graph.add_state("level", nox.Tensor("level", (2,)), torch.tensor([5.0, 7.0]))
        nox.set_state("cache", cache := nox.cat([nox.get_state("cache"), x], 1))
        nox.set_state("total", total := nox.get_state("total") + x.sum((1, 2)))
        graph.add_output(cache + total[:, None, None] + nox.get_state("level")[at], "y")
        nox.update_state("level", nox.get_state("level") * 2)
    twins, good = Twins(graph, tmp_path), torch.tensor(1)
    twins.refuse(torch.randn(3, 1, 2), torch.tensor(2), match="index 2")
    twins.agree(torch.randn(2, 3, 2), good)
    twins.refuse(torch.randn(2, 1, 2), torch.tensor(-3), match="index -3")
    twins.refuse(torch.randn(2, 4, 2), good, match="reaches 7")
    twins.refuse(torch.randn(1, 1, 2), good, match="reset the state before the dims change")
    twins.agree(torch.randn(2, 2, 2), good)
    twins.reset()
    twins.agree(torch.randn(3, 4, 2), good)


def test_channels_last_tensors_and_odd_names(tmp_path):
    odd = 'a "name" */ with {braces}, ??/ and é\n'
    with nox.Graph(odd, domain={odd: (1, 3)}) as graph:
        x = nox.Tensor(odd, (odd, 3, 4, 5), format="NHWC")
        graph.add_output(nox.relu(x)[nox.Tensor("int", (2,), "int64")], "default")
        graph.add_output(nox.max_pool2d(x, 2), odd * 2, format="NHWC")
    twins = Twins(graph, tmp_path)
    twins.agree(torch.randn(2, 3, 4, 5), torch.tensor([1, 0]))
    twins.refuse(torch.randn(4, 3, 4, 5), torch.tensor([1, 0]), match="with {braces}")


@pytest.mark.slow
@pytest.mark.parametrize("openmp", [0, 1])
def test_a_loaded_module_with_templates_is_exported(tmp_path, openmp):
    filters, weight = torch.randn(8, 3, 3, 3), torch.randn(8, 8)

    def net(x):
        tokens = nox.conv2d(x, filters, padding=1).flatten(2).transpose(1, 2) @ weight
        return nox.scaled_dot_product_attention(tokens, tokens, tokens)

    module = nox.compile(trace(net, (N, 3, 12, 12), domain={N: (1, 9)}), arch=["native", "x86-64"])
    module.save(tmp_path / "saved")
    folder = make(nox.load(tmp_path / "saved").export_c(tmp_path / "c", "net"), f"OPENMP={openmp}")
    x = torch.randn(9, 3, 12, 12)
    np.testing.assert_array_equal(python_side(folder, "net")["Model"]()(x.numpy())["y0"], module(x)["y0"])


def test_random_numbers_follow_the_seed(tmp_path):
    folder = make(nox.compile(trace(lambda x: x + nox.rand((4,)), (4,))).export_c(tmp_path))
    first, same, other = (python_side(folder)["Model"](seed=seed) for seed in (1, 1, 2))
    draws = [model(np.zeros(4))["y0"].tolist() for model in (first, same, other, first)]
    first.reset_state()
    assert draws[0] == draws[1] == first(np.zeros(4))["y0"].tolist() and draws[0] not in draws[2:]


def test_an_artifact_from_before_exports_is_refused(tmp_path):
    module = nox.load(Path(__file__).parents[1] / "artifact" / "format3", rebuild=True)
    with pytest.raises(nox.UnsupportedError, match="an older release saved it"):
        module.export_c(tmp_path / "c")
