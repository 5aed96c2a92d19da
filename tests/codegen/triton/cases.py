"""A small graph for each schedule and template, at sizes that give several programs and a ragged tail."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import nox
from nox.functional.selection import suppress
from tests.fuzz import forests
from tests.support import K, M, N, assert_results, sample, trace

F16, BF16, I64 = "float16", "bfloat16", "int64"
LONG = 10**6
attend = nox.scaled_dot_product_attention


@dataclass
class Case:
    function: Callable
    specs: list
    points: list = field(default_factory=lambda: [{}])  # the domain just holds them
    shows: str = ""  # a piece of source by which the intended schedule is known
    prepare: Callable = lambda *inputs: inputs
    tolerance: float = 2e-5
    bounds: dict = field(default_factory=dict)  # ranges that reach beyond the points

    def graph(self):
        domain = {dim: (min(p[dim] for p in self.points), max(p[dim] for p in self.points)) for dim in self.points[0]}
        return trace(self.function, *self.specs, domain=domain | self.bounds)

    def inputs(self, point):
        return self.prepare(*(sample(spec, point) for spec in self.specs))

    def check(self, points=None, **options):
        """Compares the case with the reference, and returns its module."""
        graph = self.graph()
        module, reference = nox.compile(graph, **options), nox.compile(graph, backend="reference")
        for point in points or self.points:
            inputs = self.inputs(point)
            assert_results(module(*inputs), list(reference(*inputs).values()), self.tolerance, self.tolerance)
        return module


def at(*points):
    return [dict(zip((N, M, K), point)) for point in points]


def special(x, *rest):
    """The first rows hold a NaN, only -inf, a long start of -inf, +inf, and a mask's huge negative number."""
    x[0, -1], x[1], x[2, :-3], x[3, 1], x[4, 1:] = math.nan, -math.inf, -math.inf, math.inf, -3e38
    return x, *rest


def ties(x):
    x = (x * 3).round()
    x[..., ::7], x[..., 1::11], x[..., 2::13] = math.nan, -0.0, -math.inf
    return (x,)


def crowded(boxes, labels):
    corner, size = boxes[..., :2] * 2, boxes[..., 2:].abs() + 0.5
    return torch.cat([corner, corner + size], -1), labels % 4 - 1


def blind_rows(q, k, v, mask):
    mask[..., 1, :] = False
    mask[..., 2, :-1] = False
    return q, k, v, mask


def nan_to_zero(q, k, v, bias):
    weights = nox.softmax(q @ k.transpose(-1, -2) + bias)
    return nox.where(nox.isnan(weights), 0, weights) @ v


def uneven(*inputs):
    """The last input becomes offsets, whose first segments are empty, of one row, and long."""
    *values, offsets = inputs
    starts = [0, 0, 1, 75, 80, 97, 97, 110][: len(offsets) - 1]
    ends = torch.tensor([*starts, len(values[0])])
    return *values, ends.clamp(max=len(values[0])).to(offsets.dtype)


def rotate_half(x, angle):
    return x * angle.cos() + nox.cat([-x[:, 32:], x[:, :32]], 1) * angle.sin()


def channels_last_pool(x):
    return nox.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)


def depthwise(x, w):
    return (x.unfold(0, 3, 1).unfold(1, 3, 1) * w.permute(2, 0, 1)).sum((3, 4))


def heads(x):
    return x.unflatten(2, (2, 16)).transpose(1, 2)


GENERIC = {
    "scalar": Case(lambda x, y: x * y + 1, [(), ()], shows="1 element"),
    "map": Case(lambda x, b: nox.gelu(x + b), [(N, M), (M,)], at((37, 91), (0, 5), (3, 0), (1, 1)), "nm.store"),
    "map of bytes": Case(
        lambda x, y: (x > 4) ^ y, [((N,), "uint8"), ((N,), "bool")], at((4101,), (1,)), "i_group + 16"
    ),
    "scalar conditions": Case(
        lambda x, s, i: nox.where((s > 0) & (x > 0), x, x.gather(0, i.expand(2, N))),
        [(2, N), (), ((1, 1), I64)],
        at((700,), (1,)),
        prepare=lambda x, s, i: (x, s.abs(), i % 2),
    ),
    "map with indices": Case(lambda x: x.tril(1) + nox.arange(M), [(N, M)], at((40, 61), (1, 1))),
    "concat": Case(rotate_half, [(N, 64), (N, 64)], at((37,), (1,)), "< 32"),
    "pad": Case(lambda x: nox.pad(x, (8, 3), value=2.0), [(N,)], at((2501,), (0,)), "nm.load"),
    "flip": Case(lambda x: x.flip(1).roll(-3, 0) * 2, [(N, M)], at((31, 70), (1, 1))),
    "transpose": Case(lambda x, y: x.transpose(1, 2) + y, [(2, 68, 44), (2, 44, 68)], shows="32 by 64"),
    "ragged transpose": Case(lambda x: x.t().cast(BF16), [(N, M)], at((70, 45), (1, 1), (0, 3)), "32 by 64"),
    "gather of rows": Case(lambda x, i: x[i - 5], [(10, 192), ((N,), I64)], at((45,), (0,)), "by 64"),
    "gather of at most one row": Case(lambda x, i: x[i], [(10, M), ((N,), I64)], at((1, 1100), (0, 1100))),
    "gather of a gather": Case(lambda x, i, j: x[i[j]], [(10,), ((10,), I64), ((N,), "int32")], at((1500,), (1,))),
    "gather at a reduction": Case(lambda x, y: y[x.argmax(1)], [(N, 10), (10,)], at((150,), (1,))),
    "layer norm": Case(
        lambda x, w: nox.layer_norm(x + 100, 384, w), [(N, 384), (384,)], at((5,), (0,)), "registers", tolerance=2e-4
    ),
    "looped layer norm": Case(lambda x, w: nox.layer_norm(x, M, w), [(N, M), (M,)], at((3, 2303), (2, 1)), "at a time"),
    "softmax": Case(nox.softmax, [(N, M)], at((7, 131), (5, 2), (6, 253)), "j_lane", special),
    "looped softmax": Case(nox.softmax, [(N, M)], at((6, 2047), (5, 2), (5, 1025)), "higher", special),
    "looped log softmax": Case(nox.log_softmax, [((5, 9001), F16)], [{}], "at a time", special, 2e-3),
    "empty rows": Case(lambda x: (x.sum(1), nox.logsumexp(x, 1)), [(N, M)], at((3, 0), (0, 3), (2, 1100))),
    "extremes": Case(lambda x: (x.amin(1), x.argmax(1), x.prod(1)), [(N, 9)], at((150,), (5,)), prepare=special),
    "small integers": Case(
        lambda x: (x.amax(1), (x > 0).all(1), (x > 8).any(0)), [((N, M), "int8")], at((90, 70), (1, 1))
    ),
    "down columns": Case(lambda x: x - x.mean(0), [(N, 72)], at((150,), (1,)), "32 rows"),
    "softmax over channels": Case(lambda x: nox.softmax(x, 1), [(2, 5, N)], at((400,), (1,)), "1 column at a time"),
    "conditions on a loop counter": Case(
        lambda x: (x * (nox.arange(5) >= 2).cast("float32")[:, None]).sum(0), [(5, N)], at((700,), (1,)), "nm.steps"
    ),
    "pool": Case(channels_last_pool, [(N, 7, 7, 40)], at((2,), (1,)), "1 column at a time"),
    "depthwise": Case(depthwise, [(N, 8, 48), (3, 3, 48)], at((7,), (3,)), "1 column at a time"),
    "long sum": Case(lambda x: x.sum(), [(N,)], at((40001,), (0,), (5,)), "nm.load", tolerance=1e-4),
    "scatter": Case(
        lambda x, i, y: nox.index_copy(x, 0, i, y),
        [(40, 50), ((30,), I64), (30, 50)],
        prepare=lambda x, i, y: (x, torch.randperm(40)[:30], y),
    ),
    "scatter add": Case(
        lambda x, i: nox.index_add(x, 0, i, 1.0), [(10,), ((N,), I64)], at((1500,), (0,)), "atomic_add"
    ),
    "scatter max of integers": Case(
        lambda x, i, y: nox.scatter_reduce(x, 0, i, y, "amax"),
        [((10, 70), I64)] + [((20, 70), I64)] * 2,
        shows="atomic_max",
    ),
    "scatter max of floats": Case(
        lambda y, i, x: nox.scatter_reduce(x, 0, i, y, "amax"),
        [(12, 150), ((12, 150), I64), (10, 150)],
        [{}],
        "in order",
        special,
    ),
    "scatter product": Case(
        lambda x, i, y: nox.scatter_reduce(x, 0, i, y, "prod"), [(10,), ((N,), I64), (N,)], at((25,), (0,)), "in order"
    ),
}

TEMPLATES = {
    "matmul": Case(lambda x, w, b: nox.relu(x @ w + b), [(N, 72), (72, 136), (136,)], at((70,), (1,), (0,)), "nm.dot"),
    "matmul of one row": Case(lambda x, w: x @ w.t(), [(1, 8), (200, 8)], shows="of one row"),
    "matmul in bands": Case(lambda x, w: x @ w, [(N, 8), (8, 520)], at((300,), (3,)), "band"),
    "batched matmul": Case(
        lambda x, y: (x.transpose(2, 3) @ y).transpose(1, 2), [(2, 3, 40, N), (3, 40, 24)], at((37,), (1,)), "nm.dot"
    ),
    "float16 matmul": Case(
        lambda x, w: x @ w, [((N, 136), F16), ((136, 72), F16)], at((70,), (1,)), "nm.dot", tolerance=2e-3
    ),
    "bfloat16 matmul": Case(
        lambda x, w: x @ w, [((N, 24), BF16), ((24, 72), BF16)], at((70,), (1,)), "nm.dot", tolerance=1e-2
    ),
    "attention": Case(attend, [(2, N, 24), (2, M, 24), (2, M, 40)], at((70, 75), (1, 1), (0, 3)), "fading"),
    "attention of one query": Case(attend, [(1, 3, 1, 5), (1, 3, M, 5), (1, 3, M, 1)], at((1, 75), (1, 1)), "fading"),
    "causal attention": Case(
        lambda *qkv: attend(*map(heads, qkv), is_causal=True).transpose(1, 2).flatten(2),
        [(1, N, 32), (1, M, 32), (1, M, 32)],
        at((100, 100), (70, 20), (3, 70)),
        "the mask hides",
    ),
    "masked attention": Case(
        attend, [(2, N, 16), (2, M, 16), (2, M, 16), ((N, M), "bool")], at((20, 70), (3, 1)), "total == 0", blind_rows
    ),
    "attention that zeroes NaN": Case(
        lambda bias, *qkv: nan_to_zero(*qkv, bias),
        [(6, 70), (2, 6, 8), (2, 70, 8), (2, 70, 8)],
        [{}],
        "total != total",
        special,
    ),
    "attention that keeps NaN": Case(
        lambda bias, q, k, v: nox.softmax(q @ k.transpose(1, 2) + bias) @ v,
        [(6, 70), (2, 6, 8), (2, 70, 8), (2, 70, 8)],
        [{}],
        "fading",
        special,
    ),
    "grouped heads": Case(
        lambda *qkv: attend(*qkv, enable_gqa=True),
        [((2, 4, N, 64), F16)] + [((2, 2, N, 64), F16)] * 2,
        at((70,), (1,)),
        "in1 + ((b0 * 2 + b1) * N * 64",
        tolerance=4e-3,
    ),
    "attention to a window of a 16-bit cache": Case(
        lambda q, k, v: attend(q, k.float(), v.float(), nox.full((N, M), True).tril(M - N).triu(M - N - 20)),
        [(1, N, 64), ((1, M, 64), F16), ((1, M, 64), BF16)],
        at((70, 130), (1, 60), (3, 1)),
        "the mask hides all earlier keys",
    ),
    "bfloat16 attention": Case(attend, [((2, N, 128), BF16)] * 3, at((40,), (1,)), "fading", tolerance=3e-2),
    "deep attention": Case(attend, [(1, N, 256)] * 3, at((37,), (1,)), "fading"),
    "segment attention": Case(
        nox.segment_attention,
        [(N, 2, 32)] * 3 + [((M + 1,), I64)],
        at((150, 8), (1, 1), (0, 0), (0, 2)),
        "probe",
        uneven,
    ),
    "causal segment attention": Case(
        lambda *inputs: nox.segment_attention(*inputs, is_causal=True),
        [((N, 2, 64), F16)] + [((N, 1, 64), F16)] * 2 + [((5,), "int32")],
        at((530,), (3,)),
        "the mask hides",
        uneven,
        4e-3,
    ),
    "segment mean": Case(
        lambda x, offsets: nox.segment_reduce(x, offsets, "mean"),
        [(N, 72), ((M + 1,), I64)],
        at((150, 8), (1, 1), (0, 0), (0, 2)),
        "of one segment",
        uneven,
    ),
    "segment max": Case(
        lambda x, offsets: nox.segment_reduce(x, offsets, "max"),
        [((90, N), BF16), ((6,), "int32")],
        at((70,), (2,)),
        "of one segment",
        lambda *inputs: uneven(*special(*inputs)),
    ),
    "a forest": Case(
        lambda x: forests.build(x, forests.grow(3, 11, 4, 37, 6), 37, "add").float(),
        [(N, 4)],
        at((21,), (1,), (0,)),
        "down the trees",
    ),
    "boosted trees": Case(
        lambda x: forests.build(x, forests.grow(1, 9, 3, 2, 3, "tree's", ["LT"]), 2, "max"),
        [((N, 3), "float64")],
        at((70,), (1,)),
        "down the trees",
    ),
    "long attention": Case(
        lambda bias, q, k, v: nox.softmax(q @ k.transpose(1, 2) + bias) @ v,
        [(6, M), (2, 6, 32), (2, M, 32), (2, M, 32)],
        [{M: 600}, {M: 5}],
        "nm.bank",
        special,
        bounds={M: (1, LONG)},
    ),
    "long causal attention": Case(
        lambda *qkv: attend(*qkv, is_causal=True),
        [((2, N, 64), F16)] * 3,
        at((70,), (1,)),
        "nm.bank",
        tolerance=4e-3,
        bounds={N: (1, LONG)},
    ),
    "long segment attention": Case(
        nox.segment_attention,
        [(N, 1, 32)] * 3 + [((5,), I64)],
        at((90,), (0,)),
        "nm.bank",
        uneven,
        bounds={N: (0, LONG)},
    ),
    "long segment sum": Case(
        lambda x, offsets: nox.segment_reduce(x, offsets, "sum"),
        [(N, 40), ((4,), I64)],
        at((8300,), (5,)),
        "nm.bank",
        lambda x, offsets: uneven(*special(x / 64, offsets)),
        bounds={N: (0, LONG)},
    ),
    "long matmul": Case(
        lambda x, w: x @ w,
        [(N, 4 * K), (4 * K, 4 * M)],
        at((5, 66, 140), (1, 1, 1)),
        "nm.bank",
        lambda x, w: (x / 16, w),
        bounds=dict.fromkeys((N, M, K), (1, 5000)),
    ),
    "scan": Case(lambda x: x.cumsum(1) * 2, [(N, M)], at((3, 2100), (1, 1), (0, 3), (3, 0)), "carry"),
    "running maximum": Case(lambda x: x.cummax(1)[0], [(N, M)], at((3, 2100), (1, 1), (0, 3)), "scan_max"),
    "scan of short rows": Case(lambda x: x.cumprod(0), [((N, M), "int32")], at((7, 300), (1, 1)), "cumprod"),
    "sort": Case(lambda x: nox.argsort(x, 1), [(N, M)], at((70, 21), (1, 1), (0, 3), (3, 0)), "merge", ties),
    "sort of long rows": Case(lambda x: nox.topk(x, 5, 1), [((2, 1100), F16)], [{}], "~nm.sort_key", ties),
    "sort of integers": Case(
        lambda x: nox.argsort(x, 0),
        [((N,), "uint64")],
        at((37,), (1,)),
        "merge",
        lambda x: ((x.view(torch.int64) - 5).view(torch.uint64),),
    ),
    "suppress": Case(
        lambda boxes, labels: suppress(boxes, labels, 0.1, 70),
        [(N, M, 4), ((N, M), I64)],
        at((2, 300), (1, 1), (1, 0)),
        "nm.overlap",
        crowded,
    ),
    "suppress with one label": Case(
        lambda boxes, labels: suppress(boxes, labels.expand(2, N), 0.1, 9),
        [(2, N, 4), ((2, 1), I64)],
        at((40,), (0,)),
        prepare=lambda boxes, labels: (crowded(boxes, labels)[0], labels),
    ),
    "suppress one": Case(
        lambda boxes, labels: suppress(boxes, labels, 0.1, 1), [(3, 1, 4), ((3, 1), I64)], prepare=crowded
    ),
}

CASES = GENERIC | TEMPLATES
