"""How a model becomes traces: decompositions, writes, merged traces, state and higher-order operators."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import flex_attention

import nox
from nox.frontends.pytorch import tracing
from tests.frontends.pytorch.support import assert_matches, imported, model_of

ROWS = {"shapes": {"x": ("n", 4)}, "domain": {"n": (1, 9)}}


def rows(n):
    return torch.randn(n, 4, generator=torch.Generator().manual_seed(n))


def check(model, sizes=(1, 2, 9), **options):
    graph = nox.from_torch(model, fallback=False, **ROWS | options)
    module = nox.compile(graph, backend="reference")
    for n in sizes:
        assert_matches(module, model, rows(n))
    return graph


def branches(graph):
    return sum(op.type == "If" for op in graph.ops)


def test_traces_that_compute_the_same_are_one():
    def forward(self, x):
        is_causal = x.shape[0] > 1 and self.is_causal
        return nn.functional.scaled_dot_product_attention(x, x, x * x.shape[0], is_causal=is_causal)

    assert branches(check(model_of(forward, is_causal=False))) == 0


@pytest.mark.parametrize(
    ("one", "more"),
    [
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x + torch.tensor([1.0]), lambda x: x + torch.tensor([2.0])),
        (lambda x: x * 2, lambda x: x * x.shape[0] * 3),
        (lambda x: x - x.sin(), lambda x: x.sin() - x),
        (
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
            lambda x: torch.cond(x.sum() > 0, torch.cos, torch.sin, (x,)),
        ),
    ],
    ids=["number", "sign of zero", "literal", "size", "order", "subgraph"],
)
def test_traces_that_differ_at_all_stay_apart(one, more):
    assert branches(check(model_of(lambda self, x: more(x) if x.shape[0] > 1 else one(x)))) == 1


def test_traces_that_read_other_random_numbers_stay_apart():
    def forward(self, x):
        first, second = torch.rand(4), torch.rand(4)
        return first + second, first - (first if x.shape[0] > 1 else second)

    module = imported(model_of(forward), **ROWS)
    assert [bool(module(rows(n))["output_1"].any()) for n in (1, 2)] == [True, False]


def test_traces_that_read_other_weights_stay_apart():
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}
    assert branches(check(model_of(lambda self, x: (self.a if x.shape[0] > 1 else self.b)(x), **layers))) == 1


def test_the_domain_spares_a_trace_for_its_last_size(monkeypatch):
    points, export = [], tracing._export
    monkeypatch.setattr(tracing, "_export", lambda *args: points.append(args[2]) or export(*args))
    check(model_of(lambda self, x: x + self.table[: x.shape[0]].contiguous(), table=rows(12)))
    assert len(points) == 1


def test_threads_may_import_at_once():
    models = [model_of(lambda self, x: self.f(x), f=nn.Sequential(nn.Linear(4, 4), nn.Mish())) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        graphs = list(pool.map(lambda model: nox.from_torch(model, **ROWS), models))
    for model, graph in zip(models, graphs):
        assert_matches(nox.compile(graph, backend="reference"), model, rows(3))


def test_repeated_layers_keep_their_own_results():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softplus()) for _ in range(4)))
    check(model_of(lambda self, x: [self.layers[:i](x).T.contiguous().T for i in (1, 2, 4)], layers=layers))


def seen_through_a_view(x):
    y = x * 2
    row = y[0]
    y += 1
    return row.clone(), y


def seen_through_a_composite(x):
    y = x * 2
    same = y.type_as(x).reshape(-1)
    y.relu_()
    return same


def seen_by_nothing_else(x):
    y = x * 2
    before = y.sum()
    y += before
    return y.relu_().masked_fill_(x > 1, 7), before


def in_a_wider_type(x):
    y = (x * 100).half()
    y += x.double() / 3
    return y


def seen_through_unsafe_views(x):
    y, z = x * 2, x * 3
    parts = y.unsafe_split(2, 1)[0], z.unsafe_chunk(2, 1)[1]
    y += 1
    z += 1
    return [each * 1 for each in parts]


def a_comparison_before_a_write_that_is_seen(x):
    y = x.sin().gt_(0) + 1
    return y, *seen_through_a_view(x)


@pytest.mark.parametrize(
    "function",
    [
        seen_through_a_view,
        seen_through_a_composite,
        seen_through_unsafe_views,
        seen_by_nothing_else,
        in_a_wider_type,
        a_comparison_before_a_write_that_is_seen,
    ],
)
def test_a_write_reaches_all_that_share_the_tensor(function):
    check(model_of(lambda self, x: function(x)))


def test_a_repeated_call_follows_the_default_element_type():
    def forward(self, x):
        narrow = x.long() / 3
        torch.set_default_dtype(torch.float64)
        try:
            return narrow, x.long() / 3
        finally:
            torch.set_default_dtype(torch.float32)

    check(model_of(forward))


def test_the_callers_autocast_does_not_reach_a_module():
    module = imported(model_of(lambda self, x: x @ self.weight, weight=rows(4)), **ROWS)
    with torch.autocast("cpu"):
        found = module(rows(3))["output"]
    torch.testing.assert_close(found, rows(3) @ rows(4))


def test_autocast_and_vmap_are_spelt_out():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = x @ self.weight
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return narrow, torch.vmap(torch.dot)(x, x)

    check(model_of(forward, weight=rows(4)), sizes=(2, 9), domain={"n": (2, 9)})


HIGHER_ORDER = {
    "scan": lambda x: scan(lambda total, row: (total + row, total * row), torch.zeros(4), x),
    "map": lambda x: map_rows(lambda row: row.softmax(0), x),
    "associative_scan": lambda x: associative_scan(torch.maximum, x, 0, combine_mode="generic"),
    "flex_attention": lambda x: flex_attention(*[x.repeat(1, 4)[None, None]] * 3, lambda s, b, h, q, k: s + (q - k)),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_higher_order_operators(name):
    sizes = (5,) if name == "associative_scan" else (3, 9)  # torch unrolls that one
    check(model_of(lambda self, x: HIGHER_ORDER[name](x)), sizes, domain={"n": (sizes[0], sizes[-1])})


def test_a_function_may_return_only_a_view():
    torch._dynamo.reset()
    x = rows(3)
    assert torch.compile(lambda x: x.T, backend="nox")(x).is_set_to(x.T)


def test_an_input_becomes_state():
    def forward(self, x, past, total):
        joined = torch.cat([past, x])
        return {"mean": joined.mean(0) + total, "joined": joined, "sum": total + x.sum(0)}

    model = model_of(forward)
    shapes = {"x": ("n", 4), "past": ("p", 4), "total": (4,)}
    options = {"shapes": shapes, "domain": {"n": (1, 4), "p": (0, 20)}}
    module = imported(model, backend="c", state={"past": "joined", "total": "sum"}, **options)
    past, total = torch.zeros(0, 4), torch.zeros(4)
    for n in (3, 1, 2):
        expected = model(rows(n), past, total)
        torch.testing.assert_close(dict(module(rows(n))), {"mean": expected["mean"]})
        past, total = expected["joined"], expected["sum"]
    with pytest.raises(nox.InputError, match=r"\['cache'\].*inputs are \['x', 'past', 'total'\]"):
        nox.from_torch(model, state={"cache": "joined"}, **options)
    with pytest.raises(nox.InputError, match=r"\['next'\].*outputs are \['mean', 'joined', 'sum'\]"):
        nox.from_torch(model, state={"past": "next"}, **options)


def test_a_returned_cache_is_named_as_the_cause_though_floats_were_tried_first():
    class KeyCache:
        pass

    model = model_of(lambda self, ids: {"y": self.table(ids), "past": KeyCache()}, table=nn.Embedding(5, 2))
    with pytest.raises(nox.UnsupportedError, match=r"returns a KeyCache as 'past'.*use_cache=False.*state="):
        nox.from_torch(model, shapes={"ids": (3,)})


@pytest.mark.parametrize("scheme", ["dynamic-int8", "int8", "int4"])
def test_traces_share_one_quantised_copy_of_each_weight(scheme, tmp_path):
    def forward(self, ids):
        hidden = self.layer(self.table(ids))
        return self.head(hidden.tanh() if ids.shape[0] > 1 else hidden)

    members = {"table": nn.Embedding(4096, 1024), "layer": nn.Linear(1024, 1024), "head": nn.Linear(1024, 4096)}
    members["head"].weight = members["table"].weight
    graph = nox.from_torch(model_of(forward, **members), shapes={"ids": ("n",)}, domain={"n": (1, 64)})
    quantised = nox.quantize(graph, scheme)
    assert branches(graph) == 1
    assert nox.plan(quantised).weight_bytes["cpu"] == pytest.approx(quantised.quantization.bytes_after, rel=0.02)


def test_a_decomposition_may_write_to_its_own_tensors():
    check(model_of(lambda self, x: nn.functional.pad(x[None], (1, 2), "circular")))


def test_a_keyword_that_forward_does_not_name_may_have_dynamic_dims():
    model = model_of(lambda self, x, **others: x + others["bias"].sum(0))
    module = imported(model, shapes={"x": ("n", 4), "bias": ("m", 4)}, domain={"n": (1, 9), "m": (1, 5)})
    torch.testing.assert_close(module(x=rows(7), bias=rows(3))["output"], model(rows(7), bias=rows(3)))
    assert "forward" not in vars(model)


def test_a_path_that_no_likely_size_takes_is_found():
    model = model_of(lambda self, x: x * 2 if x.shape[0] == 37 else x * 3 if x.shape[0] % 7 == 3 else x)
    check(model, sizes=(37, 10, 59, 60), domain={"n": (1, 100)})


def test_sizes_that_may_be_one_need_no_traces_of_their_own(monkeypatch):
    points, export = [], tracing._export
    monkeypatch.setattr(tracing, "_export", lambda *args: points.append(args[2]) or export(*args))
    model = model_of(lambda self, x: x[:, None].expand(-1, 3, -1).transpose(0, 1).reshape(3, -1) @ x.flatten())
    check(model)
    assert len(points) == 1
