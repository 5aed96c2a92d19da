"""Layers that have rows of their own, with symbolic sizes, against eager torch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as T

import nox
from tests.frontends.pytorch.support import assert_matches, imported, model_of

aten = torch.ops.aten


def check(function, make, shapes, sizes=(5, 8), backend="reference", **members):
    """`make(n)` gives the inputs, whose `shapes` have the dim "n". `function` takes the model first."""
    torch.manual_seed(0)
    model = model_of(lambda self, *xs: function(self, *xs), **members)
    shapes = {f"xs_{i}": shape for i, shape in enumerate(shapes)}
    module = imported(model, make(sizes[0]), shapes=shapes, domain={"n": (min(sizes), max(sizes))}, backend=backend)
    assert not module.library_calls
    for n in sizes:
        assert_matches(module, model, *make(n))
    return module


def images(n):
    return (torch.randn(2, 4, n, 7),)


IMAGES = [(2, 4, "n", 7)]


def with_ties_and_nans(n):
    x = torch.randint(-1, 2, (2, 4, n, 7)).float()
    x[0, 0], x[0, 1, :3, 1:5], x[1, 0, 2] = -math.inf, math.nan, math.nan
    return (x,)


def test_max_pools_give_the_first_of_equals_and_the_last_nan():
    samples = torch.linspace(0, 0.99, 16).reshape(2, 4, 2)

    def pools(self, x):
        return (
            T.max_pool2d(x, 3, 2, 1, return_indices=True),
            T.adaptive_max_pool2d(x, (3, 4), True),
            T.adaptive_max_pool1d(x[0], 3, True),
            T.adaptive_max_pool3d(x, (3, 2, 1), True),
            T.fractional_max_pool2d(x, (2, 3), (3, 4), return_indices=True, _random_samples=self.samples),
        )

    check(pools, with_ties_and_nans, IMAGES, samples=samples)


def test_unfold_and_fold_take_any_height():
    def windows(_, x):
        columns = T.unfold(x, (2, 3), (2, 1), (1, 2), (2, 1))
        return columns, T.fold(columns, x.shape[2:], (2, 3), (2, 1), (1, 2), (2, 1)), T.unfold(x[0], 2)

    check(windows, images, IMAGES)


def test_norms_give_their_statistics():
    def norms(self, x):
        return (
            torch.native_layer_norm(x, x.shape[2:], None, None, 1e-3),
            torch.native_group_norm(x, self.w, self.w, 2, 4, x.shape[2] * 7, 2, 1e-3),
            torch.native_batch_norm(x, self.w, None, self.w, self.w, False, 0.1, 1e-3),
            torch.native_batch_norm(x, self.w, None, None, None, True, 0.1, 1e-3),
            aten._fused_rms_norm(x, [7], None, None),
        )

    check(norms, images, IMAGES, w=torch.tensor([0.5, 1, 2, 3]))


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_embedding_bags_skip_padding_and_give_zeros_when_empty(backend):
    def bags(self, ids, weights, offsets):
        modes = [{"mode": "sum", "per_sample_weights": weights}, {"mode": "mean"}, {"mode": "max"}]
        ragged = [T.embedding_bag(ids, self.w, offsets, padding_idx=pad, **mode) for mode in modes for pad in (None, 1)]
        closed = T.pad(offsets, (0, 1), value=ids.shape[0])
        return (
            ragged,
            T.embedding_bag(ids, self.w, closed, include_last_offset=True),
            T.embedding_bag(ids[None], self.w),
        )

    def make(n):
        return torch.cat([torch.tensor([1]), torch.randint(4, (n - 1,))]), torch.randn(n), torch.tensor([0, 1, 1, 3])

    check(bags, make, [("n",), ("n",), (4,)], backend=backend, w=torch.arange(-6.0, 6).reshape(4, 3))


def test_a_view_as_another_element_size_keeps_the_bytes():
    def views(_, x):
        octets = x.view(torch.uint8)
        return octets, x.view(torch.int16), x.view(torch.int64), octets.view(torch.float64), x.half().view(torch.int32)

    check(views, lambda n: (torch.randn(n, 6),), [("n", 6)], backend="c")


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer_hides_padded_keys(norm_first):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    compiled = torch.compile(layer, backend="nox", dynamic=True, options={"backend": "reference"})
    for n in (5, 7):
        x, padding = torch.randn(3, n, 8), torch.arange(n) >= torch.tensor([[n], [2], [4]])
        with torch.no_grad():
            torch.testing.assert_close(
                compiled(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=padding)
            )


def test_fused_attention_gives_its_weights_under_each_kind_of_mask():
    def attend(self, x):
        weights = self.mha.in_proj_weight, self.mha.in_proj_bias, self.mha.out_proj.weight, self.mha.out_proj.bias
        late = torch.arange(x.shape[1]) > torch.arange(x.shape[1])[:, None]
        masks = [(None, None), (late, 0), (late[1:3], 1), (late.expand(2, 2, -1, -1), 2)]
        return [
            torch._native_multi_head_attention(x, x + 1, -x, 8, 2, *weights, mask, True, kind == 1, kind)
            for mask, kind in masks
        ]

    check(attend, lambda n: (torch.randn(2, n, 8),), [(2, "n", 8)], mha=nn.MultiheadAttention(8, 2))


def routed(n):
    return torch.randn(n, 8).bfloat16(), torch.tensor([2, 2, n - 1, n], dtype=torch.int32)


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_grouped_matmul_reads_only_the_experts_that_have_rows(backend):
    weights = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights[1] = math.nan
    module = check(
        lambda self, x, ends: torch._grouped_mm(x, self.w, ends), routed, [("n", 8), (4,)], backend=backend, w=weights
    )
    with pytest.raises(nox.InputError, match="offsets of a grouped matmul must rise"):
        module(routed(5)[0], torch.tensor([3, 2, 4, 5], dtype=torch.int32))


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_the_weights_of_experts_are_not_copied(backend):
    pytest.importorskip("transformers.integrations.moe")  # registers its operator

    def experts(self, x, ids):
        ends = (ids[:, None] <= torch.arange(3)).sum(0)
        grouped = torch.ops.transformers.grouped_mm_fallback(x, self.w.transpose(1, 2), ends)
        return grouped, torch.bmm(self.w[ids], x[..., None]), torch.bmm(x[:, None], self.w[2 - ids])

    def make(n):
        return torch.randint(-2, 3, (n, 64)).float(), torch.randint(3, (n,)).sort().values

    weights = torch.randint(-2, 3, (3, 64, 64), generator=torch.Generator().manual_seed(0)).float()
    module = check(experts, make, [("n", 64), ("n",)], backend=backend, w=weights)
    assert module.plan.arena_bytes["cpu"] < weights[0].nbytes


def test_a_stock_transformer_takes_a_causal_mask_and_padding():
    def translate(self, x):
        n = x.shape[1]
        padding, causal = torch.arange(n) >= torch.tensor([[9], [3]]), torch.full((n, n), -math.inf).triu(1)
        return self.net(x, -x, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    net = nn.Transformer(8, 2, 1, 1, 12, batch_first=True)
    check(translate, lambda n: (torch.randn(2, n, 8),), [(2, "n", 8)], net=net)


def test_the_corners_of_shapes_and_indices_are_those_of_torch():
    def corners(_, x):
        one, index, lengths = x[0, 0], torch.tensor([2, 0, 2]), torch.tensor([1, 0, 2]).expand(x.shape[0], 3)
        return (
            one.transpose(0, -1), one.unfold(0, 1, 1), x.unfold(0, 0, 2), one.gather(0, index[1]),
            x[0].masked_scatter(x > 0, -x), x.index_reduce(1, index, x[:, :3], "mean", include_self=False),
            x.put(index, x[0, :3], True), T.avg_pool2d(x[None], 2, divisor_override=-2),
            torch.segment_reduce(x, "mean", lengths=lengths, axis=1, unsafe=True, initial=2),
            torch.nonzero_static(x > 1, size=4), T.bilinear(x, x, x[:4].expand(2, 4, 4)),
            torch.addmm(index[0], (x * 9).long(), (x * 9).long().T, alpha=2.6, beta=0.5),
        )  # fmt: skip

    check(corners, lambda n: (torch.randn(n, 4),), [("n", 4)])


def test_a_symbolic_axis_is_split_and_chunked():
    check(lambda _, x: (x.split(4), x.chunk(2), x.chunk(3, -1)), lambda n: (torch.randn(n, 4),), [("n", 4)])
