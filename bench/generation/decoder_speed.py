"""A quantised language model beside llama.cpp: prompts, decoding, the weights' size and perplexity."""

import argparse
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from bench.check import CheckError
from bench.cli import Result, mebibytes
from bench.generation import models
from bench.timing import alternate
from nox.codegen.c.roofline import cpu_limits

MODELS = ("smollm2",)
TITLE = (
    "Median tokens a second, with the rounds' interquartile range; decoding makes {tokens}. llama.cpp runs with and "
    "without flash attention, and a ratio is against the better. Perplexity is on the second halves of {windows} "
    "windows of 512 tokens, with the standard error of its ratio; KL is the divergence from transformers in float32. "
    "Bandwidth: the weights and the cache that decoding reads in a second, over what the threads can read from memory"
)

_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
_WINDOW = 512
_PROMPT = f"prompt of {_WINDOW}"
_DECODING = {"decoding": 8, "after 1,024": 1024}  # with the tokens that come before
_CHECKED_TOKENS = 16


class _Nox:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self.weight_bytes = generator.modules["decoder"].plan.weight_bytes["cpu"]

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        return models.greedy(self._generator, torch.tensor([prompt]), count)

    def logits(self, window: Sequence[int], start: int) -> torch.Tensor:
        """Those that predict each token from `start` on. So the prompt's kernels count, and those of decoding."""

        def force(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[0, window[sequences.shape[1]]] = math.inf
            return scores

        prompt, count = torch.tensor([window[:start]]), len(window) - start
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = self._generator.generate(
            prompt, torch.ones_like(prompt), max_new_tokens=count, logits_processor=[force], **settings
        )
        if output.sequences[0].tolist() != list(window):
            raise CheckError("the generator did not follow the text; does it hold an end token?")
        return torch.cat(output.logits)


def measure(model: str, generators: models.Generators, options: argparse.Namespace, result: Result) -> list[dict]:
    schemes = [scheme for scheme in _KINDS if scheme in options.schemes]
    if not schemes:
        return []
    text = _text(model, options)
    peers = _peers(model, schemes, options.threads, result)
    runtimes: dict[str, Any] = {}
    for scheme in schemes:
        runtimes |= {f"nox, {scheme}": _Nox(generators.get(model, scheme)), **peers[scheme]}

    result["weight_bytes"] = {name: runtime.weight_bytes for name, runtime in runtimes.items()}
    result["timings"] = _time(runtimes, text, options)
    result["bytes_per_second"] = cpu_limits(options.threads).bytes_per_second
    scored = {name: runtime for name, runtime in runtimes.items() if not name.endswith("flash")}
    losses, result["divergence"] = _score(model, scored, text, options.windows)
    result["perplexity"] = {name: math.exp(each.mean()) for name, each in losses.items()}

    rows = []
    for scheme in schemes:
        rows += [_row(model, name, options.tokens, result) for name in (f"nox, {scheme}", *peers[scheme])]
        if peers[scheme]:
            rows.append(_ratios(f"nox, {scheme}", list(peers[scheme]), losses, result))
    if losses:
        rows.append({"runtime": "transformers", "perplexity": f"{result['perplexity']['transformers']:.2f}"})
    return rows


def _text(model: str, options: argparse.Namespace) -> list[int]:
    text = Path(options.text).read_text("utf-8") if options.text else " ".join(topics[x] for x in sorted(topics))
    tokens = models.tokenizer(model)(" ".join(text.split()), verbose=False).input_ids
    if len(tokens) < (needed := max(options.windows * _WINDOW, *_DECODING.values())):
        raise CheckError(f"the text has {len(tokens)} tokens, expected {needed}; give a longer one, or fewer --windows")
    return tokens


def _peers(model: str, schemes: Sequence[str], threads: int, result: Result) -> dict[str, dict[str, Any]]:
    if not models.is_installed(["llama_cpp", "gguf"], result):
        return {scheme: {} for scheme in schemes}
    from bench.generation.llama_peer import Llama, build, file

    result["peer"] = build()
    print(result["peer"], file=sys.stderr, flush=True)
    prompt = models.inputs(model)[1]
    found = Llama(file(model, "F16"), threads, False).greedy(prompt[0].tolist(), _CHECKED_TOKENS)
    if found != models.greedy(models.eager(model), prompt, _CHECKED_TOKENS, may_end=True):
        raise CheckError(f"in F16, llama.cpp's tokens differ from those of transformers; delete {file(model, 'F16')}")
    return {
        scheme: {
            f"llama.cpp, {_KINDS[scheme]}{suffix}": Llama(file(model, _KINDS[scheme]), threads, is_flash)
            for suffix, is_flash in (("", False), (", flash", True))
        }
        for scheme in schemes
    }


def _time(runtimes: Mapping[str, Any], text: list[int], options: argparse.Namespace) -> dict[str, dict[str, Result]]:
    """Prompts alternate in their first token, so no row is reused. Decoding repeats its prompt, so all rows are."""
    rest = text[1:_WINDOW]
    jobs = {_PROMPT: ([[first, *rest] for first in list(dict.fromkeys(text))[:2]], 1)}
    jobs |= {job: ([text[:length]], options.tokens) for job, length in _DECODING.items()}
    timings = {}
    for job, (prompts, count) in jobs.items():
        print(f"timing: {job} ...", file=sys.stderr, flush=True)
        calls = {}
        for name, runtime in runtimes.items():
            runtime.greedy(prompts[-1], min(count, 2))
            calls[name] = partial(
                lambda x, turns, n: x.greedy(next(turns), n), runtime, itertools.cycle(prompts), count
            )
        timings[job] = {name: asdict(x) for name, x in alternate(calls, options.rounds, warms_up=False).items()}
    return timings


@torch.inference_mode()
def _reference(model: str, window: Sequence[int], start: int) -> torch.Tensor:
    return models.eager(model)(torch.tensor([window[:-1]]), logits_to_keep=len(window) - start).logits[0]


def _score(
    model: str, runtimes: Mapping[str, Any], text: list[int], windows: int
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """Each token's loss, and the mean KL divergence from float32. The windows are spread over the text."""
    scorers = {"transformers": partial(_reference, model)} | {name: x.logits for name, x in runtimes.items()}
    losses: dict[str, list[torch.Tensor]] = {}
    divergence: dict[str, float] = {}
    for index in range(windows):
        print(f"perplexity: window {index + 1} ...", file=sys.stderr, flush=True)
        window, start = text[index * (len(text) // windows) :][:_WINDOW], _WINDOW // 2
        logs = {name: scorer(window, start).log_softmax(-1) for name, scorer in scorers.items()}
        for name, log in logs.items():
            losses.setdefault(name, []).append(-log[range(len(log)), window[start:]])
            distance = torch.nn.functional.kl_div(log, logs["transformers"], reduction="batchmean", log_target=True)
            divergence[name] = divergence.get(name, 0.0) + distance.item() / windows
    return {name: torch.cat(parts) for name, parts in losses.items()}, divergence


def _row(model: str, name: str, count: int, result: Result) -> dict[str, str]:
    row, rates, weight_bytes = {"runtime": name}, {}, result["weight_bytes"][name]
    for job, timings in result["timings"].items():
        rates[job] = (_WINDOW if job == _PROMPT else count) / timings[name]["median_ms"] * 1e3
        row[job] = f"{rates[job]:,.1f} ({timings[name]['spread']:.0%})"
    config, bandwidth = models.eager(model).config, result["bytes_per_second"]
    row_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * torch.float16.itemsize
    read = [(weight_bytes + (length + count / 2) * row_bytes) * rates[job] for job, length in _DECODING.items()]
    row[f"bandwidth, of {bandwidth / 1e9:.1f} GB/s"] = ", ".join(f"{each / bandwidth:.0%}" for each in read)
    row["weights MiB"] = mebibytes(weight_bytes)
    if name in result["perplexity"]:
        row |= {"perplexity": f"{result['perplexity'][name]:.2f}", "KL": f"{result['divergence'][name]:.4f}"}
    return row


def _ratios(name: str, peers: Sequence[str], losses: Mapping[str, torch.Tensor], result: Result) -> dict[str, str]:
    row = {"runtime": "nox over llama.cpp"}
    for job, timings in result["timings"].items():
        row[job] = f"{min(timings[peer]['median_ms'] for peer in peers) / timings[name]['median_ms']:.2f}"
    row["weights MiB"] = f"{result['weight_bytes'][name] / result['weight_bytes'][peers[0]] - 1:+.1%}"
    if losses:
        excess = losses[name] - losses[peers[0]]
        row["perplexity"] = f"{math.expm1(excess.mean()):+.1%} ± {excess.std() / math.sqrt(len(excess)):.1%}"
    return row
