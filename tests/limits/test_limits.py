"""What lies within a limit works, and what lies beyond is refused before the work."""

import pytest
import sympy
import torch
from onnx import AttributeProto, TensorProto, helper

import nox
from nox import limits
from tests.onnx.support import compiled, parse
from tests.support import M, N, assert_results, check, trace


def refused(text):
    return pytest.raises(nox.UnsupportedError, match=f"{text}.*limit is")


def nested(x, kinds):
    """Adds 1 at each level. An "if" is entered while x is below 1000, and a "loop" runs once, as data decides."""
    if not kinds:
        return x
    if kinds[0] == "if":
        with nox.If(x < 1000) as branch:
            with branch.then() as then:
                then.add_output(nested(x + 1, kinds[1:]))
            with branch.else_() as otherwise:
                otherwise.add_output(x)
        return branch.output
    loop = nox.Loop(max_iter=None)
    loop.init_inputs = [x, nox.zeros((), dtype="int64")]
    with loop, loop.body() as body:
        body.add_output(nested(body.inputs[0] + 1, kinds[1:]))
        body.add_output(body.inputs[1] + (body.inputs[0] > 0).long())  # looks like a counter for the host, but is none
        loop.continue_if(body.inputs[0] < -1)
    return loop.outputs[0]


DEEPEST = ["if"] * (limits.MAX_NESTING - limits.MAX_NESTED_LOOPS) + ["loop"] * limits.MAX_NESTED_LOOPS


def test_the_deepest_nesting_works(target):
    module = nox.compile(trace(lambda x: nested(x, DEEPEST), ()), **target)
    assert [module(start)["y0"].item() for start in (0.0, 990.0)] == [limits.MAX_NESTING, 1000]


def test_deeper_nesting_is_refused():
    with refused("nest 49 deep"):
        trace(lambda x: nested(x, ["if", *DEEPEST]), ())
    with refused("loops nest 21 deep"):
        trace(lambda x: nested(x, ["loop"] * 21), ())


def onnx_nest(kinds):
    model = parse("m (bool c, float x, int64 iterations) => (float y0) { y0 = Identity(x) }")
    graph = model.graph
    for level, kind in enumerate(kinds, 1):  # in place, since protobuf copies only so deep
        node = graph.node[0]
        if kind == "loop":
            node.op_type, node.input[:] = "Loop", ["iterations", "", "x"]
            body = f"b (int64 i{level}, bool c{level}, float x{level}) => (bool c{level}, float y{level})"
            graph = node.attribute.add(name="body", type=AttributeProto.GRAPH).g
            graph.CopyFrom(parse(f"{body} {{ y{level} = Neg(x) }}").graph)
            continue
        node.op_type, node.input[0] = "If", "c"
        for name, op in (("else_branch", "Identity"), ("then_branch", "Neg")):
            graph = node.attribute.add(name=name, type=AttributeProto.GRAPH).g
            graph.node.append(helper.make_node(op, ["x"], [f"y{level}"]))
            graph.output.append(helper.make_tensor_value_info(f"y{level}", TensorProto.FLOAT, []))
    return model


def onnx_functions(depth, calls):
    """Each function calls the one below so many times."""
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    bodies = [" ".join(f"v{i + 1} = own.f{level}(v{i})" for i in range(calls)) for level in range(depth - 1)]
    functions = [f"{head} f{i + 1} (v0) => (v{calls}) {{ {body} }}" for i, body in enumerate(bodies)]
    main = f"m (float x) => (float y) {{ y = own.f{depth - 1}(x) }}"
    return parse("\n".join([main, f"{head} f0 (x) => (y) {{ y = Neg(x) }}", *functions]), domains=', "own": 1')


def test_onnx_subgraphs_and_functions_nest_up_to_the_limit():
    assert compiled(onnx_nest(DEEPEST), {"backend": "c"})(True, 2.0, 1)["y0"] == -2
    assert compiled(onnx_functions(limits.MAX_NESTING, calls=1))(2.0)["y"] == -2
    for model in (onnx_nest(["if"] * 49), onnx_nest(["if"] * 2000), onnx_functions(2000, calls=1)):
        with refused("nest 49 deep"):
            nox.load_onnx(model)


def test_functions_that_expand_exponentially_are_refused_before_they_do():
    with refused("at least 549,755,813,888 nodes"):
        nox.load_onnx(onnx_functions(40, calls=2))


def test_every_front_end_counts_nodes_and_axes(monkeypatch):
    class Chain(torch.nn.Module):
        def forward(self, x):
            return x.neg().neg().neg().neg().reshape([1] * 33)

    program = torch.export.export(Chain(), (torch.ones(1),))
    model = parse(f"m (float[1] x) => (y) <int64[33] s = {{{', '.join('1' * 33)}}}> {{ v = Neg(x) y = Reshape(v, s) }}")
    loads = (lambda: trace(Chain(), (1,)), lambda: nox.from_torch(program), lambda: nox.load_onnx(model))
    for load in loads:
        with refused("33 axes"):
            load()
    monkeypatch.setattr(limits, "MAX_NODES", 1)
    for load in loads:
        with refused("at least 2 nodes"):
            load()


def test_the_highest_rank_works(target):
    def function(x):
        return (x.permute(*reversed(range(x.ndim))) + x).repeat(*[1] * (x.ndim - 1), 2).softmax(0).sum(3)

    check(function, function, (2, 1, 1, 2, *[1] * 24, 2, 1, 1, 2), **target)
    with refused("'x0' has 33 axes"):
        trace(function, (1,) * 33)


@pytest.mark.parametrize("split", [nox.unbind, lambda x: x.split(1), lambda x: x.chunk(10**9)])
def test_an_op_with_too_many_results_is_refused(split):
    with refused("1,000,000,000 nodes"):
        trace(split, (10**9,))


HUGE = {
    "ConstantOfShape": "v = ConstantOfShape<value = float[1] {1}>(shape)",
    "Range": "r = Range(zero, count, one) v = Cast<to = 1>(r)",
    "Tile": "v = Tile(pair, shape)",
    "Expand": "v = Expand(unit, shape)",
    "EyeLike": "e = Expand(unit, shape) v = EyeLike(e)",
    "OneHot": "v = OneHot(zero, count, values)",
    "Pad": "v = Pad(pair, pads)",
    "HannWindow": "v = HannWindow(count)",
}


@pytest.mark.parametrize("op", HUGE)
def test_a_huge_constant_is_never_written_out(op):
    constants = """int64[2] shape = {1000000, 1000000}, int64 zero = {0}, int64 one = {1}, float unit = {1},
        int64 count = {1000000000000}, float[1, 2] pair = {1, 2}, float[2] values = {0, 1},
        int64[4] pads = {0, 0, 1000000, 1000000}"""
    model = parse(f"m (float x) => (y, total) <{constants}> {{ {HUGE[op]} y = Add(v, x) total = ReduceSum(v) }}")
    plan = nox.plan(nox.load_onnx(model))
    assert plan.weight_bytes["cpu"] < 1 << 20
    with pytest.raises(nox.DeviceError, match="TiB"):
        compiled(model)(1.0)


def test_a_constant_that_is_too_large_to_fold_is_computed_in_the_call():
    module = nox.compile(trace(lambda x: nox.arange(1 << 26)[-4:] + x, ((4,), "int64")))
    assert_results(module(torch.ones(4, dtype=torch.int64)), torch.arange(4) + (1 << 26) - 3)


@pytest.mark.parametrize("step", [lambda c: nox.cat([c, c + 1]), lambda c: c + 1], ids=["doubling", "adding up"])
def test_folds_have_a_limit_together(step, monkeypatch):
    def function(x):
        constant = nox.arange(100_000.0) * torch.tensor(0.5)
        for _ in range(1000):
            constant = step(constant)
        return constant + x

    monkeypatch.setattr(limits, "MAX_COMPUTED_BYTES", 8 << 20)
    with refused("computed while compiling"):
        trace(function, ())


def test_a_models_own_weights_raise_that_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMPUTED_BYTES", 0)
    weight = torch.randn(64, 64)
    check(lambda x: x @ (nox.mul(weight, 2) + 1).T, lambda x: x @ (weight * 2 + 1).T, (2, 64), atol=1e-4)


def test_a_huge_sparse_tensor_is_refused():
    model = parse("m (float x) => (y) { y = Add(x, w) }")
    values, at = (
        helper.make_tensor("w", TensorProto.FLOAT, [1], [1]),
        helper.make_tensor("", TensorProto.INT64, [1], [0]),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [10**6, 10**6]))
    with refused("the sparse tensor 'w'"):
        nox.load_onnx(model)


def formula(first, depth):
    n = first
    for level in range(depth):
        n = (n + first) * 2 // 3 if level % 2 else (n * 3 + 1) // 4
    return n


def test_the_deepest_formula_works_and_a_deeper_one_is_refused():
    def function(x, depth):
        return nox.zeros((formula(x.dims[0], depth),))

    module = nox.compile(trace(lambda x: function(x, 100), (N,), domain={N: (1, 64)}))
    assert module(torch.ones(37))["y0"].shape == (formula(37, 100),)
    with refused("nests 101 deep"):
        trace(lambda x: function(x, 101), (N,), domain={N: (1, 64)})
    with refused("a dim nests"):
        trace(lambda x: function(x, 2000), (N,), domain={N: (1, 64)})


@pytest.mark.parametrize(
    "dim", [N**10**9, (N + M + sympy.Symbol("a") + sympy.Symbol("b") + 1) ** 60], ids=["high", "wide"]
)
def test_a_formula_that_explodes_is_refused(dim):
    with refused("a dim"):
        trace(lambda x: x, (dim,))
