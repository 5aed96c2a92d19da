"""Attention as models write it. Each function takes `nox` or `torch` first, so torch's autograd is its oracle."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import torch

import nox
from tests.support import M, N, assert_results, sample, trace

LOWEST = torch.finfo(torch.float32).min


@dataclass
class Case:
    """The first `count` inputs get gradients."""

    function: object
    specs: list
    points: list = field(default_factory=lambda: [(1, 1), (37, 37), (150, 101)])  # of M and N
    prepare: object = lambda *inputs: inputs
    count: int = 3
    tolerance: float = 2e-5

    def graph(self):
        def with_gradients(*inputs):
            y = self.function(nox, *inputs)
            return y, *nox.grad(y, inputs[: self.count], nox.Tensor("grad", y.shape, y.dtype))

        domain = {dim: (min(sizes), max(sizes)) for dim, sizes in zip((M, N), zip(*self.points))}
        return trace(with_gradients, *self.specs, domain=domain)

    def check(self, **options):
        module = nox.compile(self.graph(), **options)
        for point in self.points:
            inputs = self.prepare(*(sample(spec, dict(zip((M, N), point))) for spec in self.specs))
            wide = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
            y = self.function(torch, *wide)
            grad = torch.randn(y.shape).to(inputs[0].dtype)
            expected = [y, *torch.autograd.grad(y, wide[: self.count], grad.double(), materialize_grads=True)]
            expected = [x.detach().to(like.dtype) for x, like in zip(expected, [grad, *inputs])]
            assert_results(module(*inputs, grad), expected, self.tolerance, self.tolerance)
        return module


def attend(F, *operands, **options):
    return (nox if F is nox else torch.nn.functional).scaled_dot_product_attention(*operands, **options)


def distance(F, q, k):
    """How far each key lies behind each query."""
    return F.arange(q.shape[-2])[:, None] - F.arange(k.shape[-2])


def eager(q, k, v, adjust):
    return adjust(q @ k.transpose(-1, -2)).softmax(-1) @ v


def padded(packed, mask):
    """With all of its keys as low, the second sample gives each the same weight."""
    mask[0], mask[1] = 0, LOWEST
    mask[0, 20:] = LOWEST
    return packed, mask


def eager_bert(F, packed, mask):
    q, k, v = (x.transpose(1, 2) for x in packed.unflatten(-1, (3, 3, 32)).unbind(2))
    return eager(q, k, v, lambda s: s / math.sqrt(32) + mask[:, None, None, :]).transpose(1, 2).flatten(2)


def llama(F, q, k, v):
    k, v = (x.transpose(1, 2).unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
    return attend(F, q.transpose(1, 2), k, v, is_causal=True).transpose(1, 2).flatten(2)


def left_padded(F, q, k, v, is_real):
    """A query that sees only padding gives weight to the keys ahead of it."""
    is_seen = (distance(F, q, k) >= 0) & is_real[:, None, :]
    return eager(q, k, v, lambda s: s * 0.25 + F.where(is_seen, 0.0, LOWEST))


def with_left_padding(q, k, v, is_real):
    is_real[0], is_real[1] = True, torch.arange(is_real.shape[1]) >= 20
    return q, k, v, is_real


def biased(F, q, k, v, bias):
    return eager(q, k, v, lambda s: F.where(distance(F, q, k) >= 0, s, LOWEST) + bias[:, None])


def undoing(q, k, v, bias):
    """The last key's bias takes the mask away from it."""
    bias[1, -1] = -LOWEST
    return q, k, v, bias


def unmasking(F, q, k, v, is_real):
    is_seen = (distance(F, q, k) >= 0) & is_real[:, None, :]
    return attend(F, q, k, v, is_seen | (~is_seen).all(-1, keepdim=True))


def capped_window(F, q, k, v):
    behind = distance(F, q, k)
    return eager(q, k, v, lambda s: F.where((behind >= 0) & (behind < 40), (s / 5).tanh() * 5, -math.inf))


def blind_rows(q, k, v, mask):
    mask[..., ::5, :] = False
    return q, k, v, mask


def nan_to_zero(F, q, k, v, mask):
    weights = F.where(mask, q @ k.transpose(-1, -2), -math.inf).softmax(-1)
    return F.where(weights.isnan(), 0, weights) @ v


def whole_numbers(*inputs):
    return [x.round() for x in inputs]


def ragged(**options):
    def function(F, q, k, v, scale, offsets, key_offsets):
        key_offsets = offsets if options else key_offsets
        if F is nox:
            return nox.segment_attention(q, k, v, offsets, scale=scale, key_offsets=key_offsets, **options)
        parts = []
        for rows, keys in zip(pairwise(offsets.tolist()), pairwise(key_offsets.tolist())):
            own = (x[slice(*ends)].transpose(0, 1) for x, ends in ((q * scale, rows), (k, keys), (v, keys)))
            parts.append(attend(torch, *own, scale=1.0, enable_gqa=True, **options).transpose(0, 1))
        return torch.cat(parts)

    return function


def cut(q, k, v, scale, *_):
    """Segments without queries, without keys, and without either."""
    shares = [0, 0, 0.1, 0.1, 0.2, 1], [0, 0, 0, 0.3, 0.4, 1]
    return q, k, v, scale * 0 + 0.3, *((torch.tensor(each) * len(x)).long() for each, x in zip(shares, (q, k)))


def qkv(stack, head_dim, value_dim=None, keys=N, dtype="float32"):
    return [((*stack, *shape), dtype) for shape in ((M, head_dim), (keys, head_dim), (keys, value_dim or head_dim))]


OFFSETS = [(), ((6,), "int64"), ((6,), "int64")]
CASES = {
    "odd head dims and empty tensors": Case(attend, qkv([2], 5, 19), [(0, 3), (3, 0), (17, 50), (130, 97)]),
    "no stack": Case(attend, qkv([], 16), [(20, 33)]),
    "packed heads under a padding mask": Case(eager_bert, [(2, M, 288), (2, M)], prepare=padded, count=1),
    "repeated heads under a causal mask": Case(llama, [(1, M, 6, 64), *[(1, M, 2, 64)] * 2]),
    "grouped heads": Case(
        lambda F, *x: attend(F, *x, enable_gqa=True), [(2, 4, M, 8), *[(2, 2, N, 8)] * 2], [(33, 20)]
    ),
    "a finite causal mask with left padding": Case(
        left_padded, [*qkv([2], 16, keys=M), ((2, M), "bool")], prepare=with_left_padding
    ),
    "a bias that undoes the mask": Case(biased, [*qkv([2], 8, keys=M), (2, M)], [(70, 1)], undoing),
    "blind rows that see all keys": Case(
        unmasking, [*qkv([2], 8, keys=M), ((2, M), "bool")], [(70, 1)], with_left_padding
    ),
    "a soft cap in a window": Case(capped_window, qkv([1], 16, keys=M)),
    "rows that a mask hides": Case(attend, [*qkv([2], 16), ((M, N), "bool")], [(37, 60)], blind_rows),
    "rows whose NaN become 0": Case(nan_to_zero, [*qkv([2], 8), ((M, N), "bool")], [(37, 60)], blind_rows),
    "a maximum and a clamp with ties": Case(
        lambda F, *x: eager(*x, lambda s: s.maximum(-F.ones(())).clamp(max=2)), qkv([2], 4), [(20, 20)], whole_numbers
    ),
    "a learned bias and temperature": Case(
        lambda F, q, k, v, bias, t: eager(q, k, v, lambda s: s * t.sigmoid() + bias),
        [*qkv([2, 2], 8), (2, M, N), (2, 1, 1)],
        [(20, 33)],
        count=5,
        tolerance=1e-4,
    ),
    "bfloat16": Case(
        llama, [((1, M, 6, 64), "bfloat16"), *[((1, M, 2, 64), "bfloat16")] * 2], [(70, 1)], tolerance=5e-2
    ),
    "causal segments": Case(
        ragged(is_causal=True), [(M, 4, 16), (M, 2, 16), (M, 2, 8), *OFFSETS], prepare=cut, count=4, tolerance=1e-4
    ),
    "segments with keys of their own": Case(ragged(), [(M, 2, 16), *[(N, 2, 16)] * 2, *OFFSETS], prepare=cut),
}
