"""Runs MiniLM and ResNet-50 through their generated Triton on a sentence and a photograph, against ONNX Runtime.

It needs no GPU, and times nothing. On the route "interpreter" the module is compiled for the CPU. On "driver" it is
compiled for an sm_90 GPU, and its cubins are launched on the tests' stand-in driver, which checks each launch against
the PTX and then interprets the kernel. On both, torch's CPU kernels do the work of cuDNN and cuBLAS.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

import pytest
import torch

import nox
from bench import check, cli
from bench.model import Feeds
from bench.real_inputs import photographs, tokenised_sentences
from bench.runtimes import Job, OnnxRuntime
from tests import interpreter

ROUTES = ("interpreter", "driver")
TOLERANCES = {"float32": check.TOLERANCE, "float16": 5e-3}


def real_feeds(job: Job) -> Feeds:
    if job.name == "resnet50":
        return {"pixel_values": photographs()[1][:1]}
    return tokenised_sentences(job.model.source.repository)[3]


@contextmanager
def options_of(route: str) -> Iterator[dict[str, str]]:
    """The options of `nox.compile`, which hold while the context lasts."""
    if route == "interpreter":
        yield {"backend": "triton"}
        return
    from tests.runtime.stand_in_torch import stand_in  # it may import Triton, which must know by then to interpret

    with pytest.MonkeyPatch.context() as patches, stand_in(patches) as driver:
        yield {"device": "cuda"}
        if not driver.count("launch") + driver.count("replay"):
            raise check.CheckError("no launch reached the driver")


def measure(job: Job, options: argparse.Namespace, result: cli.Result) -> None:
    feeds, graph = real_feeds(job), job.graph()
    expected = list(OnnxRuntime(job).bind(feeds)())
    result["shape"], result["errors"] = "x".join(map(str, next(iter(feeds.values())).shape)), {}
    for route in options.routes:
        for dtype, tolerance in TOLERANCES.items():
            step = f"{route}, {dtype}"
            with cli.recording_failure(result, step, options), options_of(route) as target:
                module = nox.compile(graph, dtype=None if dtype == "float32" else dtype, **target)
                tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
                result["errors"][step] = check.compare(module.run(tensors).values(), expected, step, tolerance)
                del module  # while its driver still answers


def main() -> int:
    parser = cli.parser("python -m bench.triton_models", __doc__, ("minilm", "resnet50"), with_peers=False)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES, help="default: %(default)s")
    options = parser.parse_args()
    interpreter.choose()
    results = cli.measure_models(options, measure)
    rows = [
        {"model": result["model"], "input": result["shape"]} | {k: f"{v:.1e}" for k, v in result["errors"].items()}
        for result in results
        if "errors" in result
    ]
    cli.print_table(f"Relative L2 error against ONNX Runtime, under Triton {metadata.version('triton')}", rows)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
