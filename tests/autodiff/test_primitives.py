"""Each primitive's gradient is torch's, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nox
from nox.functional.support import emit, factory
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ops import conv, elementwise, marks
from tests.autodiff.support import check_gradients
from tests.graph.flow import cond
from tests.support import M, N, sample, trace

DOMAIN, POINTS = {N: (0, 7), M: (1, 6)}, [{N: 5, M: 3}, {N: 1, M: 1}, {N: 0, M: 6}]
DIFFERENTIABLE = [name for name, row in SCALAR_OPS.items() if "f" in row.kinds and not row.compares and name != "where"]
IN_TORCH = {"remainder": "fmod", "min": "minimum", "max": "maximum"}
FORMULAS = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "exp_off_peak": lambda x: x.exp() - (x == 0).to(x.dtype),
}


def whole_numbers(spec, point):
    """Many ties and zeros."""
    return sample(spec, point).round() if spec[1] == "float64" else sample(spec, point)


@pytest.mark.parametrize("make", [sample, whole_numbers])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_scalar_op_has_torchs_derivative(name, make):
    def function(*xs):
        return emit(elementwise.apply, name, *xs)

    def finite_divisors(spec, point):
        return (x := make(spec, point)) + 3 * (x == 0) if name in ("div", "remainder") else make(spec, point)

    expected = FORMULAS.get(name) or getattr(torch, IN_TORCH.get(name, name), None) or getattr(F, name)
    check_gradients(
        function, *[(40,)] * SCALAR_OPS[name].arity, expected=expected, make=finite_divisors, backend="reference"
    )


def lib(x):
    return torch if isinstance(x, torch.Tensor) else nox


def pooled(x):
    return (F if isinstance(x, torch.Tensor) else nox).avg_pool2d(x, (3, 2), (2, 1), (1, 0))


def windows(x):
    if isinstance(x, torch.Tensor):
        return x.unfold(1, 5, 3)[..., ::2]
    return emit(conv.windows, x, [3], [3], [2])


CASES = {
    "reshape and transpose": (lambda x: x.reshape(x.shape[0], 3, 2).permute(2, 0, 1).sin(), [(N, 6)]),
    "broadcast": (lambda x, y: x * y, [(N, 1, 4), (M, 1)]),
    "where": (lambda x, y: lib(x).where(x > y, x * y, y), [(N, M), (M,)]),
    "cast": (lambda x: x.double().sin(), [((N, 3), "float32")]),
    "slices": (lambda x: x[1::2, 1:4].sum() * x[:, ::3].flip(1), [(N, 7)]),
    "chunks": (lambda x: (parts := x.chunk(4, 1))[3] * parts[0] + parts[1].exp(), [(N, 8)]),
    "windows": (pooled, [(N, 2, 5, 4)]),
    "dilated windows": (windows, [(N, 12)]),
    "sum and mean": (lambda x: x.sum(0) * x.mean(), [(M, 4)]),
    "product": (lambda x: x.prod(1), [(N, 4)], {"make": whole_numbers}),
    "extremes": (lambda x: x.amax(1) * x.amin(1), [(N, 4)], {"make": whole_numbers}),
    "softmax": (lambda x: x.softmax(-1) + x.log_softmax(0), [(M, 5)]),
    "concat": (lambda x, y: lib(x).cat([x, y, x * 2]).tanh(), [(N, 3), (M, 3)]),
    "matmul": (lambda x, y, z: (x @ y.T) @ z, [(N, M, 4), (5, 4), (N, 5, 3)]),
    "cumsum": (lambda x: x.cumsum(0).sin(), [(N, 3)]),
    "cumprod": (lambda x: x.cumprod(1), [(N, 5)], {"make": whole_numbers}),
    "sort": (lambda x: x.sort(1).values * x.topk(1).values, [(N, 4)]),
    "rows by index": (lambda x, i: x[i - 5].sin(), [(10, 3), ((N, M), "int64")]),
    "one of each row": (lambda x, i: x.gather(1, i).exp(), [(N, 10), ((N, 1), "int64")]),
    "gather": (lambda x, i: x.gather(1, i).exp(), [(N, 10), ((N, M), "int64")]),
    "selection by data": (lambda x: x[x > 0].square(), [(N, M)]),
    "scatter": (lambda x, y, i: x.scatter(1, i, y).sin(), [(N, 10), (N, 1), ((N, 1), "int64")]),
    **{
        f"scatter with {op}": (
            lambda x, y, i, op=op: x.scatter_reduce(1, i % 3, y, op),
            [(N, 4), (N, M), ((N, M), "int64")],
            {"make": whole_numbers},
        )
        for op in ("sum", "prod", "amax", "amin")
    },
    "detach": (lambda x: x * x.detach().exp(), [(N, 3)]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_primitive_has_torchs_gradient(case, target):
    function, specs, *options = CASES[case]
    check_gradients(function, *specs, domain=DOMAIN, points=POINTS, **target, **(options[0] if options else {}))


@pytest.mark.parametrize("case", ["windows", "slices", "softmax", "matmul", "gather", "scatter", "sum and mean"])
def test_a_gradient_has_a_gradient(case):
    function, specs = CASES[case]
    check_gradients(lambda *xs: function(*xs).sin(), *specs, domain=DOMAIN, points=POINTS, order=2, backend="c")


def test_the_fill_of_a_pad_has_a_gradient(target):
    def expected(x, fill):
        return F.pad(x - fill, (1, 2, 0, 1)) + fill

    check_gradients(
        lambda x, fill: nox.pad(x, (1, 2, 0, 1), value=fill),
        (M, 3),
        (),
        expected=expected,
        domain=DOMAIN,
        points=POINTS,
        **target,
    )


def test_a_dim_that_may_be_one_is_summed_only_where_it_is(target):
    points = [{N: 4, M: 1}, {N: 1, M: 4}, {N: 3, M: 3}, {N: 0, M: 1}]
    check_gradients(lambda x, y: x * y, (N, 2), (M, 2), domain=DOMAIN, points=points, **target)


def test_a_step_that_depends_on_a_dim(target):
    def function(x, y):
        return x[:: y.shape[0]] * y.sum()

    check_gradients(function, (N, 2), (M,), domain=DOMAIN, points=POINTS, **target)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "max", "min"])
def test_segments_are_reduced_with_torchs_gradient(op, target):
    offsets = torch.tensor([0, 2, 3, 7])

    def expected(x):
        reduce = getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))
        return torch.stack([reduce(part, 0) for part in x.split([2, 1, 4])])

    check_gradients(
        lambda x: nox.segment_reduce(x, offsets, op), (7, 3), expected=expected, make=whole_numbers, **target
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_scale_of_quantised_values_has_a_gradient(dtype, target):
    values = torch.randint(-8, 8, (4, 10), dtype=torch.int8)

    def expected(scale):
        return values * scale.repeat_interleave(4, 1)[:, :10]

    check_gradients(
        lambda scale: nox.dequantize_linear(values, scale, axis=1, block_size=4),
        ((4, 3), dtype),
        expected=expected,
        **target,
    )


def test_what_has_no_gradient_is_refused_by_name():
    class Twice(nox.Op):
        pass

    def function(x):
        return nox.grad(nox.graph.scope.current().add_op(Twice([x], "twice")).outputs[0].sum(), [x])

    with pytest.raises(nox.UnsupportedError, match=r"twice.* has no gradient"):
        trace(function, (3,))


def test_an_unused_input_has_zeros_and_a_vector_needs_its_gradient():
    module = nox.compile(trace(lambda x, y, g: nox.grad(x * 3, [x, y], g), (2,), (3,), (2,)))
    assert [x.tolist() for x in module(*(np.ones(n, "f") for n in (2, 3, 2))).values()] == [[3, 3], [0, 0, 0]]
    with pytest.raises(nox.ShapeError, match="give grad_output"):
        trace(lambda x: nox.grad(x * 3, [x]), (2,))
    with pytest.raises(nox.ModelError, match="only a float"):
        trace(lambda x, i: nox.grad(x.sum(), [i]), (2,), ((2,), "int64"))


def test_a_value_inside_the_graph_has_a_gradient_although_its_users_skip_its_reshape():
    def function(x, w):
        h = x @ w
        y = ((h @ w.T).sin() * x).sum()
        return torch.autograd.grad(y, [h]) if isinstance(x, torch.Tensor) else nox.grad(y, [h])

    x, w = torch.randn(2, 3, 4), torch.randn(4, 5, requires_grad=True)
    torch.testing.assert_close(nox.compile(trace(function, (2, 3, 4), (4, 5)))(x, w)["y0"], function(x, w)[0])


@pytest.mark.parametrize(
    "make", [lambda x: x * 2, lambda x: x.clone(), lambda x: x[:], lambda x: nox.constant([1.0, 2.0])]
)
def test_a_value_that_was_merged_or_folded_is_refused_unless_it_is_watched(make):
    def function(x, mark):
        h = mark(make(x))
        return nox.grad((h * 3 + make(x)).sum(), [h])

    with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
        trace(lambda x: function(x, lambda h: h), (2,))
    assert nox.compile(trace(lambda x: function(x, nox.watch), (2,)))(torch.ones(2))["y0"].tolist() == [3, 3]


ALIASES = {
    "cast": lambda w: w.cast("float32"),
    "slice": lambda w: w[:],
    "gradient": lambda w: nox.grad(w, [w], w)[0],
    "branches": lambda w: cond(w.sum() > 0, lambda: w, lambda: w)[0],
}


@pytest.mark.parametrize("wrap", [lambda f: f, factory], ids=["plain", "in a factory"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_tensor_that_equals_a_watched_one_does_not_get_its_gradient(alias, wrap):
    def function(x, mark):
        w = nox.watch(x)
        h = mark(ALIASES[alias](w))
        return nox.grad((h * 3 + w).sum(), [h, w])

    with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
        trace(lambda x: wrap(function)(x, lambda h: h), (2,))
    found = nox.compile(trace(lambda x: wrap(function)(x, nox.watch), (2,)), backend="reference")(torch.ones(2))
    assert [each.tolist() for each in found.values()] == [[3, 3], [4, 4]]


def test_an_input_that_both_branches_return_is_not_mistaken_for_their_result():
    def function(x):
        (y,) = cond(x.sum() > 0, lambda: x, lambda: x)
        return nox.grad((y * 3 + x.sin()).sum(), [y])

    with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
        trace(function, (2,))


def test_a_state_that_was_set_is_not_mistaken_for_its_new_value():
    with nox.Graph() as graph:
        graph.add_state("s", nox.Tensor("s", (2,)))
        old = graph.get_state("s")
        graph.set_state("s", new := old.sin() + nox.Tensor("x", (2,)))
        loss = ((read := graph.get_state("s")) * 3 + new).sum()
        with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
            nox.grad(loss, [read])
        graph.add_output(nox.grad(loss, [old])[0], "y")
    assert nox.compile(graph, backend="reference")(torch.ones(2))["y"].tolist() == [4, 4]


def test_a_copy_and_a_watched_value_pass_their_gradients_on():
    def function(x):
        return nox.watch(emit(lambda b, value: b.emit(elementwise.Copy(), value), x)).sin()

    check_gradients(function, (5, 3), expected=torch.sin, backend="reference")


def test_a_custom_gradient_replaces_that_of_its_operand():
    def rounded(b, x):
        blank = b.emit(marks.Upstream(), y := elementwise.apply(b, "round", x))
        return b.emit(marks.CustomGradient(1), y, blank, x, elementwise.apply(b, "mul", blank, x))

    def expected(x):
        return x.round() + (x * x - (x * x).detach()) / 2

    check_gradients(lambda x: emit(rounded, x).sin(), (9,), expected=lambda x: expected(x).sin(), backend="reference")


@pytest.mark.parametrize("form", [lambda w: w, lambda w: w.transpose(0, 1), lambda w: w.expand([2, 80, 80])])
def test_a_widened_constant_is_refused_and_has_its_gradient_once_it_is_watched(form):
    def gradient(mark):
        with nox.Graph("widened") as graph:
            w = mark(form(nox.constant(torch.randn(80, 80).half()).cast("float32")))
            graph.add_output(nox.grad((w * nox.Tensor("x", ())).sum(), [w])[0], "y")
        return nox.compile(graph, backend="reference")(3.0)["y"]

    assert (gradient(nox.watch) == 3).all()
    with pytest.raises(nox.UnsupportedError, match="is a constant"):
        gradient(lambda w: w)


def test_a_tensor_with_no_elements_has_an_empty_gradient():
    with nox.Graph("empty") as graph:
        x = nox.Tensor("x", (2,))
        nothing = nox.watch(x[2:])
        for i, each in enumerate(nox.grad(nothing.sum() + (x * x).sum(), [nothing, x])):
            graph.add_output(each, f"y{i}")
    empty, doubled = nox.compile(graph, backend="reference")(torch.ones(2)).values()
    assert empty.shape == (0,) and doubled.tolist() == [2, 2]


@pytest.mark.parametrize(("watched", "first"), [(True, "x"), (True, "y"), (False, "y"), (False, "x")])
def test_a_second_gradient_for_an_intermediate_follows_the_paths_that_the_first_computes_again(watched, first):
    def function(x, grad, watch):
        y = watch(x + x)
        z = y + y
        slope = grad(z.erf(), {"x": x, "y": y}[first], z)
        return grad(slope.sum(), y, None)

    def graph():
        watch = nox.watch if watched else lambda y: y
        return trace(lambda x: function(x, lambda *args: nox.grad(*args)[0], watch), (2,))

    if not watched and first == "x":
        with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
            graph()
        return
    x = torch.tensor([1.0, 0.25], requires_grad=True)
    expected = function(x, lambda *args: torch.autograd.grad(*args, create_graph=True)[0], lambda y: y)
    torch.testing.assert_close(nox.compile(graph())(x.detach())["y0"], expected.detach(), rtol=1e-5, atol=0)


def test_attention_weights_that_an_earlier_gradient_fused_away_are_refused_unless_they_are_watched():
    def function(q, k, v, grad, watch):
        weights = watch((q @ k.transpose(-1, -2)).softmax(-1))
        loss = (weights @ v).sin().sum()
        return grad(loss, q), grad(loss, weights)

    def graph(watch):
        return trace(lambda *xs: function(*xs, lambda *args: nox.grad(*args)[0], watch), *[(1, 2, 20, 16)] * 3)

    with pytest.raises(nox.UnsupportedError, match=r"nox\.watch"):
        graph(lambda y: y)
    xs = [torch.randn(1, 2, 20, 16, requires_grad=True) for _ in range(3)]
    expected = function(*xs, lambda *args: torch.autograd.grad(*args, retain_graph=True)[0], lambda y: y)
    found = nox.compile(graph(nox.watch))(*(x.detach() for x in xs))
    torch.testing.assert_close(tuple(found.values()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("before", [lambda x: x, lambda x: -x.flip(0) * 2], ids=["cast", "chain"])
def test_the_paths_through_recomputed_values_are_summed_before_they_are_rounded(before):
    def function(x, weights, grad):
        slope = grad((before(x).to(torch.float32).log_softmax(0) * weights).sum(), x)
        return grad((slope.to(torch.float32) * weights).sum(), x)

    torch.manual_seed(0)
    x, weights = torch.randn(6, 512).half().requires_grad_(), torch.randint(-8, 8, (6, 512)).float()
    expected = function(x, weights, lambda *args: torch.autograd.grad(*args, create_graph=True)[0])
    graph = trace(lambda *xs: function(*xs, lambda *args: nox.grad(*args)[0]), ((6, 512), "float16"), (6, 512))
    torch.testing.assert_close(nox.compile(graph)(x.detach(), weights)["y0"], expected.detach(), rtol=2e-3, atol=1e-4)
