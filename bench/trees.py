"""Times scikit-learn's trees, as skl2onnx converts them, in nox and in ONNX Runtime.

Both get the same file, without `ZipMap`, whose dicts would slow ONNX Runtime down. Each call takes other rows, because
the processor learns the branches of rows that it sees again and again.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import skl2onnx
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import nox
from bench import cli
from bench.check import compare
from bench.cli import Result, mebibytes
from bench.runtimes import NOX, ORACLE, Call
from bench.timing import alternate

FEATURES, CLASSES, TRAINING_ROWS, TEST_ROWS = 30, 3, 10_000, 40_000
ESTIMATORS = {  # with scikit-learn's defaults: 100 trees of any depth, 100 of depth 3 for each class, and one
    "random-forest": RandomForestClassifier,
    "gradient-boosting": GradientBoostingClassifier,
    "single-tree": DecisionTreeClassifier,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.trees", description=__doc__)
    add, positive = parser.add_argument, cli.at_least(1)
    add("--models", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS), help="default: all")
    add("--batches", nargs="+", type=positive, default=[1, 100, 10_000], metavar="N", help="default: %(default)s")
    add("--training-rows", type=positive, default=TRAINING_ROWS, metavar="N", help="default: %(default)s")
    add("--rounds", type=positive, default=9, metavar="N", help="default: %(default)s")
    add("--threads", type=positive, default=torch.get_num_threads(), metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="PATH", help="also write the results there")
    options = parser.parse_args(arguments)

    results = [result for name in options.models for result in _measure(name, options)]
    cli.print_table(
        "Median ms a call, with the rounds' interquartile range (vs: ONNX Runtime's time over nox's; error: the "
        "relative L2 distance of the probabilities from ONNX Runtime's)",
        [_row(result) for result in results],
    )
    return cli.finish(options, results)


def _measure(name: str, options: argparse.Namespace) -> list[Result]:
    print(f"{name} ...", file=sys.stderr, flush=True)
    known, most = options.training_rows, max(options.batches)
    count = known + max(TEST_ROWS, most)
    x, y = make_classification(count, FEATURES, n_informative=FEATURES // 2, n_classes=CLASSES, random_state=0)
    x = x.astype(np.float32)
    estimator = ESTIMATORS[name](random_state=0).fit(x[:known], y[:known])
    model = skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": False}).SerializeToString()

    module = nox.compile(nox.load_onnx(model, domain={"X_dim0": (1, most)}), backend="c", threads=options.threads)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])

    results = []
    for batch in options.batches:
        batches = [x[start : start + batch] for start in range(known, count - batch + 1, batch)]
        calls = {
            NOX: _in_turn(lambda feeds: module.run(feeds).values(), list(map(torch.from_numpy, batches))),
            ORACLE: _in_turn(lambda feeds: session.run(None, feeds), batches),
        }
        (_, found), (_, expected) = calls[NOX](), calls[ORACLE]()
        result = {"model": name, "failures": {}, "batch": batch, "weight_bytes": module.plan.weight_bytes["cpu"]}
        result["error"] = compare([found], [expected], f"{name}, batch {batch}")
        result["runtimes"] = {runtime: asdict(timing) for runtime, timing in alternate(calls, options.rounds).items()}
        results.append(result)
    return results


def _in_turn(run: Callable[[dict[str, Any]], Any], batches: Sequence[Any]) -> Call:
    feeds = itertools.cycle([{"X": batch} for batch in batches])
    return lambda: run(next(feeds))


def _row(result: Result) -> dict[str, str]:
    timings = result["runtimes"]
    row = {"model": result["model"], "batch": str(result["batch"])}
    row |= {name: f"{t['median_ms']:.4g} ({t['spread']:.0%})" for name, t in timings.items()}
    row[f"vs {ORACLE}"] = f"{timings[ORACLE]['median_ms'] / timings[NOX]['median_ms']:.2f}"
    return row | {"error": f"{result['error']:.1e}", "weights MiB": mebibytes(result["weight_bytes"])}


if __name__ == "__main__":
    sys.exit(main())
