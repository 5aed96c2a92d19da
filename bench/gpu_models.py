"""The GPU benchmark's cases. Each is written once, over `ops`: `torch.nn.functional` or `nox`. Weights are random."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sympy
import torch
import torch.nn.functional as F

import nox

Point = Mapping[str, int]
Weights = Callable[..., Any]
"""`weights(name, *shape, mean=0, deviation=None)` gives the same tensor for a name each time."""


@dataclass(frozen=True)
class Case:
    name: str
    network: Callable[[Any, Weights, Any], Any]
    shape: tuple[str | int, ...]  # of its one input
    domain: Mapping[str, tuple[int, int]]
    timed: Point
    vocabulary: int | None = None  # the input is token ids
    is_bandwidth: bool = False  # one memory-bound kernel, which reads its input and writes as much
    scheme: str | None = None  # with which nox quantises the weights; its peers keep them as floats
    is_encoder: bool = False  # it also gets a stream of shapes that never repeat

    def sample(self, point: Point) -> torch.Tensor:
        shape = [point[dim] if isinstance(dim, str) else dim for dim in self.shape]
        return torch.randint(self.vocabulary, shape) if self.vocabulary else torch.randn(shape)


class Network(torch.nn.Module):
    """A case for torch. Its weights are parameters, so that torch.compile knows that they stay where they are."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.weights = case, torch.nn.ParameterDict()
        generator = torch.Generator().manual_seed(0)

        def draw(name: str, *shape: int, mean: float = 0, deviation: float | None = None) -> torch.Tensor:
            if name not in self.weights:
                scale = (
                    (torch.Size(shape[1:]).numel() ** -0.5 if shape[1:] else 0.1) if deviation is None else deviation
                )
                self.weights[name] = torch.nn.Parameter(mean + scale * torch.randn(shape, generator=generator), False)
            return self.weights[name]

        case.network(F, draw, case.sample({dim: low for dim, (low, _) in case.domain.items()}))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.case.network(F, lambda name, *shape, **options: self.weights[name], x)

    def graph(self) -> nox.Graph:
        """The same network for nox."""
        case = self.case
        shape = [sympy.Symbol(dim) if isinstance(dim, str) else dim for dim in case.shape]
        with nox.Graph(case.name, domain=case.domain) as graph:
            constants = {name: nox.Tensor(name, weight.shape) for name, weight in self.weights.items()}
            for name, constant in constants.items():
                graph.add_const(constant, self.weights[name].detach())
            x = nox.Tensor("x", shape, "int64" if case.vocabulary else "float32")
            graph.add_output(case.network(nox, lambda name, *shape, **options: constants[name], x), "y")
        return nox.quantize(graph, case.scheme) if case.scheme else graph


def resnet(ops: Any, weights: Weights, x: Any, *, blocks: tuple[int, ...], width: int) -> Any:
    def unit(name: str, x: Any, channels: int, size: int, stride: int = 1) -> Any:
        x = ops.conv2d(x, weights(name, channels, int(x.shape[1]), size, size), None, stride, size // 2)
        means = {"mean": 0, "variance": 1, "scale": 1, "shift": 0}
        return ops.batch_norm(x, *(weights(f"{name}_{part}", channels, mean=mean) for part, mean in means.items()))

    x = ops.max_pool2d(ops.relu(unit("stem", x, width, 7, 2)), 3, 2, 1)
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, channels, stride = f"block_{stage}_{block}", width << stage, 2 if stage and not block else 1
            y = ops.relu(unit(f"{name}_b", ops.relu(unit(f"{name}_a", x, channels, 1)), channels, 3, stride))
            shortcut = x if block else unit(f"{name}_shortcut", x, 4 * channels, 1, stride)
            x = ops.relu(unit(f"{name}_c", y, 4 * channels, 1) + shortcut)
    return ops.linear(x.mean((2, 3)), weights("head", 1000, int(x.shape[1])), weights("head_bias", 1000))


def transformer(
    ops: Any, weights: Weights, ids: Any, *, layers: int, width: int, heads: int, vocabulary: int, causal: bool
) -> Any:
    """An encoder that normalises after each block, or a decoder that normalises before and predicts the next token."""
    batch, length = ids.shape

    def dense(name: str, x: Any, size: int) -> Any:
        return ops.linear(x, weights(name, size, int(x.shape[-1])), weights(f"{name}_bias", size))

    def norm(name: str, x: Any) -> Any:
        return ops.layer_norm(x, (width,), weights(f"{name}_scale", width, mean=1), weights(f"{name}_shift", width))

    def attend(name: str, x: Any) -> Any:
        q, k, v = (dense(f"{name}_{part}", x, width).reshape(batch, length, heads, width // heads) for part in "qkv")
        y = ops.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=causal)
        return dense(f"{name}_out", y.transpose(1, 2).reshape(batch, length, width), width)

    def expand(name: str, x: Any) -> Any:
        return dense(f"{name}_down", ops.gelu(dense(f"{name}_up", x, 4 * width)), width)

    table = weights("tokens", vocabulary, width)
    x = ops.embedding(ids, table) + weights("positions", 512, width)[:length]
    x = x if causal else norm("first", x)
    for layer in range(layers):
        for name, block in ((f"attention_{layer}", attend), (f"mlp_{layer}", expand)):
            x = x + block(name, norm(name, x)) if causal else norm(name, x + block(name, x))
    return ops.linear(norm("last", x[:, -1]), table) if causal else x


_MEMORY_BOUND: dict[str, Callable[[Any, Weights, Any], Any]] = {
    "bias_gelu": lambda ops, weights, x: ops.gelu(x + weights("bias", int(x.shape[1]))),
    "softmax": lambda ops, weights, x: ops.softmax(x, -1),
    "layer_norm": lambda ops, weights, x: ops.layer_norm(x, (int(x.shape[1]),)),
    "transpose": lambda ops, weights, x: x.transpose(0, 1).reshape(-1),
}


def cases(tiny: bool) -> list[Case]:
    """With the dimensions of MiniLM-L6, ResNet-50, distilgpt2 and BERT-base, or tiny ones that exercise the harness."""
    tokens = {"batch": (1, 2), "length": (1, 8)} if tiny else {"batch": (1, 8), "length": (1, 256)}
    sentence = {"batch": 1, "length": 4 if tiny else 128}

    def language(name: str, width: int, vocabulary: int, causal: bool, layers: int = 6) -> Case:
        layers, width, heads, vocabulary = (1, 16, 2, 256) if tiny else (layers, width, 12, vocabulary)
        network = partial(transformer, layers=layers, width=width, heads=heads, vocabulary=vocabulary, causal=causal)
        return Case(name, network, ("batch", "length"), tokens, sentence, vocabulary, is_encoder=not causal)

    size, blocks, width, batch = (16, (1,), 4, 2) if tiny else (224, (3, 4, 6, 3), 64, 16)
    images = partial(resnet, blocks=blocks, width=width)
    rows, columns = (4, 16) if tiny else (65536, 1024)  # 256 MiB, which no cache holds
    decoder = language("distilgpt2", 768, 50257, causal=True)
    return [
        language("minilm", 384, 30522, causal=False),
        Case("resnet50", images, ("batch", 3, size, size), {"batch": (1, batch)}, {"batch": 1}),
        decoder,
        replace(decoder, name="distilgpt2_int4", timed={"batch": 1, "length": 1}, scheme="int4"),
        language("bert", 768, 30522, causal=False, layers=12),
        *(
            Case(name, network, ("rows", columns), {"rows": (2, rows)}, {"rows": rows}, is_bandwidth=True)
            for name, network in _MEMORY_BOUND.items()
        ),
    ]
