"""`noxc compile`, `run`, `bench` and `draw`."""

from __future__ import annotations

import math
import shutil
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nox
from nox import symbolic as S
from nox.cli import arrays, models
from nox.cli.inspect import describe
from nox.cli.outcome import Outcome, point_text, table
from nox.cli.sampling import Sampler
from nox.errors import InputError
from nox.module.module import Module
from nox.runtime.arguments import torch_device
from nox.utils.named import counted

_LEAST_CALLS = 3
_SHOWN_ELEMENTS = 6


def compile(args: Namespace) -> Outcome:
    path = args.output or models.default_output(args.model)
    start = time.perf_counter()
    module, graph = models.open_with_graph(args)
    module.save(path)
    seconds, saved = time.perf_counter() - start, describe(module, path)
    facts, lines = {**saved.facts, "seconds": seconds}, [*saved.lines, f"compiled and saved in {seconds:.1f} s"]
    if report := graph and graph.quantization:
        errors = {name: error if math.isfinite(error) else None for name, error in report.output_errors.items()}
        facts["quantization_report"], lines = asdict(report) | {"output_errors": errors}, [str(report), *lines]
    return Outcome(facts, lines)


def run(args: Namespace) -> Outcome:
    """An ONNX model's dims that have no `--dim` are fixed at those of the arrays."""
    path = args.output and Path(args.output)
    if path and path.suffix not in (".npy", ".npz"):
        raise InputError(f"-o is given {args.output!r}; name an .npz file, or an .npy file for a single result")
    if models.is_artifact(args.model):
        module = models.open_module(args)
        inputs = arrays.inputs(args.inputs, module.compiled.executable.signature.inputs)
    else:
        specs = [spec for spec in models.declared_inputs(args) if spec.name not in models.state_of(args)]
        inputs = arrays.inputs(args.inputs, specs)
        if missing := [str(spec) for spec in specs if spec.name not in inputs]:
            raise InputError(f"no array was given for {'; '.join(missing)}; pass NAME=FILE.npy, or an .npz file")
        axes = [(dim, n) for spec in specs for dim, n in zip(spec.dims, np.shape(inputs[spec.name]))]
        module = models.open_module(args, {dim.name: n for dim, n in reversed(axes) if isinstance(dim, S.Sym)})
    if path and path.suffix == ".npy" and len(module.outputs) != 1:
        raise InputError(
            f"an .npy file holds one array, but the results are {module.outputs.keys()}; name an .npz file"
        )
    for spec in module.compiled.executable.signature.inputs:
        if isinstance(numbers := inputs.get(spec.name), list):
            inputs[spec.name] = _vector(spec.name, numbers, spec.dtype)
    tensors = module.run(inputs)
    dtypes = {name: str(nox.DataType.of(tensor.dtype)) for name, tensor in tensors.items()}
    results = {name: arrays.as_numpy(tensor) for name, tensor in tensors.items()}
    if path:
        arrays.write(path, results)
    facts = [{"name": name, "dtype": dtypes[name], "shape": x.shape} for name, x in results.items()]
    rows = [(name, f"{dtypes[name]}{list(x.shape)}", _first_elements(x)) for name, x in results.items()]
    lines = [*table(rows), f"wrote {path}"] if path else table(rows)
    return Outcome({"outputs": facts, "file": args.output}, lines)


def bench(args: Namespace) -> Outcome:
    module = models.open_module(args)
    signature = module.compiled.executable.signature
    sampler = Sampler(signature, args.fill, args.seed)
    devices = list(module.instance.code) or ["cpu"]
    results, rows, profiles = [], [["point", "median ms", "p10", "p90", "calls", "launches"]], []
    for point in sampler.given(args.at) or sampler.extremes():
        inputs = sampler.inputs(point)
        inputs = {spec.name: inputs[spec.name].to(torch_device(spec.device)) for spec in signature.inputs}
        times_ms = _time_calls(module, inputs, args.seconds)
        low, median, high = map(float, np.percentile(times_ms, [10, 50, 90]))
        counts = {"calls": len(times_ms), "launches": module.stats.launches}
        results.append({"point": point, "median_ms": median, "p10_ms": low, "p90_ms": high, **counts})
        rows.append([point_text(point), *(f"{ms:.3f}" for ms in (median, low, high)), *map(str, counts.values())])
        if args.profile:
            module.reset_state()
            profile = module.profile(inputs)
            results[-1]["kernels"] = list(map(asdict, profile.kernels))
            profiles += ["", f"at {point_text(point)}", repr(profile)]
    threads = args.threads or torch.get_num_threads()
    title = f"{args.model} on {', '.join(devices)}, with {counted(threads, 'CPU thread')} and random inputs"
    return Outcome({"devices": devices, "threads": threads, "points": results}, [title, *table(rows), *profiles])


def draw(args: Namespace) -> Outcome:
    if args.memory:
        usual, kinds = "svg", ["svg"]
    elif models.is_artifact(args.model):
        usual, kinds = "html", ["html"]
    else:
        usual, kinds = "svg" if shutil.which("dot") else "dot", ["svg", "png", "pdf", "dot", "html"]
    path = Path(args.output or f"{Path(args.model).stem}.{usual}")
    if path.suffix[1:] not in kinds:
        note = " (an artifact holds no graph to draw, but --memory draws its plan)" if kinds == ["html"] else ""
        raise InputError(f"-o is given {str(path)!r}, but must end in .{' or .'.join(kinds)}{note}")
    if len(args.at) > (1 if path.suffix == ".html" else 0):
        raise InputError("--at gives the one point at which an .html report is timed; give it once, and only for that")
    if args.memory:
        picture = models.open_module(args).plan.svg()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(picture, encoding="utf-8")
    elif path.suffix == ".html":
        module = models.open_module(args)
        sampler = Sampler(module.compiled.executable.signature, args.fill, args.seed)
        module.report(path, *map(sampler.inputs, sampler.given(args.at)))
    else:
        graph = models.quantised(args, models.import_graph(args, models.domain_of(args)))
        nox.visualize_graph(graph, path, path.suffix[1:])
    return Outcome({"file": str(path)}, [f"wrote {path}"])


def _time_calls(module: Module, inputs: Mapping[str, torch.Tensor], seconds: float) -> list[float]:
    """Each call in milliseconds, after a warm-up. Each starts from zero state, so that all do the same work."""
    gpus = [torch_device(device) for device in module.instance.code if device != "cpu"]

    def calls_for(duration: float) -> list[float]:
        times_ms: list[float] = []
        deadline = time.perf_counter() + duration
        while len(times_ms) < _LEAST_CALLS or time.perf_counter() < deadline:
            if module.instance.signature.state:
                module.reset_state()
            start = time.perf_counter()
            module.run(inputs)
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            times_ms.append((time.perf_counter() - start) * 1e3)
        return times_ms

    calls_for(seconds / 10)
    return calls_for(seconds)


def _vector(name: str, numbers: list[Any], dtype: nox.DataType) -> torch.Tensor:
    if not dtype.is_float and not all(isinstance(n, int) and dtype.limits[0] <= n <= dtype.limits[1] for n in numbers):
        raise InputError(f"the input {name!r} is {dtype}, which cannot hold {numbers}")
    return torch.tensor(numbers, dtype=dtype.torch)


def _first_elements(array: arrays.Array) -> str:
    shown = (f"{x:.5g}" if isinstance(x, float) else str(x) for x in array.flat[:_SHOWN_ELEMENTS].tolist())
    return " ".join([*shown, "..."] if array.size > _SHOWN_ELEMENTS else shown)
