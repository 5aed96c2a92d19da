"""Dims as sympy expressions, and names of any text."""

import re

import pytest
import sympy
import torch
from onnx import TensorProto, helper

import nox
from nox import symbolic as S
from nox.symbolic.bridge import from_sympy
from tests.parsers.cases import EXACT, RANGES, case, fold, generators, noise, tree, value

SYMPY = EXACT | {
    "//": lambda x, y: sympy.floor(x / y),
    "%": lambda x, y: sympy.Mod(x, y, evaluate=False),
    "min": lambda x, y: sympy.Min(x, y, evaluate=False),
    "max": lambda x, y: sympy.Max(x, y, evaluate=False),
}
A, B = sympy.symbols("a b")


def test_an_expression_keeps_its_value_on_the_way_in_and_out():
    domain, compared = nox.Domain(RANGES), 0
    for rng in generators():
        node = tree(rng, 3)
        try:
            written = fold(node, SYMPY, lambda x: sympy.Symbol(x) if x in RANGES else sympy.Integer(x))
        except (ValueError, TypeError, ZeroDivisionError):  # sympy's own refusal
            continue
        with case(node):
            dim = from_sympy(written, domain.symbol)
            again, (low, high) = from_sympy(domain.spell(dim), domain.symbol), domain.min_max(dim)
            for point in domain.enumerate_points():
                if (exact := value(node, point)) is not None:
                    values = {domain.symbol(name): n for name, n in point.items()}
                    assert low <= exact == S.evaluate(dim, values) == S.evaluate(again, values) <= high
            compared += 1
    assert compared > len(list(generators())) / 3


def deep(levels):
    dim = A
    for _ in range(levels):
        dim = sympy.Add(sympy.Mul(dim, B, evaluate=False), 1, evaluate=False)
    return dim


def shared(levels):
    dim = A
    for _ in range(levels):
        dim = sympy.Add(dim, dim, evaluate=False)
    return dim


NO_DIMS = [
    *[A / 2, A**B, 2**A, sympy.sqrt(A), A * 0.5, sympy.sin(A), sympy.oo, sympy.nan, sympy.zoo, sympy.I, sympy.pi],
    *[A < 3, sympy.true, sympy.Tuple(A), sympy.ImmutableMatrix([A]), sympy.Function("f")(A), sympy.Interval(0, 1)],
    *[
        sympy.Sum(A, (A, 0, 3)),
        sympy.IndexedBase("v")[A],
        A // (A - B),
        sympy.Mod(A, 0, evaluate=False),
        A**-1,
        -1,
        1.5,
        None,
        b"a",
        [A],
        object(),
    ],
    *[deep(2000), shared(60), 2**70, A + 2**70],
]


@pytest.mark.parametrize("index", range(len(NO_DIMS)))
def test_what_is_no_dim_is_refused(index):
    with pytest.raises(nox.NoxError), nox.Graph(domain={A: (1, 4), B: (1, 4)}) as graph:
        graph.add_output(nox.Tensor("x", (NO_DIMS[index],)) + 1)
        nox.compile(graph)(torch.ones(3))


def named_graph(dims, tensors):
    """Has a loop, state, a lookup and a check that the run decides, so that its code uses all of its own names."""
    x, y, at, state, op, result, carry = tensors
    states = {state: nox.Tensor(state, ())}
    with nox.Graph(op, state_tensors=states, domain=dict.fromkeys(dims, (1, 4))) as graph:
        total = nox.add(nox.Tensor(x, dims[:2]), nox.Tensor(y, dims[2:]), name=op)
        loop = nox.Loop(total.dims[0], name=carry)
        loop.init_inputs = [total.index_select(0, nox.Tensor(at, (1,), "int64"))]
        with loop, loop.body() as body:
            body.add_output(body.inputs[0] * 2)
        graph.set_state(state, loop.outputs[0].sum())
        graph.add_output(loop.outputs[0], result)
    return graph


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_no_name_collides_with_generated_code_or_breaks_out_of_it(backend, tmp_path):
    plain = nox.compile(named_graph(list("hijk"), list("stuvwxy")), backend=backend)
    code = "\n".join([plain.source, *(kernel.source for kernel in plain.kernels)])
    words = sorted(set(re.findall(r"[A-Za-z_]\w*", re.sub(r'(?s)""".*?"""|# [^\n]*', "", code))))
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    for rng in generators(cost=100):
        names = list(dict.fromkeys(word if rng.random() < 0.7 else noise(rng) for word in rng.sample(words, 30)))
        dims, tensors = names[:4], names[4:11]
        with case(names[:11], may_be_refused=False):
            try:
                graph = named_graph(dims, tensors)
            except nox.ModelError as error:
                assert "names are unique" in str(error)
                continue
            nox.compile(graph, backend=backend).save(tmp_path / "model.nox")
            module = nox.load(tmp_path / "model.nox")
            torch.testing.assert_close(module(x, y, torch.tensor([1]))[tensors[5]], (x + y)[1:] * 4)
            torch.testing.assert_close(module.state[tensors[3]], (x + y)[1].sum() * 4)
            assert list(map(str, module.domain.ranges)) == dims
            with pytest.raises(nox.ShapeError, match="cannot broadcast"):
                module(x, y[:, :2], torch.tensor([1]))


def test_an_onnx_dim_name_is_only_ever_text():
    for rng in generators(cost=4):
        name = noise(rng).replace("\udc80", "")
        x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, [name, name]) for each in "xy")
        model = helper.make_model(helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "m", [x], [y]))
        with case(name, may_be_refused=False):
            keys = [name] if name.lower() not in ("", "?", "*", "-1", "none") else ["x_dim0", "x_dim1"]
            module = nox.compile(nox.load_onnx(model, domain=dict.fromkeys(keys, (2, 3))), backend="reference")
            assert module(torch.ones(3, 3))["y"].sum() == -9
            with pytest.raises(nox.DomainError):
                module(torch.ones(4, 4))
