"""Runs the ONNX standard's node test cases through nox: `python -m bench.conformance --backend c`.

The cases are those that are deterministic, in the default domain or `ai.onnx.ml`, and have only nox's element types.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import pickle
import queue
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bench import operator_table
from bench.sources import cache_folder
from nox.errors import UnsupportedError
from nox.onnx import backend as onnx_backend
from nox.onnx.tensors import ELEMENT_CODES

BACKENDS = ("reference", "c", "triton")
VERDICTS = ("pass", "inexact", "unsupported", "wrong", "crash")
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

INEXACT = {
    r"test_dft_inverse(_opset19)?": "Ten elements are 0 in theory, and the case expects NumPy's rounding noise there.",
    r"test_attention_.*fp16.*": "The case expects the rounding of each step to float16, where nox keeps float32.",
}
"""Cases that expect another implementation's rounding. A miss by a few roundings is not wrong, nor is it a pass."""


@dataclass(frozen=True)
class Case:
    name: str
    operator: str  # the one that the case is about; an expanded case runs that operator's function body
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: str
    detail: str = ""


@functools.cache
def cases() -> list[Case]:
    """The selected cases. Generating them takes many seconds, so they are kept on disk."""
    folder = cache_folder()
    path = folder / f"onnx-{onnx.__version__}-node-and-ml-cases.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(list(_generate())))
        partial.replace(path)
    return [Case(*fields) for fields in pickle.loads(path.read_bytes())]


def _generate() -> Iterator[tuple[Any, ...]]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {case.name: case for case in collect_testcases(None)}
    for name, case in sorted(found.items()):
        if _is_selected(name, case.model):
            operator = found.get(name.partition("_expanded")[0], case).model.graph.node[-1].op_type
            inputs, outputs = ([onnx_backend.as_array(x) for x in side] for side in case.data_sets[0])
            yield name, operator, case.model, inputs, outputs, case.rtol, case.atol


def _is_selected(name: str, model: onnx.ModelProto) -> bool:
    graph = model.graph
    ordinary = all(each.type.tensor_type.elem_type in ELEMENT_CODES.values() for each in (*graph.input, *graph.output))
    standard = all(node.domain in ("", "ai.onnx", "ai.onnx.ml") for node in graph.node)
    random = any(node.op_type in _RANDOM for node in graph.node) or ("training_dropout" in name and "zero" not in name)
    return ordinary and standard and not random


def run_case(case: Case, backend: str) -> Outcome:
    """Any error but an `UnsupportedError` is a crash, since each case is a valid model."""
    try:
        results = onnx_backend.prepare(case.model, "CPU", backend=backend).run(case.inputs)
    except UnsupportedError as error:
        return Outcome(case, "unsupported", str(error))
    except Exception:
        return Outcome(case, "crash", traceback.format_exc(limit=-6))
    pairs = list(zip(results, case.outputs, strict=True))
    for i, (got, expected) in enumerate(pairs):
        if difference := _difference(got, expected, case.rtol, case.atol):
            is_known = any(re.fullmatch(pattern, case.name) for pattern in INEXACT)
            is_near = is_known and not any(_difference(*pair, case.rtol, 4 * np.finfo(got.dtype).eps) for pair in pairs)
            return Outcome(case, "inexact" if is_near else "wrong", f"output {i}: {difference}")
    return Outcome(case, "pass")


def run_apart(chosen: Sequence[Case], backend: str, jobs: int) -> Iterator[Outcome]:
    """Runs the cases in worker processes, so that one that kills its process is only a crash."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    new_worker = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))

    def run(case: Case) -> Outcome:
        worker = idle.get()
        try:
            return worker.submit(run_case, case, backend).result()
        except BrokenProcessPool:
            worker = new_worker()
            return Outcome(case, "crash", "the process died")
        finally:
            idle.put(worker)

    for _ in range(jobs):
        idle.put(new_worker())
    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, chosen)


def _difference(got: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """Compares as ONNX's own runner does, except that integers must be exact."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":
        close = got == expected
    else:
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        close = np.isclose(got.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    if close.all():
        return None
    return f"{(~close).sum()} of {close.size} differ, such as {got[~close][:4]} instead of {expected[~close][:4]}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.conformance", description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="reference")
    parser.add_argument("--ops", help="only the cases of these operators, such as Conv,Pad")
    parser.add_argument("-k", dest="substring", default="", help="only the cases with this in their name")
    parser.add_argument("-v", dest="verbose", action="store_true", help="print whole errors")
    parser.add_argument("--jobs", type=int, default=0, metavar="N", help="run in N worker processes")
    parser.add_argument("--table", action="store_true", help="write this back end's column of docs/operators.md")
    args = parser.parse_args(argv)
    if args.table and (args.ops or args.substring):
        parser.error("--table needs all cases")
    if args.backend == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
    chosen = [c for c in cases() if args.substring in c.name and (not args.ops or c.operator in args.ops.split(","))]
    start, outcomes = time.perf_counter(), []
    runs = run_apart(chosen, args.backend, args.jobs) if args.jobs else (run_case(c, args.backend) for c in chosen)
    for outcome in runs:
        outcomes.append(outcome)
        if outcome.verdict != "pass":
            lines = outcome.detail.strip().splitlines()
            brief = lines[-1] if outcome.verdict == "crash" else " ".join(lines)
            print(
                f"{outcome.verdict:11} {outcome.case.name}: {outcome.detail if args.verbose else brief[:200]}",
                flush=True,
            )
    counts = Counter(outcome.verdict for outcome in outcomes)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{args.backend}: {len(chosen)} cases in {time.perf_counter() - start:.0f} s: {summary}")
    if args.table:
        operator_table.write(args.backend, [(outcome.case.operator, outcome.verdict) for outcome in outcomes])
    return int(not chosen or counts["wrong"] + counts["crash"] > 0)


if __name__ == "__main__":
    sys.exit(main())
