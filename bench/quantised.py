"""Times quantised models beside ONNX Runtime and beside float32, and measures how far each is from the float model.

minilm is the published INT8 file. resnet50 is quantised by nox and by ONNX Runtime, from one file and on the same
calibration data: crops of the photographs that come with scikit-image. Other photographs give the errors.
"""

import argparse
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import nox
from bench import cli
from bench.cli import Result
from bench.model import Feeds, label
from bench.real_inputs import photographs, tokenised_sentences
from bench.runtimes import NOX, ORACLE, Job, Nox, OnnxRuntime, Session
from bench.sources import Published, store
from bench.timing import alternate

FLOAT = "nox float32"
_MINILM = Published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
_BATCH = 8


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.parser("python -m bench.quantised", __doc__, list(_MODELS), with_peers=False)
    parser.add_argument("--arch", help="build nox's kernels for this CPU, such as x86-64-v3; ONNX Runtime is as it is")
    parser.add_argument("--rounds", type=cli.at_least(1), default=9, metavar="N", help="default: %(default)s")
    parser.add_argument("--check-only", action="store_true", help="measure the errors, and time nothing")
    options = parser.parse_args(arguments)
    results = cli.measure_models(options, _measure)
    _print(results)
    return cli.finish(options, results)


def _minilm(job: Job, compiled: Callable[[Any], Nox]) -> tuple[dict[str, Session], list[Feeds]]:
    published = replace(job, path=_MINILM.fetch(job.model, ""))
    sessions: dict[str, Session] = {NOX: compiled(published.graph()), ORACLE: OnnxRuntime(published)}
    sessions["nox's own dynamic-int8"] = compiled(nox.quantize(job.graph(), "dynamic-int8"))
    return sessions, tokenised_sentences(_MINILM.repository)


def _resnet50(job: Job, compiled: Callable[[Any], Nox]) -> tuple[dict[str, Session], list[Feeds]]:
    (name,) = job.model.inputs
    calibration, held_out = ([{name: batch} for batch in np.split(x, len(x) // _BATCH)] for x in photographs())
    file = f"{job.path.stem}.onnxruntime-{metadata.version('onnxruntime')}-qdq.onnx"
    theirs = replace(job, path=store(file, partial(_quantise_with_onnx_runtime, job.path, calibration)))
    sessions: dict[str, Session] = {NOX: compiled(nox.quantize(job.graph(), "static-int8", calibration))}
    return sessions | {ORACLE: OnnxRuntime(theirs), "nox on onnxruntime's file": compiled(theirs.graph())}, held_out


_MODELS = {"minilm": _minilm, "resnet50": _resnet50}


def _quantise_with_onnx_runtime(source: Path, calibration: Sequence[Feeds], path: Path) -> None:
    """As its manual advises for x86: prepared first, in QDQ form, uint8 by int8, with a scale for each channel."""
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)
    prepared, batches = path.with_name("prepared.onnx"), iter(calibration)
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        prepared, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _measure(job: Job, options: argparse.Namespace, result: Result) -> None:
    compiled = partial(Nox, job, arch=options.arch)
    sessions, inputs = _MODELS[job.name](job, compiled)
    sessions[FLOAT] = compiled(job.graph())
    expected = _rows(OnnxRuntime(job), inputs)
    result["accuracy"] = {name: _accuracy(_rows(each, inputs), expected, job) for name, each in sessions.items()}
    modules = {name: session.module for name, session in sessions.items() if isinstance(session, Nox)}
    result["weight_bytes"] = {name: module.plan.weight_bytes["cpu"] for name, module in modules.items()}
    result["timings"] = {}
    for point in () if options.check_only else job.model.points(job.model.timed):
        calls = {name: session.bind(job.model.feeds(point)) for name, session in sessions.items()}
        result["timings"][label(point)] = {name: asdict(t) for name, t in alternate(calls, options.rounds).items()}


def _rows(session: Session, inputs: Sequence[Feeds]) -> np.ndarray:
    """The first output for all inputs, with a row for each token or image."""
    results = (np.asarray(next(iter(session.bind(feeds)())), np.float64) for feeds in inputs)
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in results])


def _accuracy(found: np.ndarray, expected: np.ndarray, job: Job) -> dict[str, float]:
    figures = {"error": float(np.linalg.norm(found - expected) / np.linalg.norm(expected))}
    if job.name == "resnet50":
        figures["top-1 agreement"] = float(np.mean(found.argmax(1) == expected.argmax(1)))
    return figures


def _print(results: list[Result]) -> None:
    measured = [result for result in results if "timings" in result]
    cli.print_table(
        "Against the float model in ONNX Runtime, on real inputs (error: relative L2)",
        [_accuracy_row(result, name) for result in measured for name in result["accuracy"]],
    )
    for result in measured:
        cli.print_table(
            f"{result['model']}: median ms a call, with the rounds' interquartile range (vs: above 1 nox wins)",
            [_timing_row(shape, timings) for shape, timings in result["timings"].items()],
        )


def _accuracy_row(result: Result, name: str) -> dict[str, str]:
    figures, size_bytes = result["accuracy"][name], result["weight_bytes"].get(name)
    row = {"model": result["model"], "runtime": name, "weights MiB": cli.mebibytes(size_bytes) if size_bytes else "-"}
    row[f"error over {ORACLE}'s"] = f"{figures['error'] / result['accuracy'][ORACLE]['error']:.2f}"
    return row | {title: f"{figure:.2%}" for title, figure in figures.items()}


def _timing_row(shape: str, timings: Mapping[str, Result]) -> dict[str, str]:
    row = {"shape": shape} | {name: f"{t['median_ms']:.4g} ({t['spread']:.0%})" for name, t in timings.items()}
    speedups = {name: timings[name]["median_ms"] / timings[NOX]["median_ms"] for name in (ORACLE, FLOAT)}
    return row | {f"vs {name}": f"{speedup:.2f}" for name, speedup in speedups.items()}


if __name__ == "__main__":
    raise SystemExit(main())
