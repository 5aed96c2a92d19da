"""Counts what a warmed-up module asks of the CUDA driver, above the tests' stand-in for it. Nothing is timed.

MiniLM is called at 500 random shapes, with its kernels left undone. A small Llama decodes 200 tokens, with its kernels
interpreted, and must give transformers' tokens. The run fails if a call or a token takes more than one graph launch,
if anything is built after `warm_up`, or if decoding waits more than once in 8 tokens.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytest
import torch

import nox
from bench import check, cli
from bench.runtimes import Job
from tests import interpreter

SHAPES, TOKENS, TOKENS_PER_WAIT = 500, 200, 8
_EVENTS = {
    "replay": "graph launches",
    "launch": "single launches",
    "update": "node updates",
    "host waits": "waits",
    "instantiate": "graphs built",
}


@contextmanager
def standing_in() -> Iterator[Any]:
    from tests.runtime.stand_in_torch import stand_in  # it may import Triton, which must know by then to interpret

    with pytest.MonkeyPatch.context() as patches, stand_in(patches) as driver:
        yield driver


def warmed_up(driver: Any, compiled: Any) -> int:
    """The graphs that `warm_up` builds. The driver's log then starts afresh."""
    compiled.warm_up()
    graphs = int(driver.count("instantiate"))
    driver.log.clear()
    return graphs


def counted(driver: Any, case: str, graphs: int) -> dict[str, Any]:
    events = Counter(entry[0] for entry in driver.log)
    return {"case": case, "graphs from warm_up": graphs, **{name: events[key] for key, name in _EVENTS.items()}}


def random_shapes(job: Job, defers: bool) -> dict[str, Any]:
    with standing_in() as driver:
        driver.executes, rng = False, np.random.default_rng(0)
        module = nox.compile(job.graph(), device="cuda", dtype="float16", defer_index_checks=defers)
        graphs = warmed_up(driver, module)
        for _ in range(SHAPES):
            module.run(job.model.feeds(job.model.random_point(rng)))
        del module  # while its driver still answers
        return counted(driver, f"{job.name}, {SHAPES} shapes{', checks deferred' if defers else ''}", graphs)


def decoding() -> dict[str, Any]:
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    with standing_in() as driver:
        generator = nox.generation.compile(model, context=256, device="cuda")
        graphs = warmed_up(driver, generator)
        tokens = generator.generate(prompt, max_new_tokens=TOKENS, do_sample=True, top_k=1)
        del generator
        if not tokens.equal(model.generate(prompt, max_new_tokens=TOKENS)):
            raise check.CheckError("the tokens differ from transformers'")
        return counted(driver, f"Llama, a prompt and {TOKENS} tokens", graphs)


def measure(job: Job, options: argparse.Namespace, result: cli.Result) -> None:
    result["counts"] = [random_shapes(job, defers) for defers in (False, True)]
    for row, waits in zip(result["counts"], (SHAPES, 0)):
        _require(result, row, {"graph launches": SHAPES, "single launches": 0, "graphs built": 0, "waits": waits})


def _require(result: cli.Result, row: dict[str, Any], most: dict[str, int]) -> None:
    for name in (name for name in most if row[name] > most[name]):
        result["failures"][f"{row['case']}, {name}"] = f"found {row[name]}, expected at most {most[name]}"


def main() -> int:
    options = cli.parser("python -m bench.launches", __doc__, ("minilm",), with_peers=False).parse_args()
    interpreter.choose()
    decoded: cli.Result = {"model": "llama", "failures": {}}
    results = [*cli.measure_models(options, measure), decoded]
    with cli.recording_failure(decoded, "decoding", options):
        decoded["counts"] = [row := decoding()]
        # The prompt is one more graph. Reading the settings and copying the tokens out are a launch each.
        most = {"graph launches": TOKENS + 1, "single launches": 2, "waits": TOKENS // TOKENS_PER_WAIT}
        _require(decoded, row, {**most, "graphs built": 0})
    rows = [{name: str(n) for name, n in row.items()} for result in results for row in result.get("counts", ())]
    cli.print_table("Counted above the stand-in driver, for sm_90", rows)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
