"""What `F` means to the oracle: torch, with what nox defines where torch refuses or has another name."""

import functools
import math

import numpy as np
import torch

from nox.ops.dropout import factors_at
from tests.fuzz import forests
from tests.fuzz.case import MAX_LENGTH, require

MAX_EXACT = 2048


def wide(dtype):
    return torch.float64 if "float" in dtype else torch.bool if dtype == "bool" else torch.int64


class Functions:
    def __init__(self, state):
        self.state = state

    def __getattr__(self, name):
        if name.startswith("conv"):
            return functools.partial(_convolve, getattr(torch, name))
        return getattr(torch.nn.functional if hasattr(torch.nn.functional, name) else torch, name)

    def matmul_by_blocks(self, x, w):
        """Only on rows that quantising leaves as they are."""
        blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).reshape(-1, 32) * 16
        require((blocks[:, 0] == 127).all() and (blocks[:, 1] <= 0).all() and (blocks[:, 1:].abs() < 64).all())
        require((blocks % 1 == 0).all())
        return x @ w

    def dropped(self, x, key, p):
        """Dropout with a given key. Its hash has no definition outside of nox."""
        factors = factors_at(np.arange(x.numel(), dtype=np.uint64), np.array(key, np.uint64), np.array(p))
        return x * torch.from_numpy(factors).reshape(x.shape)

    def get_state(self, key):
        return self.state[key]

    def set_state(self, key, value, growing=None):
        require(value.ndim == self.state[key].ndim)
        for axis, (new, old) in enumerate(zip(value.shape, self.state[key].shape)):
            require(new <= MAX_LENGTH if axis == growing else new == old)
        self.state[key] = value
        return value

    def cast(self, x, dtype):
        if x.is_floating_point() and "int" in dtype:  # the value of a float that does not fit is unspecified
            limits = torch.iinfo(getattr(torch, dtype))
            require(((x >= limits.min) & (x <= MAX_EXACT) & (x <= float(limits.max))).all())
        return x.to(wide(dtype))

    def bitcast(self, x, dtype):
        return x

    def shape_of(self, x):
        return torch.tensor(x.shape, dtype=torch.int64)

    def slice_axis(self, x, dim, start, end, step):
        ends = [None if bound is None else int(bound) for bound in (start, end)]
        return x.index_select(dim, torch.tensor(range(x.shape[dim])[slice(*ends, step)], dtype=torch.int64))

    def compress(self, x, condition, dim):
        return x.index_select(dim, condition.nonzero()[:, 0])

    def amax(self, x, dim, keepdim):
        return x.amax(dim, keepdim) if x.numel() or not x.is_floating_point() else x.sum(dim, keepdim) - math.inf

    def amin(self, x, dim, keepdim):
        return x.amin(dim, keepdim) if x.numel() or not x.is_floating_point() else x.sum(dim, keepdim) + math.inf

    def sum(self, x, dim=None, keepdim=False, dtype=None):
        return x.sum(dim, keepdim)

    def prod(self, x, dim, keepdim, dtype):
        return x.prod(dim, keepdim)

    def cumsum(self, x, dim, dtype):
        return x.cumsum(dim)

    def cumprod(self, x, dim, dtype):
        return x.cumprod(dim)

    def div(self, a, b, rounding_mode):
        return self._divide(lambda x, y: torch.div(x, y, rounding_mode=rounding_mode), a, b)

    def remainder(self, a, b):
        return self._divide(torch.remainder, a, b)

    def fmod(self, a, b):
        return self._divide(torch.fmod, a, b)

    def _divide(self, function, a, b):
        if a.is_floating_point():
            return function(a, b)
        b = torch.as_tensor(b)  # torch would stop the process at the least integer over -1
        return torch.where(b == 0, 0, function(torch.where(b == -1, -a, a), torch.where((b == 0) | (b == -1), 1, b)))

    def scatter(self, x, dim, index, source):
        require(torch.zeros(x.shape).scatter_add(dim, index, torch.ones(index.shape)).le(1).all())
        return x.scatter(dim, index, source)

    def reverse_axes(self, x):
        return x.permute(list(reversed(range(x.ndim))))

    def nms(self, boxes, scores, threshold, least_score, most, classes):
        def overlap(a, b):
            shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
            return shared / (sum((each[2] - each[0]) * (each[3] - each[1]) for each in (a, b)) - shared)

        boxes, labels, kept = boxes.tolist(), [0] * len(scores) if classes is None else classes.tolist(), []
        require(len(boxes) == len(labels) == len(scores))
        for i in scores.argsort(descending=True, stable=True).tolist():
            rivals = (boxes[k] for k in kept if labels[k] == labels[i])
            if (least_score is None or scores[i] > least_score) and all(
                overlap(boxes[i], b) <= threshold for b in rivals
            ):
                kept.append(i)
        return torch.tensor(kept[:most], dtype=torch.int64)

    def walk_trees(self, x, trees, targets, op):
        require(x.shape[1] >= trees[2])
        return forests.walk(x, forests.grow(*trees), targets, op)

    def topk(self, x, count, dim, largest):
        return [each.narrow(dim, 0, count) for each in x.sort(dim=dim, descending=largest, stable=True)]

    def quantize_linear(self, x, scale, zero, axis, block, dtype, bits):
        bits = bits or torch.iinfo(getattr(torch, dtype)).bits
        low = 0 if dtype[0] == "u" else -(2 ** (bits - 1))
        values = (x / _spread(scale, x, axis, block)).round() + _spread(zero, x, axis, block)
        return values.clamp(low, low + 2**bits - 1)

    def dequantize_linear(self, values, scale, zero, axis, block, dtype):
        return (values - _spread(zero, values, axis, block)) * _spread(scale, values, axis, block)

    def segment_ids(self, offsets, total):
        return torch.repeat_interleave(offsets.diff(), output_size=total)

    def segment_reduce(self, x, offsets, how):
        start = {"max": -math.inf, "min": math.inf} if x.is_floating_point() else {"max": -(2**63), "min": 2**63 - 1}
        parts = x.split(offsets.diff().tolist())
        if how in start:
            parts, how = [torch.cat([part, x.new_full((1, *x.shape[1:]), start[how])]) for part in parts], f"a{how}"
        return torch.stack([getattr(part, how)(0) for part in parts])

    def segment_attention(self, q, k, v, offsets, is_causal, scale, key_offsets):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        cuts, parts = (offsets, *[offsets if key_offsets is None else key_offsets] * 2), []
        for each in zip(*(x.split(at.diff().tolist()) for x, at in zip((q, k, v), cuts)), strict=True):
            queries, keys, values = (x.transpose(0, 1) for x in each)
            scores = queries @ keys.mT * scale
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -math.inf)
            weights = scores.softmax(-1).masked_fill(
                (scores == -math.inf).all(-1, True), 0
            )  # as torch's attention has it
            parts.append(weights @ values)
        return torch.cat(parts, 1).transpose(0, 1)


def _convolve(function, x, *arguments, **options):
    if "transpose" in function.__name__:
        require(all(x.shape[2:]))  # torch takes an empty image only in an empty batch
    else:
        require(x.shape[1])  # without channels torch gives no filters either
    return function(x, *arguments, **options)


def _spread(parameter, x, axis, block):
    """A scale or a zero point for each element."""
    parameter = torch.as_tensor(0 if parameter is None else parameter)
    if not parameter.ndim:
        return parameter
    if block is None:
        require(len(parameter) == x.shape[axis])
        return parameter.reshape(len(parameter), *[1] * (x.ndim - 1 - axis))
    require(parameter.shape == (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :]))
    return parameter.index_select(axis, torch.arange(x.shape[axis]) // block)
