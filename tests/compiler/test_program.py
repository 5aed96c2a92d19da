"""The program is complete: its printed module and a plain evaluator of its data do the same."""

import ast
import random

import pytest
import torch

import nox
from nox.codegen.host.wrapping import COLUMNS, wrapped
from nox.runtime.evaluator import Evaluator
from nox.runtime.formats import USED_BY_MODULES
from tests.graph.flow import cond, lists, repeat
from tests.support import M, N, trace


class Tally(nox.Op):
    def execute_(self, inputs, outputs):
        outputs[0].copy_(inputs[0].flip(0))


def eventful():
    """A loop, a branch on data, two states, an index and a size from data, a custom op and checks of dims."""
    with nox.Graph("eventful", domain={N: (1, 9), M: (0, 12)}) as graph:
        graph.add_state("total", nox.Tensor("total", ()), 100)
        graph.add_state("seen", nox.Tensor("seen", (M,)))
        x, at = nox.Tensor("x", (N,)), nox.Tensor("at", (), "int64")
        (doubled,) = repeat(N, [x], lambda loop, y: y * 2 + loop.iteration)
        (picked,) = cond(x.sum() > 0, lambda: doubled[doubled > 10], lambda: graph.add_op(Tally([x])).outputs[0])
        nox.set_state("seen", nox.cat([nox.get_state("seen"), x]))
        nox.set_state("total", nox.get_state("total") + x[at])
        graph.add_output(picked, "picked")
        graph.add_output(nox.get_state("total") + x.reshape(-1, 2).sum(), "sum")
    return graph


def outcomes(module):
    found = []
    for values, at in [([1, 2], 0), ([-1, -2, -3, 4], 3), ([1, 2], 5), ([1, 2, 3], 0), ([5] * 6, -1), ([1, 1], 0)]:
        try:
            found.append((lists(module(torch.tensor(values).float(), at)), module.stats.launches))
        except nox.NoxError as error:
            found.append((type(error), str(error)))
        found.append(lists(module.state))
    return found


@pytest.mark.parametrize("options", [{}, {"debug": True}, {"gears": [{N: 2, M: 0}]}], ids=str)
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_saved_program_evaluates_as_its_printed_module_runs(backend, options, tmp_path):
    printed = nox.compile(eventful(), backend=backend, **options)
    printed.save(tmp_path)
    evaluated = nox.load(tmp_path)
    kernels = {name: x for name, x in vars(evaluated.compiled.executable.module).items() if name.count("_kernel")}
    evaluated.instance.instantiate(Evaluator(evaluated.compiled.program, kernels).instantiate)
    expected = outcomes(printed)
    assert outcomes(evaluated) == expected
    assert expected[0][0] == [[], 104] and expected[2][0] == [[4, -3, -2, -1], 103]
    assert [each[0] for each in expected[4::2]] == [nox.InputError, nox.ShapeError, expected[8][0], nox.DomainError]
    assert expected[3] == expected[5] == expected[7] and expected[9] == expected[11]


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_module_uses_only_the_names_of_nox_that_the_format_keeps(backend):
    tree = ast.parse(nox.compile(eventful(), backend=backend, debug=True).source)
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths |= {each.asname or each.name: start + each.name for each in node.names}
    names = [ast.unparse(node).partition(".") for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {*paths.values(), *(f"{paths[first]}.{rest}" for first, _, rest in names if first in paths)}
    kept = {each for path in USED_BY_MODULES for each in (path.replace(":", "."), path.partition(":")[0])}
    kept_whole = ("nox.errors", "nox.runtime.triton_math")
    assert "nox.runtime.faults.Faults" in used
    assert [path for path in used - kept if path.startswith("nox") and not path.startswith(kept_whole)] == []


def layers(x):
    for layer in ("first", "second"):
        with_name = nox.Tensor(f"{layer}.weight", (8, 8))
        nox.graph.scope.current().add_const(with_name, torch.randn(8, 8))
        x = nox.layer_norm(nox.matmul(x, with_name, name=f"{layer}/matmul"), (8,), name=f"{layer}/norm")
    return x


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_launch_is_labelled_with_the_nodes_that_it_computes_and_its_offsets_have_names(backend):
    module = nox.compile(trace(layers, (2, N, 8), domain={N: (1, 9)}), backend=backend)
    timed = [each for each in module.profile([torch.randn(2, 3, 8)], 1).kernels if each.name != "set_dims_kernel"]
    assert [kernel.ops for kernel in timed] == [(f"{a}/{b}",) for a in ("first", "second") for b in ("matmul", "norm")]
    host = module.compiled.executable.binaries["cpu"].runs.content if backend == "c" else module.source
    assert host.count("SECOND_WEIGHT_AT") == 2


def test_a_triton_kernel_has_no_parameter_that_it_does_not_use():
    graph = trace(lambda x: nox.scaled_dot_product_attention(x, x, x) + 1, (M, N, 16), domain={N: (1, 99), M: (1, 8)})
    for kernel in nox.compile(graph, backend="triton").kernels:
        (function,) = ast.parse(kernel.source).body
        used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        assert {each.arg for each in function.args.args} <= used


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_no_line_of_a_module_is_too_long_whatever_its_names(backend):
    rows, name = "the number of rows " * 4, "a name with 'quotes', {braces} and \\ é " * 4
    with nox.Graph(name, domain={rows: (1, 9)}) as graph:
        x = nox.Tensor(name, (rows, 3))
        graph.add_output(nox.reshape(x, (-1, 2), name=name * 2)[nox.Tensor("at", (), "int64")], name * 3)
    module = nox.compile(graph, backend=backend)
    assert max(map(len, module.source.splitlines())) <= COLUMNS
    with pytest.raises(nox.ShapeError) as caught:
        module(torch.ones(1, 3), 0)
    assert str(caught.value).startswith(name * 2)


def test_breaking_a_line_keeps_its_meaning():
    rng = random.Random(0)

    def expression(depth):
        if depth == 0:
            text = "".join(
                rng.choices(["a ", "b", "'", '"', "\\", "é", "# ", "(", "]", ", ", "\n"], k=rng.randrange(90))
            )
            return rng.choice(["name", "12", ascii(text), f"f{text[:40] + '{n + 1} {{' + text!a}"])
        form = rng.choice(["{} + {}", "({}, {})", "f({}, k={})", "[{}][{}]", "({}) * ({})", "({} and {})"])
        return form.format(expression(depth - 1), expression(rng.randrange(depth)))

    for _ in range(300):
        form = rng.choice(["x = {}", "a, b = {}, 1", "g({})", "return {}", "x += {}  # a remark", "raise E({})"])
        line = f"    {form.format(expression(4))}"
        before, after = (ast.dump(ast.parse("\n".join(["def f():", *lines]))) for lines in ([line], wrapped(line)))
        assert after == before, line
