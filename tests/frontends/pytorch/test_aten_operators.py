import pytest
import torch
from torch.nn import functional as F

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

INDEX = torch.tensor([[0, 2, 2], [1, 0, 1]])


def writes(x):
    y = x.clone()
    y[:, 1] = 2
    y[..., 1:3] += x[..., :2]
    y[..., ::2] = x[..., :1]
    y[y > 1] = 0
    y[:, [0, 2]] = 1.5
    return y


def scatters(x):
    rows, index = x[0, 0], INDEX.clone()
    merged = [rows.scatter_reduce(1, index, rows, how, include_self=False) for how in ("sum", "amax", "mean")]
    return rows.gather(1, index), rows.scatter(1, index, 7.0), rows.index_add(0, index[0], rows[:3], alpha=2), merged


FAMILIES = {
    "promotion": lambda x: (
        x.half() * torch.tensor(2.0), x.int() / 2, x.int() + torch.tensor(2), torch.add(x, 1, alpha=2), 2 - x, 2**x,
        x.int() > 0.5, (x * 9).long() // 4, (x * 9).long() % -4, torch.where(x > 0, x, 0), (x > 0) & ~(x > 1),
        x.clamp(max=0.5), x.sign(), x.round(decimals=1), x.double() == x,
    ),
    "activations": lambda x: (
        F.elu(x, 0.5), F.selu(x), F.celu(x, 2), F.gelu(x, approximate="tanh"), F.softplus(x), F.hardswish(x), F.glu(x),
        F.relu6(x), F.leaky_relu(x), F.prelu(x, x[0, :, 0, 0]), F.logsigmoid(x), x.softmax(1), x.log_softmax(-1),
    ),
    "reductions": lambda x: (
        x.sum(), x.mean((1, 2), True), x.amax(), *x.max(1), x.min(), x.var(1), x.std((2, 3), False), x.norm(dim=1),
        x.argmax(), x.cumsum(0), *x.topk(2), *x.sort(1, True), (x > 0).any(1), (x > 0).all(), x.logsumexp(0),
    ),
    "views": lambda x: (
        x.chunk(2, 1), x.unbind(1), x[1:, None, ::2, -1], x.flip(0), x.roll(1, 0), x.repeat(1, 2, 1, 1), x.mT.triu(1),
        torch.stack([x, x], 1), torch.cat([x.new_zeros(0), x], 2), F.pad(x, (1, 2), value=3), x[:, :1].squeeze(1),
        F.pad(x, (1, 1, 2, 0), "reflect"), F.pixel_shuffle(x, 2), x.repeat_interleave(2, 1), x[:, INDEX],
    ),
    "sizes": lambda x: (
        torch.arange(x.shape[0]), x / x.shape[0] ** 0.5, x.new_full((x.shape[0] // 2 + 1,), x.numel()),
        x * x[0, 0, 0, 0].item(), torch.eye(x.shape[0]), torch.ones_like(x, dtype=torch.int8), torch.linspace(0, 1, 4),
    ),
    "layers": lambda x: (
        F.layer_norm(x, (6,)), F.rms_norm(x, (6,)), F.group_norm(x, 2), F.instance_norm(x), F.normalize(x),
        F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, return_indices=True), F.adaptive_avg_pool2d(x, (4, 2)),
        F.conv_transpose2d(x, torch.ones(4, 1, 2, 2), stride=2), F.conv1d(x[:, 0], torch.ones(2, 6, 2), padding="same"),
        F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 9), mode="bilinear"), torch.einsum("bchw,bcwv", x, x),
    ),
    "writes": writes,
    "scatters": scatters,
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_eager_torch(family):
    model = model_of(lambda self, x: FAMILIES[family](x))
    module = imported(model, shapes={"x": ("n", 4, 6, 6)}, domain={"n": (2, 5)})
    for n in (2, 5):
        assert_matches(module, model, torch.randn(n, 4, 6, 6))


def uneven_sizes(self, x):
    return F.interpolate(x, scale_factor=1.5, mode="linear"), x[..., :3], x[..., 1:-1], x[..., : int(x.shape[2] * 0.7)]


@pytest.mark.parametrize(
    ("make", "shapes", "sizes"),
    [
        (lambda: torch.nn.TransformerEncoderLayer(8, 2, 8), {"src": ("s", "n", 8)}, [(1, 1, 8), (3, 4, 8)]),
        (lambda: torch.nn.LSTM(8, 4), {"input": (3, "n", 8)}, [(3, 1, 8), (3, 6, 8)]),
        (lambda: model_of(uneven_sizes), {"x": ("n", 2, "s")}, [(1, 2, 1), (3, 2, 5), (2, 2, 2), (2, 2, 6)]),
    ],
)
def test_composite_layers_and_slices_hold_down_to_a_size_of_1(make, shapes, sizes):
    model, domain = make().eval(), {dim: (1, 6) for shape in shapes.values() for dim in shape if isinstance(dim, str)}
    module = imported(model, shapes=shapes, domain=domain)
    for size in sizes:
        assert_matches(module, model, torch.randn(size))


def test_rounding_to_decimals_does_not_overflow_float16():
    model = model_of(lambda self, x: (x.round(decimals=3), x.round(decimals=-1)))
    x = torch.tensor([0.12345, 25.0, 138.6, -60000.0]).half()
    assert_matches(imported(model, x), model, x)


def scalars_and_bytes(self, half, tenth, mask):
    compared = half == tenth, half[0] == 0.1, half < 1e-8, half.bfloat16() >= tenth, mask == 256
    return *compared, half % tenth, half.index_put((mask,), tenth.half(), True)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_compared_scalar_takes_the_type_of_the_tensor_and_a_uint8_index_is_a_mask():
    inputs = torch.tensor([0.1, 0, 0.3]).half(), torch.tensor(0.1), torch.tensor([0, 0, 1], dtype=torch.uint8)
    model = model_of(scalars_and_bytes)
    assert_matches(imported(model, inputs), model, *inputs)


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_the_extreme_of_no_elements_is_refused(extreme):
    model = model_of(lambda self, x: extreme(x[x > 0]))
    module = imported(model, torch.ones(3))
    assert_matches(module, model, torch.tensor([-1.0, 2, 3]))
    with pytest.raises(nox.InputError, match="no elements"):
        module(-torch.ones(3))


def test_the_classes_of_a_multilabel_loss_end_at_the_first_negative_one():
    model = model_of(lambda self, x, y: [F.multilabel_margin_loss(x, y, reduction=how) for how in ("none", "mean")])
    inputs = torch.randn(3, 3), torch.tensor([[2, -1, 1], [-1, 0, 0], [0, 1, -1]])
    assert_matches(imported(model, inputs), model, *inputs)
