"""Embeds sentences of 5 to 128 tokens with MiniLM: as a ragged batch in nox, and padded in ONNX Runtime and in nox.

A padded batch is as long as its longest sentence. Every runtime's time includes the mean pooling and the normalising,
and none includes packing or padding the token ids.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nox
from bench import cli
from bench.check import compare
from bench.cli import Result, mebibytes
from bench.model import Feeds
from bench.models import MODELS
from bench.networks import pretrained
from bench.runtimes import ORACLE, Call, Job, OnnxRuntime
from bench.timing import alternate
from examples import embed

SHORTEST, LONGEST = 5, 128
RAGGED, PADDED = "nox ragged", "nox padded"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ragged", description=__doc__)
    add, positive = parser.add_argument, cli.at_least(1)
    add("--batches", nargs="+", type=positive, default=[8, 32, 64], metavar="N", help="default: %(default)s")
    add("--rounds", type=positive, default=9, metavar="N", help="default: %(default)s")
    add("--seed", type=cli.at_least(0), default=0, metavar="N", help="default: %(default)s")
    add("--threads", type=positive, default=torch.get_num_threads(), metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="PATH", help="also write the results there")
    options = parser.parse_args(arguments)

    model = MODELS["minilm"]
    job = Job(model.name, model.source.fetch(model, ""), options.threads)
    bert = pretrained("BertModel", embed.MODEL, add_pooling_layer=False)
    oracle = OnnxRuntime(job)
    results = [_measure(count, job, bert, oracle, options) for count in options.batches]
    cli.print_table(
        "Median ms a call, with the rounds' interquartile range (vs: the other's time over ragged nox's; error: the "
        "relative L2 distance from ONNX Runtime; each arena is planned for a domain that just holds the batch)",
        [_row(result) for result in results],
    )
    return cli.finish(options, results)


def _sentences(count: int, vocabulary: int, seed: int) -> list[np.ndarray]:
    random = np.random.default_rng([seed, count])
    return [random.integers(vocabulary, size=n) for n in random.integers(SHORTEST, LONGEST + 1, count)]


def _padded(sentences: Sequence[np.ndarray]) -> Feeds:
    ids, mask = np.zeros((2, len(sentences), max(map(len, sentences))), np.int64)
    for row, sentence in enumerate(sentences):
        ids[row, : len(sentence)], mask[row, : len(sentence)] = sentence, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _pooled(call: Call, mask: np.ndarray) -> Call:
    """The mean over each sentence, as a matmul, which is the quickest way in NumPy."""
    weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)[:, None]

    def embeddings() -> list[np.ndarray]:
        (hidden,) = call()
        means = (weights @ np.asarray(hidden))[:, 0]
        return [means / np.linalg.norm(means, axis=1, keepdims=True)]

    return embeddings


def _measure(count: int, job: Job, bert: Any, oracle: OnnxRuntime, options: argparse.Namespace) -> Result:
    print(f"{count} sentences ...", file=sys.stderr, flush=True)
    sentences = _sentences(count, bert.config.vocab_size, options.seed)
    (ids, offsets), feeds = nox.pack_sequences(sentences), _padded(sentences)
    graphs = {
        RAGGED: embed.encoder(bert, len(ids), count),
        PADDED: job.graph({"batch_size": (1, count), "sequence_length": (1, feeds["input_ids"].shape[1])}),
    }
    modules = {name: nox.compile(graph, backend="c", threads=options.threads) for name, graph in graphs.items()}
    calls = {
        RAGGED: lambda: modules[RAGGED](ids=ids, offsets=offsets).values(),
        PADDED: _pooled(lambda: modules[PADDED].run(feeds).values(), feeds["attention_mask"]),
        ORACLE: _pooled(oracle.bind(feeds), feeds["attention_mask"]),
    }
    expected = list(calls[ORACLE]())
    errors = {name: compare(calls[name](), expected, f"{name}, {count} sentences") for name in modules}
    return {
        "model": "minilm",
        "failures": {},
        "sentences": count,
        "tokens": len(ids),
        "padded_tokens": feeds["input_ids"].size,
        "errors": errors,
        "arena_bytes": {name: module.plan.arena_bytes["cpu"] for name, module in modules.items()},
        "runtimes": {name: asdict(timing) for name, timing in alternate(calls, options.rounds).items()},
    }


def _row(result: Result) -> dict[str, str]:
    timings = result["runtimes"]
    row = {"sentences": str(result["sentences"]), "tokens": f"{result['tokens']} of {result['padded_tokens']}"}
    row |= {name: f"{t['median_ms']:.4g} ({t['spread']:.0%})" for name, t in timings.items()}
    for name in (ORACLE, PADDED):
        row[f"vs {name}"] = f"{timings[name]['median_ms'] / timings[RAGGED]['median_ms']:.2f}"
    row["error"] = f"{result['errors'][RAGGED]:.1e}"
    return row | {f"{name} arena MiB": mebibytes(size) for name, size in result["arena_bytes"].items()}


if __name__ == "__main__":
    sys.exit(main())
