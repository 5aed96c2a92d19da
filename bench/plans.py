"""Prints what each rank would hold and send for large Llamas. These are plans, not measurements: no weight exists.

The graph is one step of decoding with a key-value cache as its state. It takes any number of new tokens, and gives the
logits of the last. A plan gives each collective's bytes for the longest prompt. All but those of the head grow with the
number of tokens, so the bytes for one token follow from the same plan.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch

import nox
from nox import functional as F

CONTEXT, PROMPT = 8192, 2048
HEAD, GROUPS, VOCABULARY = 128, 8, 128256
_EPSILON, _ROTARY_BASE = 1e-5, 500000.0


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int


MODELS = {"8B": Llama(32, 4096, 14336), "70B": Llama(80, 8192, 28672)}  # the sizes of Llama 3
COLUMNS = ("model", "ranks", "weights", "cache", "rest of the arena", "collectives", "sent, prompt", "sent, token")


def step_graph(model: Llama) -> tuple[nox.Graph, set[str]]:
    """For one sequence. Also gives the names of the ops that see only the last token."""
    with nox.Graph("llama", domain={"new": (1, PROMPT), "past": (0, CONTEXT)}) as graph:
        tokens = graph.add_input(nox.Tensor("tokens", ("new",), "int64"))
        keys = [f"cache.{i}.{part}" for i in range(model.layers) for part in ("keys", "values")]
        for key in keys:
            graph.add_state(key, nox.Tensor(key, (GROUPS, "past", HEAD), "bfloat16"))
        past, new = graph.get_state(keys[0]).dims[1], tokens.dims[0]
        positions = F.arange(new) + past
        is_seen = F.arange(past + new) <= positions[:, None]
        angles = positions[:, None].cast("float32") * F.constant(_ROTARY_BASE ** -(torch.arange(0, HEAD, 2) / HEAD))
        cos, sin = (F.cat([each, each], -1).cast("bfloat16") for each in (angles.cos(), angles.sin()))

        def heads(x: nox.Tensor, count: int) -> nox.Tensor:
            return _linear(x, count * HEAD).reshape((new, count, HEAD)).transpose(0, 1)

        def rotated(x: nox.Tensor) -> nox.Tensor:
            return x * cos + F.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin

        def appended(key: str, rows: nox.Tensor) -> nox.Tensor:
            graph.set_state(key, joined := F.cat([graph.get_state(key), rows], 1))
            return joined

        x = _weight(VOCABULARY, model.width)[tokens]
        for of_keys, of_values in zip(keys[::2], keys[1::2]):
            y = _normalised(x)
            q = rotated(heads(y, model.width // HEAD))
            k, v = appended(of_keys, rotated(heads(y, GROUPS))), appended(of_values, heads(y, GROUPS))
            y = F.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True)
            x = x + _linear(y.transpose(0, 1).reshape((new, model.width)), model.width)
            y = _normalised(x)
            x = x + _linear(F.silu(_linear(y, model.hidden)) * _linear(y, model.hidden), model.width)
        in_layers = len(graph.ops)
        graph.add_output(_linear(_normalised(x[-1:]), VOCABULARY).cast("float32"), "logits")
    return graph, {op.name for op in list(graph.ops)[in_layers:]}


def _weight(*shape: int) -> nox.Tensor:
    return nox.constant(torch.empty(shape, dtype=torch.bfloat16, device="meta"))


def _linear(x: nox.Tensor, width: int) -> nox.Tensor:
    return F.linear(x, _weight(width, x.shape[-1]))


def _normalised(x: nox.Tensor) -> nox.Tensor:
    return F.rms_norm(x, (x.shape[-1],), _weight(x.shape[-1]), _EPSILON)


def rows(name: str, model: Llama, counts: list[int], arch: str) -> Iterator[tuple[str, ...]]:
    graph, head = step_graph(model)
    for ranks in counts:
        plan = nox.plan(graph, mesh=ranks, arch=arch)
        cache = sum(x.max_bytes for x in plan.buffers if x.name in graph.state_tensors)
        held = sum(plan.weight_bytes.values()), cache, sum(plan.arena_bytes.values()) - cache
        prompt = sum(x.sent_bytes for x in plan.collectives)
        token = sum(x.sent_bytes // (1 if head.issuperset(x.tensors) else PROMPT) for x in plan.collectives)
        yield name, str(ranks), *map(_size, held), str(len(plan.collectives)), _size(prompt), _size(token)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--arch", default="sm_90")
    args = parser.parse_args()
    print(f"Plans for one rank on {args.arch}, not measurements: bfloat16, one sequence,")
    print(f"1 to {PROMPT} new tokens in a call, and a cache of up to {CONTEXT}.\n")
    print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
    for name in args.models:
        for row in rows(name, MODELS[name], args.ranks, args.arch):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
