import torch

import nox
from nox.graph.freeze import freeze
from nox.passes.dead_code import remove_dead_code
from nox.passes.sibling_matmuls import merge_sibling_matmuls
from tests.support import N, check, trace

DOMAIN, SPEC = {N: (0, 4)}, (N, 3, 8)


def count(label, function, device="cpu"):
    frozen = remove_dead_code(freeze(trace(function, SPEC, domain=DOMAIN)))
    return [node.op.label for node in merge_sibling_matmuls(frozen, device).body.walk()].count(label)


def projections(*widths):
    weights, biases = [torch.randn(8, n) for n in widths], [torch.randn(n) for n in widths]
    return lambda x: [x @ w + bias if i != 1 else x @ w for i, (w, bias) in enumerate(zip(weights, biases))]


def test_three_projections_and_their_biases_become_one():
    net = projections(8, 4, 12)
    assert (count("matmul", net), count("add", net)) == (1, 1)
    check(net, net, SPEC, domain=DOMAIN, points=[{N: 0}, {N: 3}], backend="triton")


def test_a_matmul_that_is_also_read_without_its_bias_keeps_both_values():
    q, k, bias = torch.randn(8, 4), torch.randn(8, 4), torch.randn(4)

    def net(x):
        plain = x @ q
        return plain, plain + bias, x @ k + bias

    assert count("matmul", net) == 1
    check(net, net, SPEC, domain=DOMAIN, points=[{N: 2}], backend="triton")


def test_a_width_that_would_misalign_its_neighbours_stays_apart():
    assert count("matmul", projections(8, 3, 4)) == 2


def test_other_devices_are_left_alone():
    assert count("matmul", projections(8, 8, 8), device="cuda") == 3


def test_a_sibling_in_a_branch_is_not_run_outside_it():
    q, k = torch.randn(8, 4), torch.randn(8, 4)

    def net(x):
        outer, branch = x @ q, nox.If(x.sum() > 0)
        with branch:
            with branch.then() as g:
                g.add_output(x @ k)
            with branch.else_() as g:
                g.add_output(outer)
        return branch.output

    assert count("matmul", net) == 2


def test_the_merged_launch_is_labelled_with_the_biases_too():
    graph = trace(projections(8, 4, 12), SPEC, domain=DOMAIN)
    labels = {name for kernel in nox.compile(graph, backend="triton").kernels for name in kernel.ops}
    assert labels == {op.name for op in graph.ops if op.type in ("matmul", "add")}
