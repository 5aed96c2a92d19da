"""Translation and speech recognition beside CTranslate2."""

import argparse
import contextlib
import time
from dataclasses import asdict
from functools import partial
from importlib import metadata
from typing import Any

from bench.check import CheckError
from bench.cli import Result
from bench.generation import ctranslate2_peer as peer
from bench.generation import models
from bench.runtimes import NOX
from bench.sources import store
from bench.timing import Timing, alternate

MODELS = ("whisper", "t5")
TITLE = (
    "Median ms for the encoder and {tokens} greedy tokens, with the rounds' interquartile range. CTranslate2 runs with "
    "each of its matmul libraries, and the ratio is the faster one's time over nox's (same: the tokens of two inputs "
    "before the first that differs from transformers', for nox and for the faster one)"
)
MOST_TOKENS = 224  # of Whisper in CTranslate2
_SLOW = 4  # a library whose first call takes this many times the other's is timed only then, as is MKL's int8 on AMD


def measure(model: str, generators: models.Generators, options: argparse.Namespace, result: Result) -> list[dict]:
    sources, count = models.inputs(model), options.tokens
    expected, rows = _answers(models.eager(model), model, count), []
    libraries = list(peer.LIBRARIES) if models.is_installed(["ctranslate2"], result) else []
    if libraries:
        result["peer"] = f"ctranslate2 {metadata.version('ctranslate2')}"
        path = store(f"{model}.ctranslate2", partial(peer.convert, models.checkpoint(model)))
    for scheme in (scheme for scheme in ("float32", "int8") if scheme in options.schemes):
        calls = {NOX: partial(_answers, generators.get(model, scheme), model, count)}
        with contextlib.ExitStack() as stack:
            for library in libraries:
                process = peer.started(path, scheme, library, options.threads, [x.numpy() for x in sources], count)
                calls[f"CTranslate2, {library}"] = stack.enter_context(process)
            answers, first_ms = {}, {}
            for name, call in calls.items():
                start, answers[name] = time.perf_counter(), call()
                first_ms[name] = (time.perf_counter() - start) * 1e3
            for name, found in answers.items():
                if (lengths := [len(x) for x in found]) != [count] * len(sources):
                    raise CheckError(f"{name} gave {lengths} tokens in {scheme}, expected {count} for each input")
                if scheme == "float32" and found != expected:
                    result["failures"][name] = "its tokens in float32 differ from those of transformers"
            peer_ms = {name: ms for name, ms in first_ms.items() if name != NOX}
            slow = {name for name, ms in peer_ms.items() if ms > _SLOW * min(peer_ms.values())}
            timings = {name: Timing.of([ms]) for name, ms in first_ms.items()}
            timings |= alternate({x: calls[x] for x in calls if x not in slow}, options.rounds, warms_up=False)
        result[scheme] = {name: asdict(timing) | {"tokens": answers[name]} for name, timing in timings.items()}

        row = {"model": model, "weights": scheme}
        row |= {name: f"{x.median_ms / len(sources):.1f} ({x.spread:.0%})" for name, x in timings.items()}
        fastest = sorted(timings.keys() - {NOX}, key=lambda name: timings[name].median_ms)[:1]
        if fastest:
            row["ratio"] = f"{timings[fastest[0]].median_ms / timings[NOX].median_ms:.2f}"
        same = (sum(map(models.common_start, answers[name], expected)) for name in (NOX, *fastest))
        rows.append(row | {f"same, of {count * len(sources)}": ", ".join(map(str, same))})
    return rows


def _answers(runner: Any, model: str, count: int) -> list[list[int]]:
    return [models.greedy(runner, source, count) for source in models.inputs(model)]
