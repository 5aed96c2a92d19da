"""Turns MODEL and the options into a graph or a module."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nox
from nox import symbolic as S
from nox.artifact.folder import MANIFEST, Reader
from nox.artifact.parts import parts_here
from nox.cli import arrays, notation
from nox.errors import DomainError, InputError
from nox.loading import open_artifact
from nox.module.module import Module
from nox.runtime.signature import TensorSpec
from nox.symbolic.domain import Domain

if TYPE_CHECKING:
    from nox.graph.graph import Graph

IMPORT_OPTIONS = ("dim", "where", "shape", "constant", "state", "keep", "max_data_dim")
QUANTISING_OPTIONS = ("calibration", "group_size", "skip")
COMPILE_OPTIONS = ("backend", "arch", "dtype", "gear", "tf32", "quantize", *QUANTISING_OPTIONS)


def is_artifact(path: str) -> bool:
    return os.path.isdir(path) or path.rstrip("/").endswith(".nox")


def is_saved(name: str) -> bool:
    """Tells an artifact from a model on Hugging Face or in a folder from save_pretrained."""
    folder = Path(name)
    has_checkpoint = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))
    return not has_checkpoint and (folder.suffix == ".nox" or os.path.exists(folder / MANIFEST))


def is_generator(path: str) -> bool:
    """Of an artifact."""
    return "generator" in Reader(parts_here(path)[0]).manifest


def domain_of(args: Namespace, more: Mapping[str, Any] | None = None) -> Domain:
    ranges = {**(more or {}), **notation.ranges(args.dim)}
    return Domain(ranges, [relation for text in args.where for relation in notation.conditions(text, ranges)])


def constants_of(args: Namespace) -> dict[str, Any]:
    given = notation.assignments("--constant", args.constant, "rate=16000")
    return {name: arrays.value(name, text) for name, text in given.items()}


def state_of(args: Namespace) -> dict[str, str]:
    return notation.assignments("--state", args.state, "h=h_next")


def declared_inputs(args: Namespace) -> list[TensorSpec]:
    """The inputs and the state of an ONNX model, found without importing any of its nodes."""
    graph = nox.load_onnx(args.model, shapes=_shapes_of(args), constants=constants_of(args), outputs=[])
    shapes = [tuple(map(graph.dims.declared, x.written_shape)) for x in graph.inputs]
    return [TensorSpec(x.name, shape, x.dtype, x.device) for x, shape in zip(graph.inputs, shapes)]


def dim_names(specs: Sequence[TensorSpec]) -> list[str]:
    return list(dict.fromkeys(sym.name for spec in specs for dim in spec.dims for sym in S.ordered(S.symbols(dim))))


def option(name: str, value: Any) -> str:
    """An option to paste into a shell."""
    return f"--{name.replace('_', '-')}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"


def default_output(model: str) -> str:
    return model if is_artifact(model) else f"{Path(model).stem}.nox"


def import_graph(args: Namespace, domain: Domain, outputs: Sequence[str] | None = None) -> Graph:
    return nox.load_onnx(
        args.model,
        getattr(args, "device", None) or "cpu",
        domain,
        shapes=_shapes_of(args),
        constants=constants_of(args),
        state=state_of(args),
        outputs=outputs or args.keep or None,
        max_data_dim=args.max_data_dim,
    )


def bounded_graph(args: Namespace, domain: Domain) -> Graph:
    """The graph, if the domain bounds all of its dims. That is checked before the slow part."""
    dims = dim_names(declared_inputs(args))
    unbounded = [name for name in dims if name not in domain]
    if unbounded and all(name in dims for name in domain.ranges):  # the importer reports a misspelt name
        options = " ".join(option("dim", f"{name}=1:128") for name in unbounded)
        raise DomainError(f"the dims {unbounded} have no bound; give each its range, as in {options}")
    return import_graph(args, domain)


def quantised(args: Namespace, graph: Graph) -> Graph:
    """The graph as `--quantize` asks for it."""
    if args.quantize is None:
        if given := given_options(args, QUANTISING_OPTIONS):
            raise InputError(f"{given} can apply only with --quantize; add it, as in --quantize static-int8")
        return graph
    from nox.compiler.interface import signature_of
    from nox.graph.freeze import freeze
    from nox.quantisation.schemes import scheme_of

    if scheme_of(args.quantize).activations == "static" and not args.calibration:
        raise InputError(f"--quantize {args.quantize} needs real inputs; give them with --calibration FILE.npz")
    signature = signature_of(freeze(graph))
    samples = [sample for path in args.calibration for sample in arrays.samples(path, signature)]
    return nox.quantize(
        graph, args.quantize, samples if args.calibration else None, group_size=args.group_size, skip=args.skip
    )


def architectures(args: Namespace) -> list[str] | None:
    return [name.strip() for text in args.arch for name in text.split(",")] or None


def compile_graph(args: Namespace, graph: Graph) -> Module:
    return nox.compile(
        graph,
        backend=args.backend or "auto",
        arch=architectures(args),
        gears=[notation.point("--gear", text) for text in args.gear],
        threads=args.threads,
        dtype=args.dtype,
        tf32=args.tf32,
    )


def load_artifact(args: Namespace, path: str, ignored: Sequence[str] = (*IMPORT_OPTIONS, *COMPILE_OPTIONS)) -> Module:
    """The module, even if this machine cannot run it. Options that would have no effect are refused."""
    if is_generator(path):
        raise InputError(f"{path!r} is a generator of text; run it with `noxc generate {shlex.quote(path)}`")
    module = open_artifact(
        path, getattr(args, "device", None), getattr(args, "threads", None), getattr(args, "rebuild", False)
    )
    refuse_options(args, path, ignored)
    return module


def refuse_options(args: Namespace, path: str, options: Sequence[str]) -> None:
    if given := given_options(args, options):
        raise InputError(f"{path!r} is already compiled, so {given} cannot apply; give the .onnx file")


def open_module(args: Namespace, more_dims: Mapping[str, Any] | None = None) -> Module:
    """Loads MODEL or compiles it."""
    return open_with_graph(args, more_dims)[0]


def open_with_graph(args: Namespace, more_dims: Mapping[str, Any] | None = None) -> tuple[Module, Graph | None]:
    if is_artifact(args.model):
        module = load_artifact(args, args.model)
        if module.plan.ranks > 1:
            raise InputError(
                f"{args.model!r} is split among {module.plan.ranks} ranks, and noxc is one process; compile the model "
                "without a mesh, or call nox.load(path, mesh=mesh) in a script that torchrun starts"
            )
        return module, None
    if args.rebuild:
        raise InputError(f"--rebuild applies to the folder of an artifact, but {args.model!r} is none")
    graph = quantised(args, bounded_graph(args, domain_of(args, more_dims)))
    return compile_graph(args, graph), graph


def given_options(args: Namespace, options: Sequence[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in options if getattr(args, name, None))


def _shapes_of(args: Namespace) -> dict[str, Any]:
    given = notation.assignments("--shape", args.shape, "x=batch,576")
    return {name: notation.shape(text) for name, text in given.items()}
