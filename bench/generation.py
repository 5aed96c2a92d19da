"""Generates text greedily with distilgpt2: in one nox module, in `transformers`, and in ONNX Runtime from Python.

Every time includes the prompt's pass. The ONNX file has `past_key_values` inputs and gives logits for the last position
only; ONNX Runtime runs it as exported and after its own transformer optimiser, and nox runs it too. The perplexity is
that of nox's modules on the first tokens of a text, by default Python's own language reference (`pydoc_data.topics`).
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import sympy
import torch
import transformers

import nox
from bench import cli, decoders
from bench.cli import Result, mebibytes
from bench.networks import pretrained
from bench.runtimes import NOX, ORACLE
from bench.sources import hub_folder, store
from bench.timing import alternate
from examples.generate import Decoder, generation_graph

MODEL = "distilbert/distilgpt2"
PROMPT = "The history of the printing press begins in the fifteenth century, when a goldsmith"
TRANSFORMERS, FUSED = "transformers", f"{ORACLE}, optimised"
WINDOW = 512  # tokens that are scored together

Generate = Callable[[], Any]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    add, positive = parser.add_argument, cli.at_least(1)
    add("--prompt", default=PROMPT)
    add("--tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--schemes", nargs="*", default=["int8", "int4"], metavar="NAME", help="of nox.quantize; default: %(default)s")
    add("--text", type=Path, metavar="PATH", help="a UTF-8 file for the perplexity")
    add("--scored", type=cli.at_least(2), default=16 * WINDOW, metavar="N", help="its tokens; default: %(default)s")
    add("--rounds", type=positive, default=9, metavar="N", help="default: %(default)s")
    add("--threads", type=positive, default=torch.get_num_threads(), metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="PATH", help="also write the results there")
    options = parser.parse_args(arguments)

    torch.set_num_threads(options.threads)
    model: Any = pretrained("GPT2LMHeadModel", MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, cache_dir=hub_folder())
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics[name] for name in sorted(topics))
    prompt, scored = (torch.tensor(tokenizer(x).input_ids) for x in (options.prompt, " ".join(text.split())))
    if len(scored) < 2 or not 0 < len(prompt) <= model.config.n_positions - options.tokens:
        parser.error(f"the text needs two tokens, and the prompt from 1 to {model.config.n_positions} less --tokens")

    result = _measure(model, prompt, scored[: options.scored], options)
    cli.print_table(
        f"Median ms a token for {options.tokens} tokens after {len(prompt)}, with the rounds' interquartile range (vs: "
        "the other's time over this row's, for ONNX Runtime the faster one's; same: the tokens before the first that "
        f"differs from transformers'; perplexity: on the first {result['scored']} tokens of "
        f"{options.text or 'pydoc_data.topics'}, in windows of {WINDOW})",
        [_row(name, result) for name in result["runtimes"]],
    )
    return cli.finish(options, [result])


def _measure(model: Any, prompt: torch.Tensor, scored: torch.Tensor, options: argparse.Namespace) -> Result:
    result: Result = {"model": "distilgpt2", "failures": {}, "scored": len(scored), "perplexity": {}, "weights": {}}
    calls: dict[str, Generate] = {}
    graphs = generation_graph(model), _scoring_graph(model)
    for name, scheme in {NOX: None, **{f"{NOX}, {scheme}": scheme for scheme in options.schemes}}.items():
        print(f"{name} ...", file=sys.stderr, flush=True)
        module, scorer = (
            nox.compile(nox.quantize(graph, scheme) if scheme else graph, backend="c", threads=options.threads)
            for graph in graphs
        )
        calls[name] = lambda module=module: module(prompt, options.tokens)["tokens"]
        result["perplexity"][name], result["weights"][name] = (
            _perplexity(scorer, scored),
            module.plan.weight_bytes["cpu"],
        )

    settings = {"max_new_tokens": options.tokens, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    generate = partial(model.generate, prompt[None], attention_mask=torch.ones_like(prompt[None]), **settings)
    calls[TRANSFORMERS] = torch.inference_mode()(lambda: generate()[0, len(prompt) :])
    expected = calls[TRANSFORMERS]().tolist()
    calls |= _driven_from_python(model, prompt[None].numpy(), len(expected), options.threads)

    result["tokens"] = {name: np.ravel(call()).tolist() for name, call in calls.items()}
    result["same"] = {name: _common_start(tokens, expected) for name, tokens in result["tokens"].items()}
    for name in calls.keys() - (result["weights"].keys() - {NOX}):  # quantised weights may choose otherwise
        if result["tokens"][name] != expected:
            result["failures"][name] = f"token {result['same'][name]} differs from that of transformers"
    print("timing ...", file=sys.stderr, flush=True)
    return result | {"runtimes": {name: asdict(timing) for name, timing in alternate(calls, options.rounds).items()}}


def _driven_from_python(model: Any, prompt: np.ndarray, count: int, threads: int) -> dict[str, Generate]:
    print("the ONNX file ...", file=sys.stderr, flush=True)
    path = store("distilgpt2.with_past.onnx", partial(decoders.export, model))
    optimised = store("distilgpt2.with_past.optimised.onnx", partial(_optimise, path, model.config))
    state, domain = decoders.state_of(model.config), decoders.domain(1, *[model.config.n_positions] * 2)
    empty = dict.fromkeys(state, np.zeros(decoders.past_shape(model.config, 1, 0), np.float32))
    plain, stateful = (
        nox.compile(nox.load_onnx(path, domain=domain, state=kept), backend="c", threads=threads)
        for kept in (None, state)
    )

    def with_state() -> np.ndarray:
        stateful.reset_state()
        return decoders.greedy(lambda feeds: stateful.run(feeds).values(), prompt, count, {})

    return {
        ORACLE: partial(decoders.greedy, _session(path, threads), prompt, count, empty),
        FUSED: partial(decoders.greedy, _session(optimised, threads), prompt, count, empty),
        f"{NOX}, ONNX file": partial(decoders.greedy, lambda feeds: plain.run(feeds).values(), prompt, count, empty),
        f"{NOX}, ONNX file with state": with_state,
    }


def _session(path: Path, threads: int) -> Callable[[decoders.Feeds], Any]:
    """The arrays that it gives and takes are views of ONNX Runtime's own tensors, so Python copies no cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run, None)


def _optimise(source: Path, config: Any, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "gpt2", config.n_head, config.n_embd, opt_level=0).save_model_to_file(str(path))


def _scoring_graph(model: Any) -> nox.Graph:
    """The summed loss of predicting each token of a window from those before it."""
    with nox.Graph("score", domain={"length": (2, WINDOW)}) as graph:
        tokens, decoder = nox.Tensor("tokens", (sympy.Symbol("length"),), nox.DataType.INT64), Decoder(model)
        logits = decoder.logits(decoder(tokens[:-1])[0])
        graph.add_output(nox.cross_entropy(logits, tokens[1:], reduction="sum"), "loss")
    return graph


def _perplexity(scorer: nox.Module, tokens: torch.Tensor) -> float:
    windows = [window for window in tokens.split(WINDOW) if len(window) > 1]
    return math.exp(sum(scorer(window)["loss"].item() for window in windows) / sum(len(each) - 1 for each in windows))


def _common_start(found: Sequence[int], expected: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(found, expected)) if a != b), min(len(found), len(expected)))


def _row(name: str, result: Result) -> dict[str, str]:
    """A runtime that meets the end token stops early, so times are compared by the token."""
    ms = {each: timing["median_ms"] / len(result["tokens"][each]) for each, timing in result["runtimes"].items()}
    others = {TRANSFORMERS: ms[TRANSFORMERS], ORACLE: min(ms[ORACLE], ms[FUSED]), NOX: ms[NOX]}
    row = {"runtime": name, "ms a token": f"{ms[name]:.3g} ({result['runtimes'][name]['spread']:.0%})"}
    row |= {f"vs {other}": f"{time / ms[name]:.2f}" for other, time in others.items()}
    row["same"] = str(result["same"][name])
    if perplexity := result["perplexity"].get(name):
        row["perplexity"] = f"{perplexity:.2f} ({perplexity / result['perplexity'][NOX] - 1:+.1%})"
        row["weights MiB"] = mebibytes(result["weights"][name])
    return row


if __name__ == "__main__":
    sys.exit(main())
