"""Builds every Triton kernel of real models, which needs no GPU, and checks the cubins. Nothing is timed.

A kernel fails if it spills, exceeds the GPU's shared memory, moves contiguous data in accesses of less than 16 bytes,
multiplies 16-bit floats or 8-bit values without tensor cores, or overwrites registers that they are still using.
Every schedule that a launch may get is built.

Launches, programs and bytes are counted from the program. A transformer layer fails if it takes more than 8 launches,
10 with quantised activations, or 6 in Llama's decoding. ResNet-50 fails over 20 library calls. BERT-base and Llama fail
if they call a library, or if a matmul or an attention has programs for under three quarters of an H100's processors.

The models whose names begin with `train_` are the whole training steps of `make gpu-check`. They are built on request.
They transpose conv filters of 9 taps, and add up a few partial sums, so a narrow access fails only their templates.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import nox
from bench import cli, counts, gpu_training, hazards, runtimes, transformer_graphs
from bench.counts import ARCHITECTURES, Lowered, program_of, traffic
from bench.model import Point, label
from bench.models import MODELS
from nox import symbolic as S
from nox.codegen.triton import printer
from nox.codegen.triton.build import BuiltKernel, build_cubins
from nox.codegen.triton.matmul_operands import has_narrow_loads
from nox.codegen.triton.matmul_schedules import is_by_row
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.spec import GPU_SPECS, GpuSpec, PrintedKernel, Settings
from nox.codegen.triton.templates.merging import MergeRuns
from nox.codegen.triton.tile import is_multiple
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, extent, strides_of
from nox.ops.segments import SegmentReduce
from nox.quantisation import SCHEMES
from nox.runtime import program as P

DTYPES = ("float32", "float16")
# The scheme with which a model is also built, and the type of what stays in floats.
QUANTISED = {
    "resnet50": ("static-int8", "float32"),
    "minilm": ("dynamic-int8", "float32"),
    "distilgpt2": ("int4", "float16"),
}
MOST_PER_LAYER = 8
# More launches where activations are quantised: for attention's result and the feed-forward block's hidden one.
QUANTISING_PER_LAYER = 2
MOST_PER_DECODING_LAYER = 6
MOST_LIBRARY_CALLS = {"resnet50": 20, "bert_base": 0, "llama_1b": 0}
LEAST_PROGRAMS = math.ceil(0.75 * GPU_SPECS["sm_90"].processors)
MADE = ("bert_base", "llama_1b")  # here, with random weights
STEPS = gpu_training.cases(tiny=False)
LEAST_STREAM_BYTES = 4096  # less than this is not worth a wide access
NARROW_LOAD, NARROW_STORE = "has no 16-byte load", "has no 16-byte store"

_WIDE = r"\.(?:v4\.[bfsu]32|v2\.[bfsu]64|v8\.[bfsu]16)"
WIDE_LOAD = re.compile(rf"ld\.global[\w.:]*{_WIDE}|cp\.async\.c[ag]\.shared\.global.*, (?:0x10|16)\b")
WIDE_STORE = re.compile(rf"st\.global[\w.:]*{_WIDE}")
TENSOR_CORES = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)")
INTEGER_CORES = re.compile(rf"{TENSOR_CORES.pattern}[\w.:]*\.(?:s32\.s8\.s8|kind::i8)")


@dataclass(frozen=True)
class Checked:
    launch: P.Launch
    printed: PrintedKernel
    gpu: GpuSpec
    built: BuiltKernel
    problems: Sequence[str]


def check(programs: Sequence[Lowered], architectures: Sequence[str] = ARCHITECTURES) -> list[Checked]:
    """Builds each distinct kernel, of every schedule that a launch may get, for each GPU."""
    gpus, kernels = tuple(GPU_SPECS[name] for name in architectures), {}
    for program in programs:
        for launch in (step for step in P.walk(program.steps) if isinstance(step, P.Launch)):
            for _, variant in printer.schedules(launch, program.settings):
                settings = replace(program.settings, variant=variant)
                kernels.setdefault(printer.print_kernel(launch, f"{launch.label}_kernel", settings), (launch, settings))
    jobs = [(printed, gpu) for printed in kernels for gpu in gpus]
    return [
        Checked(kernels[printed][0], printed, gpu, built, list(_problems(*kernels[printed], gpu, built)))
        for (printed, gpu), built in zip(jobs, build_cubins(jobs))
    ]


def _problems(launch: P.Launch, settings: Settings, gpu: GpuSpec, built: BuiltKernel) -> Iterator[str]:
    kernel = launch.kernel
    if built.spill_bytes:
        yield f"spills {built.spill_bytes} bytes"
    if built.cubin.shared_bytes > gpu.shared_bytes:
        yield f"needs {built.cubin.shared_bytes} bytes of shared memory"
    if races := hazards.races(built):
        yield f"has {len(races)} instructions that overwrite registers in flight"
    loads = [(scalar.offset, scalar.dtype.itemsize) for scalar in kernel.scalars if isinstance(scalar, K.Load)]
    stores = [(s.offset, s.value.dtype.itemsize) for s in kernel.stores if not (s.guard or s.combine)]
    if kernel.template and isinstance(kernel.template.op, SegmentReduce | MergeRuns):  # little, or scattered
        stores = []
    form = kernel.template
    is_quantised = form and isinstance(form.op, IntegerMatmul | DecodingMatmul)
    multiplies = form and isinstance(form.op, counts.MULTIPLYING)
    is_wide = multiplies and not (is_quantised and has_narrow_loads(form))
    if (is_wide or any(_streams(kernel, settings, *each) for each in loads)) and not WIDE_LOAD.search(built.ptx):
        yield NARROW_LOAD
    is_odd = multiplies and not is_multiple(extent(kernel.rows[-1]), 16)  # no one alignment serves a tile's rows
    by_row = multiplies and is_by_row(settings.variant)  # which stores a few elements for all that it reads
    streams_out = any(_streams(kernel, settings, *each) for each in stores) and not (is_odd or by_row)
    if streams_out and not WIDE_STORE.search(built.ptx):
        yield NARROW_STORE
    has_tiles = multiplies and not by_row
    cores = {1: INTEGER_CORES, 2: TENSOR_CORES}.get(form.operands[0].dtype.itemsize) if has_tiles else None
    if cores and not cores.search(built.ptx):
        yield "uses no tensor cores"


def _streams(kernel: Kernel, settings: Settings, offset: S.Dim, itemsize: int) -> bool:
    """Whether an access runs through a buffer in order, or through rows that each begin at a multiple of 16 bytes."""
    axes = (*kernel.rows, *kernel.columns)
    extents = [extent(axis) for axis in axes]
    if not kernel.axes_of(offset) >= set(axes):  # a broadcast operand or a reduced result is little of the traffic
        return False
    size = settings.domain.maximum(S.product(extents)) * itemsize
    runs = (
        axis for axis, step in zip(axes, strides_of(offset, axes)) if step == 1 and axis in kernel.rows[-1:] + axes[-1:]
    )
    is_aligned = any(S.static_factor(offset - axis + extent(axis)) * itemsize % 16 == 0 for axis in runs)
    return size >= LEAST_STREAM_BYTES and (is_aligned or offset == S.flatten(axes, extents))


def counted(program: Lowered, point: Point) -> dict[str, int | None]:
    return {
        **dict(zip(("launches", "bytes"), traffic(program, point))),
        "launches_per_layer": counts.launches_per_layer(program, point),
        "library_calls": counts.library_calls(program, point),
        "fewest_programs": min((count for _, count in counts.programs(program, point)), default=None),
    }


def shortfalls(name: str, facts: Mapping[str, int | None], most_per_layer: int) -> Iterator[str]:
    """What a model's counts at one point miss."""
    if (found := facts["launches_per_layer"] or 0) > most_per_layer:
        yield f"a layer takes {found} launches, expected at most {most_per_layer}"
    if (found := facts["library_calls"]) > MOST_LIBRARY_CALLS.get(name, math.inf):
        yield f"makes {found} library calls, expected at most {MOST_LIBRARY_CALLS[name]}"
    if name in MADE and (found := facts["fewest_programs"] or 0) < LEAST_PROGRAMS:
        yield f"a matmul or an attention has {found} programs, expected at least {LEAST_PROGRAMS}"


def _at_any_width(checked: Checked) -> Checked:
    return replace(checked, problems=[each for each in checked.problems if each not in (NARROW_LOAD, NARROW_STORE)])


def _record(
    result: cli.Result, kind: str, program: Lowered, points: Mapping[str, Point], most_per_layer: int, **more: int
) -> None:
    """Checks the kernels, and adds a row for each named point."""
    checked = check([program])
    if result["model"] in STEPS:
        checked = [each if each.launch.kernel.template else _at_any_width(each) for each in checked]
    for place, each in enumerate(checked):
        if each.problems:
            result["failures"][f"{kind} {each.gpu.name} {each.printed.name} #{place}"] = ", ".join(each.problems)
    built = {
        "kernels": len(checked) // len(ARCHITECTURES),
        "most_registers": max(each.built.registers for each in checked),
        "most_shared_bytes": max(each.built.cubin.shared_bytes for each in checked),
    }
    for shape, point in points.items():
        facts = counted(program, point)
        if missed := list(shortfalls(result["model"], facts, most_per_layer)):
            result["failures"][f"{kind} at {shape}"] = "; ".join(missed)
        result.setdefault("rows", []).append({"shape": shape, "type": kind, **built, **facts, **more})


def measure(job: runtimes.Job, options: argparse.Namespace, result: cli.Result) -> None:
    original, points = job.graph(), job.model.points(job.model.timed)
    point = points[-1]
    for scheme, dtype in [*((None, dtype) for dtype in DTYPES), *filter(None, [QUANTISED.get(job.name)])]:
        kind, activations = scheme or dtype, SCHEMES[scheme].activations if scheme else "float"
        with cli.recording_failure(result, kind, options):
            samples = [job.model.feeds(points[0])] if activations == "static" else None
            graph = nox.quantize(original, scheme, samples) if scheme else original
            most = MOST_PER_LAYER + (0 if activations == "float" else QUANTISING_PER_LAYER)
            unfused = dict(zip(("unfused_launches", "unfused_bytes"), counts.unfused_traffic(graph, dtype, point)))
            _record(result, kind, program_of(graph, dtype), {label(point): point}, most, **unfused)


def measure_made(name: str, options: argparse.Namespace) -> cli.Result:
    print(f"{name} ...", file=sys.stderr, flush=True)
    result: cli.Result = {"model": name, "failures": {}}
    for kind in DTYPES if name == "bert_base" else ("float16", "int4"):
        with cli.recording_failure(result, kind, options):
            if name == "bert_base":
                program = program_of(transformer_graphs.bert(), kind)
                _record(result, kind, program, {"1x128": {"batch": 1, "seq": 128}}, MOST_PER_LAYER)
            else:
                program = program_of(transformer_graphs.llama(kind if kind in SCHEMES else None), "float16")
                points = {f"token {n}": transformer_graphs.decoding_at(n) for n in (128, transformer_graphs.CONTEXT)}
                _record(result, kind, program, points, MOST_PER_DECODING_LAYER)
    return result


def measure_step(name: str, options: argparse.Namespace) -> cli.Result:
    print(f"{name} ...", file=sys.stderr, flush=True)
    result: cli.Result = {"model": name, "failures": {}}
    workload = STEPS[name]
    point = dict(zip(workload.domain, workload.sizes[0]))
    for dtype in ("float32", "bfloat16"):
        with cli.recording_failure(result, dtype, options):
            _record(result, dtype, counts.step_of(workload, dtype), {label(point): point}, sys.maxsize)
    return result


def main() -> int:
    made = {**dict.fromkeys(MADE, measure_made), **dict.fromkeys(STEPS, measure_step)}
    parser = cli.parser("python -m bench.cubins", __doc__, [*MODELS, *made])
    parser.set_defaults(models=["resnet50", "minilm", "distilgpt2", *MADE])
    options = parser.parse_args()
    fetched = argparse.Namespace(**vars(options) | {"models": [name for name in options.models if name not in made]})
    results = cli.measure_models(fetched, measure)
    results += [made[name](name, options) for name in options.models if name in made]
    rows = [
        {
            "model": result["model"],
            "shape": facts["shape"],
            "type": facts["type"],
            "kernels": str(facts["kernels"]),
            "most registers": str(facts["most_registers"]),
            "most shared KiB": str(facts["most_shared_bytes"] // 1024),
            "launches": str(facts["launches"]),
            "unfused": str(facts.get("unfused_launches", "-")),
            "per layer": str(facts["launches_per_layer"] or "-"),
            "library calls": str(facts["library_calls"]),
            "fewest programs": str(facts["fewest_programs"] or "-"),
            "MiB moved": cli.mebibytes(facts["bytes"]),
            "unfused MiB": cli.mebibytes(facts["unfused_bytes"]) if "unfused_bytes" in facts else "-",
        }
        for result in results
        for facts in result.get("rows", ())
    ]
    cli.print_table(f"Kernels built for {' and '.join(ARCHITECTURES)}; BERT-base and Llama have two layers", rows)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
