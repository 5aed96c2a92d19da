"""Builds every Triton kernel of real models, which needs no GPU, and checks the cubins. Nothing is timed.

A kernel fails if it spills, exceeds the GPU's shared memory, moves contiguous data in accesses of less than 16 bytes,
multiplies 16-bit floats or 8-bit values without tensor cores, or overwrites registers that they are still using. A
transformer layer fails if it takes more than 8 launches, or 10 with quantised activations. Launches and bytes are
counted from the program.
"""

import argparse
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import nox
from bench import cli, hazards, runtimes
from bench.model import Point, label
from nox import symbolic as S
from nox.codegen.target import Options
from nox.codegen.triton import printer
from nox.codegen.triton.build import BuiltKernel, build_cubins
from nox.codegen.triton.matmul_operands import has_narrow_loads
from nox.codegen.triton.matmul_schedules import is_by_row
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.spec import GPU_SPECS, GpuSpec, PrintedKernel, Settings
from nox.codegen.triton.templates.matmul import TiledMatmul
from nox.codegen.triton.tile import is_multiple
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.graph.freeze import freeze
from nox.ir import scalar as K
from nox.ir.graph import Function, Value
from nox.ir.kernel import Kernel, extent, strides_of
from nox.ops.indexing import Gather
from nox.ops.linear import Attention
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.ops.segments import SegmentReduce
from nox.passes.dead_code import remove_dead_code
from nox.passes.precision import lower_precision
from nox.quantisation import SCHEMES
from nox.runtime import program as P

ARCHITECTURES = ("sm_80", "sm_90")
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
LEAST_STREAM_BYTES = 4096  # less than this is not worth a wide access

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


@dataclass(frozen=True)
class Lowered:
    function: Function
    steps: Sequence[P.Step]
    settings: Settings


def program_of(graph: nox.Graph, dtype: str | None = None, architectures: Sequence[str] = ARCHITECTURES) -> Lowered:
    """What `nox.compile` would launch on such GPUs."""
    job = Job.of(freeze(graph), Options(arch=architectures, dtype=None if dtype == "float32" else dtype))
    settings = Settings(job.function.domain, tuple(GPU_SPECS[name] for name in architectures))
    return Lowered(job.function, run_passes(job)[0].steps, settings)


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
    if kernel.template and isinstance(kernel.template.op, SegmentReduce):  # its result is little of the traffic
        stores = []
    form = kernel.template
    is_quantised = form and isinstance(form.op, IntegerMatmul | DecodingMatmul)
    multiplies = is_quantised or (form and isinstance(form.op, TiledMatmul | Attention))
    is_wide = multiplies and not (is_quantised and has_narrow_loads(form))
    if (is_wide or any(_streams(kernel, settings, *each) for each in loads)) and not WIDE_LOAD.search(built.ptx):
        yield "has no 16-byte load"
    is_odd = multiplies and not is_multiple(extent(kernel.rows[-1]), 16)  # no one alignment serves a tile's rows
    by_row = multiplies and is_by_row(settings.variant)  # which stores a few elements for all that it reads
    streams_out = any(_streams(kernel, settings, *each) for each in stores) and not (is_odd or by_row)
    if streams_out and not WIDE_STORE.search(built.ptx):
        yield "has no 16-byte store"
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


def traffic(program: Lowered, point: Point) -> tuple[int, int]:
    """The launches, library calls included, and the bytes that they read and write, each element once."""
    steps = [step for step in program.steps if isinstance(step, P.Launch | P.Call)]
    values = _values(program.function, point)
    return len(steps), sum(size for step in steps for size in _moved(step, values))


def launches_per_layer(program: Lowered) -> int | None:
    """The most launches from one attention to the next, in a transformer."""
    steps = [step for step in program.steps if isinstance(step, P.Launch | P.Call)]
    templates = [step.kernel.template if isinstance(step, P.Launch) else None for step in steps]
    places = [i for i, template in enumerate(templates) if template and isinstance(template.op, Attention)]
    return max((later - earlier for earlier, later in itertools.pairwise(places)), default=None)


def _moved(step: P.Launch | P.Call, values: Mapping[S.Sym, int]) -> Iterator[int]:
    if isinstance(step, P.Call):
        for view in (*step.inputs, *step.outputs):
            yield min(S.evaluate(n, values) for n in (S.product(view.shape), view.buffer.numel)) * view.dtype.itemsize
        return
    kernel = step.kernel
    own = {sym: S.evaluate(dim, values) for sym, dim in zip(kernel.dims, step.dims)}
    accesses = [(scalar.slot, scalar.offset) for scalar in kernel.scalars if isinstance(scalar, K.Load)]
    accesses += [(store.slot, store.offset) for store in kernel.stores if not store.guard]
    accesses += [(operand.slot, operand.offset) for operand in kernel.template.operands] if kernel.template else []
    for slot, buffer in enumerate(step.buffers):
        counts = (S.product(map(extent, kernel.axes_of(offset))) for each, offset in accesses if each == slot)
        touched = sum(S.evaluate(count, own) for count in counts)
        yield min(touched, S.evaluate(buffer.numel, values)) * buffer.dtype.itemsize


def unfused_traffic(graph: nox.Graph, dtype: str, point: Point) -> tuple[int, int]:
    """The same with a launch for each primitive of the imported graph. Views and shape arithmetic cost nothing."""
    function = remove_dead_code(lower_precision(freeze(graph), None if dtype == "float32" else dtype))
    values = _values(function, point)

    def numel(value: Value) -> int:
        own = S.evaluate(value.type.numel, values)
        return min(own, numel(value.operands[0])) if value.made_by(ViewPrimitive) else own

    nodes = [n for n in function.body.nodes if isinstance(n.op, Primitive) and not isinstance(n.op, ViewPrimitive)]
    total = 0
    for node in nodes:
        most = numel(node.output) if isinstance(node.op, Gather) else sys.maxsize
        total += sum(min(numel(value), most) * value.dtype.itemsize for value in (*node.inputs, node.output))
    return len(nodes), total


def _values(function: Function, point: Point) -> dict[S.Sym, int]:
    return {function.domain.symbol(name): value for name, value in point.items()}


def measure(job: runtimes.Job, options: argparse.Namespace, result: cli.Result) -> None:
    original, points = job.graph(), job.model.points(job.model.timed)
    point = points[-1]
    result["shape"] = label(point)
    for scheme, dtype in [*((None, dtype) for dtype in DTYPES), *filter(None, [QUANTISED.get(job.name)])]:
        kind, activations = scheme or dtype, SCHEMES[scheme].activations if scheme else "float"
        with cli.recording_failure(result, kind, options):
            samples = [job.model.feeds(points[0])] if activations == "static" else None
            graph = nox.quantize(original, scheme, samples) if scheme else original
            program = program_of(graph, dtype)
            checked = check([program])
            for each in (each for each in checked if each.problems):
                result["failures"][f"{kind} {each.gpu.name} {each.printed.name}"] = ", ".join(each.problems)
            most = MOST_PER_LAYER + (0 if activations == "float" else QUANTISING_PER_LAYER)
            if ((per_layer := launches_per_layer(program)) or 0) > most:
                result["failures"][f"{kind} layer"] = f"takes {per_layer} launches, expected at most {most}"
            result[kind] = {
                "launches_per_layer": per_layer,
                "kernels": len(checked) // len(ARCHITECTURES),
                "most_registers": max(each.built.registers for each in checked),
                "most_shared_bytes": max(each.built.cubin.shared_bytes for each in checked),
                **dict(zip(("launches", "bytes"), traffic(program, point))),
                **dict(zip(("unfused_launches", "unfused_bytes"), unfused_traffic(graph, dtype, point))),
            }


def main() -> int:
    parser = cli.parser("python -m bench.cubins", __doc__)
    parser.set_defaults(models=["resnet50", "minilm", "distilgpt2"])
    options = parser.parse_args()
    results = cli.measure_models(options, measure)
    rows = [
        {
            "model": result["model"],
            "shape": result["shape"],
            "type": kind,
            "kernels": str(facts["kernels"]),
            "most registers": str(facts["most_registers"]),
            "most shared KiB": str(facts["most_shared_bytes"] // 1024),
            "launches": str(facts["launches"]),
            "unfused": str(facts["unfused_launches"]),
            "per layer": str(facts["launches_per_layer"] or "-"),
            "MiB moved": cli.mebibytes(facts["bytes"]),
            "unfused MiB": cli.mebibytes(facts["unfused_bytes"]),
        }
        for result in results
        for kind in (*DTYPES, *SCHEMES)
        if (facts := result.get(kind))
    ]
    cli.print_table(f"Kernels built for {' and '.join(ARCHITECTURES)}", rows)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
