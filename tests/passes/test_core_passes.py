import pytest
import torch

import nox
from nox.errors import InputError
from nox.graph.freeze import freeze
from nox.ir.control import Check, If, Loop
from nox.passes.attention import recover_attention
from nox.passes.dead_code import remove_dead_code
from nox.passes.hoist import hoist_invariants
from nox.passes.layouts import choose_layouts
from nox.passes.rewrite import rewrite
from nox.passes.split_reductions import LONGEST_ROW, split_long_reductions
from tests.support import M, N, check, trace

DOMAIN = {N: (0, 8), M: (1, 8)}


def function_of(function, *specs, domain=DOMAIN):
    return freeze(trace(function, *specs, domain=domain))


def labels(region):
    return [node.op.label for node in region.nodes]


def only(region, kind):
    (op,) = [node.op for node in region.nodes if isinstance(node.op, kind)]
    return op


def repeat(iterations, starts, step):
    loop = nox.Loop(iterations)
    loop.init_inputs = starts
    with loop.body() as body:
        for result in step(*body.inputs):
            body.add_output(result)
    return loop.outputs


def either(condition, then, otherwise):
    branch = nox.If(condition)
    for opened, function in ((branch.then, then), (branch.else_, otherwise)):
        with opened() as graph:
            for result in function():
                graph.add_output(result)
    return branch.outputs


def test_dead_code_drops_a_carry_that_only_feeds_itself_and_keeps_one_that_feeds_a_result():
    def function(x):
        return repeat(M, [x, x, x], lambda a, b, c: (a + b, b.sin(), c.cos()))[0]

    body = only(remove_dead_code(function_of(function, (N,))).body, Loop).body
    assert (len(body.params), labels(body)) == (2, ["add", "sin"])


def test_dead_code_drops_an_unused_output_of_an_if():
    def function(x):
        return either(N > 2, lambda: (x.sin(), x.exp()), lambda: (x.cos(), x.log()))[0]

    branch = only(remove_dead_code(function_of(function, (N,))).body, If)
    assert (labels(branch.then), labels(branch.otherwise)) == (["sin"], ["cos"])


def test_dead_code_keeps_the_check_of_an_unused_value():
    body = remove_dead_code(function_of(lambda x: [x[3], x.sin()][1], (N,))).body
    assert labels(body) == ["check", "sin"]


def test_hoisting_moves_only_what_no_iteration_changes():
    body = hoist_invariants(function_of(lambda x: repeat(N, [x], lambda a: [a * x.exp()]), (M,))).body
    assert (labels(body), labels(only(body, Loop).body)) == (["exp", "loop"], ["mul"])


def test_hoisting_leaves_a_check_and_what_it_guards_in_a_loop_that_may_make_no_iteration(target):
    def function(x, y):
        return repeat(N, [y], lambda a: [a + x[0].exp()])

    body = hoist_invariants(function_of(function, (N,), (M,))).body
    assert labels(body) == ["loop"]
    assert only(only(body, Loop).body, Check).error is InputError
    points = [{N: 0, M: 2}, {N: 3, M: 2}]
    check(function, lambda x, y: y + len(x) * x[:1].exp().sum(), (N,), (M,), domain=DOMAIN, points=points, **target)


def test_hoisting_leaves_what_is_in_range_only_because_an_iteration_is_made():
    def hoisted(iterations, domain):
        def function(x, y):
            loop = nox.Loop(iterations(x))
            loop.init_inputs = [y]
            with loop.body() as body:
                body.add_output(body.inputs[0] + x[: loop.iteration + 1][0].exp())
            return loop.output

        return "exp" in labels(hoist_invariants(remove_dead_code(function_of(function, (N,), (), domain=domain))).body)

    for iterations in (lambda x: N, lambda x: x.nonzero().shape[0]):
        assert not hoisted(iterations, {N: (0, 8)})
    assert hoisted(lambda x: N, {N: (1, 8)})


def test_the_host_reads_a_slice_of_a_shape_at_a_position_from_data():
    def function(x, axis):
        return repeat(nox.shape_of(x)[axis : axis + 1], [x], lambda a: [a + 1])

    module = nox.compile(trace(function, (N, M), ((), "int64"), domain=DOMAIN), backend="c")
    assert [module(torch.zeros(2, 3), axis)["y0"][0, 0].item() for axis in (0, 1)] == [2, 3]


def test_a_carry_may_be_appended_to_while_another_axis_is_declared_to_grow():
    def function(x):
        loop = nox.Loop(3)
        loop.init_inputs = [x]
        loop.grow(0, 0, 20)
        loop.grow(0, 1, 20)
        with loop.body() as body:
            body.add_output(nox.cat([body.inputs[0], body.inputs[0][:1] + 1]))
        return loop.output

    check(function, lambda x: torch.cat([x, *[x[:1] + 1] * 3]), (2, 3), backend="c")


def test_a_gear_decides_control_flow():
    function = function_of(lambda x: either(N > 2, lambda: [x.sin()], lambda: repeat(N, [x], lambda a: [a * a])), (N,))
    found = {n: labels(rewrite(function, dims={function.domain.symbol(N): n}).body) for n in (1, 3)}
    assert found == {1: ["loop"], 3: ["sin"]}


def test_a_counter_among_the_carries_moves_to_the_host():
    function = function_of(lambda x: repeat(M, [x, nox.constant(0)], lambda a, i: (a + i, i + 2)), (N,))
    loop = only(rewrite(function).body, Loop)
    assert (len(loop.body.params), len(loop.merges)) == (1, 1)


@pytest.mark.parametrize("iterations", [0, 1, 4])
def test_carries_change_all_at_once(iterations, target):
    def step(a, b, c):
        return b, a.flip(0) + c, a

    def expected(*carries):
        for _ in range(iterations):
            carries = step(*carries)
        return carries

    check(lambda *xs: repeat(iterations, xs, step), expected, *[(M,)] * 3, domain=DOMAIN, points=[{M: 7}], **target)


@pytest.mark.parametrize(("other", "launches"), [(lambda y: y - 1, 5), (lambda y: y, 3), (lambda y: y.flip(0), 9)])
def test_a_branch_updates_a_carry_in_place_only_where_that_is_safe(other, launches):
    def function(x):
        loop = nox.Loop(4)
        loop.init_inputs = [x]
        with loop.body() as body:
            (y,) = body.inputs
            body.add_output(*either(loop.iteration % 2 == 0, lambda: [y * 2], lambda: [other(y)]))
        return loop.output

    module = check(function, lambda x: other(other(x * 2) * 2), (M,), domain=DOMAIN, points=[{M: 7}], backend="c")
    assert module.stats.launches == launches


@pytest.mark.parametrize(("axis", "recovered"), [(-1, True), (-2, False)])
def test_attention_is_recovered_only_from_a_softmax_over_the_keys(axis, recovered):
    function = function_of(lambda q, k: (q @ k.transpose(1, 2) / 4).softmax(axis) @ k, (2, M, 16), (2, M, 16))
    found = labels(remove_dead_code(rewrite(function, recover_attention)).body)
    assert ("attention" in found, "matmul" in found) == (recovered, not recovered)


@pytest.mark.parametrize(("longest", "stages"), [(LONGEST_ROW, 1), (LONGEST_ROW + 1, 2)])
def test_only_a_long_reduction_is_split(longest, stages):
    function = function_of(lambda x: x.sum(), (N,), domain={N: (0, longest)})
    assert labels(split_long_reductions(function).body).count("sum") == stages


def test_a_split_reduction_is_right_for_empty_ragged_and_whole_chunks():
    def function(x):
        return (x - 20).clamp(max=-1).sum(), (x * 2 + 1).prod(), (x < 10).all()

    points = [{N: n} for n in (0, 1, 4096, 4097, 99_999)]
    check(function, function, ((N,), "int64"), domain={N: (0, 100_000)}, points=points, backend="c")


def test_an_operand_is_copied_only_if_the_template_cannot_use_it_where_it_lies():
    def copies(view):
        function = function_of(lambda x: nox.scaled_dot_product_attention(*[view(x)] * 3), (M, 8, 8))
        return labels(choose_layouts(remove_dead_code(rewrite(function, recover_attention))).body).count("copy")

    assert (copies(lambda x: x[:, ::2]), copies(lambda x: x[:, :, ::2])) == (0, 1)
