"""Measures the peak of resident memory in `nox.quantize`, as a multiple of the float weights, which are counted."""

import argparse
import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import nox
from bench import cli
from bench.models import MODELS
from bench.runtimes import Job
from bench.sources import EXPORTERS
from bench.timing import in_fresh_process
from nox.quantisation.schemes import SCHEMES
from nox.utils.collector import return_free_memory

Subject = tuple[nox.Graph, list[torch.Tensor]]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.quantise_memory", description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    schemes = parser.parse_args(arguments).schemes
    subjects = {
        "ResNet-50, batches of 1": partial(resnet50, 1),
        "ResNet-50, batches of 8": partial(resnet50, 8),
        "4 layers of 3072 by 3072": partial(mlp, 4, 3072),
        "1 layer of 6144 by 6144": partial(mlp, 1, 6144),
    }
    rows = [
        {"model": name} | {scheme: f"{in_fresh_process(peak, subject, scheme):.1f}" for scheme in schemes}
        for name, subject in subjects.items()
    ]
    cli.print_table("Peak memory over the size of the float weights", rows)
    return 0


def resnet50(batch: int) -> Subject:
    path = MODELS["resnet50"].source.fetch(MODELS["resnet50"], EXPORTERS[0])
    return Job("resnet50", path, 1).graph(), [torch.randn(batch, 3, 224, 224) for _ in range(2)]


def mlp(layers: int, width: int) -> Subject:
    with nox.Graph("mlp") as graph:
        x = nox.Tensor("x", (8, width))
        for _ in range(layers):
            x = nox.linear(x, torch.randn(width, width).div_(width**0.5), torch.randn(width)).relu()
        graph.add_output(x, "y")
    return graph, [torch.randn(8, width) for _ in range(2)]


def peak(subject: Callable[[], Subject], scheme: str) -> float:
    """Meant for a fresh process on Linux. A small model goes first, so that loading libraries is not counted."""
    torch.manual_seed(0)
    graph, samples = mlp(1, 64)
    nox.quantize(graph, scheme, samples)
    graph, samples = subject()
    gc.collect()
    return_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status_bytes("VmRSS")
    report = nox.quantize(graph, scheme, samples).quantization
    return 1 + (_status_bytes("VmHWM") - before) / report.bytes_before


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


if __name__ == "__main__":
    raise SystemExit(main())
