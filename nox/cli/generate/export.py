"""The generator that `noxc export` writes. All that can be is checked before it is compiled."""

from __future__ import annotations

import contextlib
import json
from argparse import Namespace
from typing import Any

import nox.generation
from nox.cli import models, notation
from nox.cli.generate import model
from nox.cli.generate.command import quiet_libraries
from nox.errors import InputError
from nox.generation import Generator
from nox.generation.export.defaults import require_exportable
from nox.generation.export.library import require_place

_FOR_ONNX = (*models.IMPORT_OPTIONS, *models.QUANTISING_OPTIONS, "gear", "tf32")


def generator_of(args: Namespace, is_saved: bool) -> Generator:
    require_place(args.output, args.name)
    if given := models.given_options(args, _FOR_ONNX):
        raise InputError(f"{given} can apply only to an .onnx file, but {args.model!r} is none")
    changes = notation.assignments("--set", args.set, "num_beams=1")
    with quiet_libraries():
        generator = _loaded(args) if is_saved else _compiled(args, changes)
    _change(generator.generation_config, changes)
    return generator


def _loaded(args: Namespace) -> Generator:
    if given := models.given_options(args, ("context", *models.COMPILE_OPTIONS)):
        raise InputError(f"{args.model!r} is already compiled, so {given} cannot apply; give the original model")
    return nox.generation.load(args.model, rebuild=args.rebuild)


def _compiled(args: Namespace, changes: dict[str, str]) -> Generator:
    if args.rebuild:
        raise InputError(f"--rebuild applies to the folder of an artifact, but {args.model!r} is none")
    model.check_compile_options(args)
    kind, config = model.identify(args.model)
    require_exportable(kind, _change(model.generation_config_of(args.model, config), changes))
    options = {"quantize": args.quantize, "arch": models.architectures(args), "dtype": args.dtype}
    return nox.generation.compile(args.model, context=args.context or model.CONTEXT, backend="c", **options)


def _change(config: Any, changes: dict[str, str]) -> Any:
    """A value is JSON, or else a word."""
    for name, text in changes.items():
        if name not in vars(config) and not (name in ("language", "task") and hasattr(config, "lang_to_id")):
            raise InputError(f"--set is given {name!r}, which is no entry of the model's generation config")
        value: Any = text
        with contextlib.suppress(ValueError):
            value = json.loads(text)
        setattr(config, name, value)
    return config
