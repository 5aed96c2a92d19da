import io

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

ROWS = {"shapes": {"x": ("n", 3)}, "domain": {"n": (0, 8)}}


def test_a_conv_net_serves_every_size_from_shapes_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    model = model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 2)]).eval()
    model[1].running_mean.normal_()
    options = {"shapes": {"input": ("n", 3, "h", 12)}, "domain": {"n": (1, 4), "h": (8, 20)}}
    module = imported(model, backend="c", **options)
    for n, h in ((1, 8), (4, 20), (2, 11)):
        assert_matches(module, model, torch.randn(n, 3, h, 12))


def test_attention_stays_whole_and_tokens_are_found_to_be_integers():
    def forward(self, ids):
        x = self.embed(ids).view(*ids.shape, 2, 4).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2)

    model = model_of(forward, embed=nn.Embedding(9, 8))
    graph = nox.from_torch(model, shapes={"ids": ("b", "s")}, domain={"b": (1, 3), "s": (1, 9)})
    assert "scaled_dot_product_attention" in [op.type for each in graph.walk() for op in each.ops]
    module = nox.compile(graph, backend="reference")
    for shape in ((1, 1), (3, 1), (1, 9), (2, 5)):
        assert_matches(module, model, torch.randint(9, shape))


def test_python_branches_on_sizes_hold_at_0_and_1_too():
    def forward(self, x):
        n = x.shape[0]
        return x.new_ones(2, 3) if n == 0 else x * 10 if n == 1 else x + 1 if n > 5 else x - n

    model = model_of(forward)
    module = imported(model, **ROWS)
    for n in range(9):
        assert_matches(module, model, torch.randn(n, 3))


def test_sizes_that_were_not_traced_are_refused():
    model = model_of(lambda self, x: sum(x[i] * i for i in range(x.shape[0])))
    with pytest.warns(UserWarning, match="not traced"):
        module = imported(model, torch.ones(4, 3), shapes={"x": ("n", 3)}, domain={"n": (2, 40)})
    assert_matches(module, model, torch.randn(4, 3))
    with pytest.raises(nox.DomainError, match="traced the model only for"):
        module(torch.randn(31, 3))


def test_a_squeeze_whose_rank_would_change_is_refused():
    module = imported(model_of(lambda self, x: x.squeeze().sum(0)), **ROWS)
    with pytest.raises(nox.ShapeError, match="squeeze"):
        module(torch.ones(1, 3))


def test_a_saved_program_keeps_its_ranges_and_guards(tmp_path):
    model = model_of(lambda self, x: x + 1 if x.shape[0] % 2 else x - 1)
    program = export(model, (torch.ones(5, 3),), dynamic_shapes={"x": {0: Dim.DYNAMIC(max=9)}})
    torch.export.save(program, tmp_path / "model.pt2")
    for source in (program, tmp_path / "model.pt2"):
        module = imported(source)
        assert module.domain.ranges == {"x_dim0": (2, 9)}
        assert_matches(module, model, torch.randn(7, 3))
        with pytest.raises(nox.DomainError, match="traced the model only for"):
            module(torch.randn(4, 3))
    with pytest.raises(nox.DomainError, match="exported for 2 to 9"):
        nox.from_torch(program, shapes={"x": ("n", 3)}, domain={"n": (1, 9)})


def test_a_program_serves_a_size_of_1_if_its_dim_allows_that():
    model = nn.Linear(3, 2)
    module = imported(export(model, (torch.ones(3, 3),), dynamic_shapes=({0: Dim("n", min=1, max=4)},)))
    assert_matches(module, model, torch.randn(1, 3))


def test_derived_dims_of_a_program_are_checked():
    model, n = model_of(lambda self, x, y: x + y[1::2]), Dim("n", min=1, max=4)
    module = imported(export(model, (torch.ones(3), torch.ones(7)), dynamic_shapes=({0: n}, {0: 2 * n + 1})))
    assert_matches(module, model, torch.randn(4), torch.randn(9))
    with pytest.raises(nox.DomainError):
        module(torch.randn(2), torch.randn(7))


def test_cond_and_while_loop_follow_the_data():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: -x, (x,))
        return torch.while_loop(lambda i, y: i < x[0, 0], lambda i, y: (i + 1, y * 2), (torch.tensor(0), y))

    model = model_of(forward, layer=nn.Linear(3, 3))
    module = imported(model, shapes={"x": ("n", 3)}, domain={"n": (1, 4)})
    x = torch.full((1, 3), 3.0)
    torch.testing.assert_close(list(module(x).values()), [torch.tensor(3), model.layer(x) * 8])
    torch.testing.assert_close(list(module(-x.repeat(4, 1)).values()), [torch.tensor(0), x.repeat(4, 1)])


def test_sizes_from_data_and_asserts_about_them():
    def forward(self, x, k):
        count = k.item()
        torch._check(count >= 0)
        torch._check(count <= 2)
        return x[x > 0], x[:, :count]

    model = model_of(forward)
    module = imported(model, (torch.ones(2, 3), torch.tensor(1)), **ROWS)
    assert_matches(module, model, torch.randn(5, 3), torch.tensor(2))
    with pytest.raises(nox.InputError, match="assertion"):
        module(torch.randn(5, 3), torch.tensor(3))


def test_mutated_buffers_are_state_that_starts_at_their_values():
    def forward(self, x):
        self.calls += 1
        self.level.sub_(x)
        return self.level * self.calls

    model = model_of(forward, calls=torch.tensor(0), level=torch.ones(3))
    module = imported(model, torch.ones(3))
    for _ in range(3):  # the level passes through zero
        assert_matches(module, model, torch.ones(3))
    torch.testing.assert_close(module.state["level"], model.level)
    module.reset_state()
    assert module(torch.zeros(3))["output"].tolist() == [1, 1, 1]
    module.reset_state()
    module.state["level"] = torch.full((3,), 5.0)
    assert module(torch.zeros(3))["output"].tolist() == [5, 5, 5]
    module.reset_state()
    assert {name: x.tolist() for name, x in module.state.items()} == {"calls": 0, "level": [1, 1, 1]}
    module.state["level"] = torch.zeros(3)
    assert module(torch.ones(3))["output"].tolist() == [-1, -1, -1]


def test_nested_inputs_and_outputs_get_names():
    def forward(self, pair, scale, *, Mask):
        return {"sum": pair[0] + pair[1], "parts": [Mask * scale, None, pair[0]], "rows": Mask.shape[0]}

    x = torch.ones(2)
    module = imported(model_of(forward), {"Mask": x, "pair": (x, x), "scale": 3})
    results = module(pair_0=x, pair_1=2 * x, Mask=4 * x)
    assert {k: v.tolist() for k, v in results.items()} == {
        "sum": [3, 3], "parts_0": [12, 12], "parts_2": [1, 1], "rows": 2,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Dropout(), {}, nox.UnsupportedError, r"model\.eval\(\)"),
        (nn.BatchNorm1d(3), {}, nox.UnsupportedError, r"model\.eval\(\)"),
        (nn.ReLU(inplace=True), {}, nox.UnsupportedError, "writes to its input"),
        (model_of(lambda self, x: x if x.sum() > 0 else -x), {}, nox.UnsupportedError, r"torch\.cond"),
        (nn.ReLU(), {"shapes": {"x": (2, 3)}}, nox.InputError, r"inputs are \['input'\]"),
        (nn.ReLU(), {"shapes": {"input": ("n",)}}, nox.ShapeError, "has rank 2"),
        (nn.ReLU(), {"domain": {"n": (1, 2)}}, nox.DomainError, "all fixed"),
        ("absent.pt", {}, nox.ModelError, "cannot read"),
        (io.BytesIO(), {}, nox.ModelError, "not BytesIO"),
    ],
)
def test_refusals_say_why(model, options, error, message):
    with pytest.raises(error, match=message):
        nox.from_torch(model, torch.ones(2, 3), **options)
