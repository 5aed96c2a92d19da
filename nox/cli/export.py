"""`noxc export`."""

from __future__ import annotations

import os
import shlex
import time
from argparse import Namespace
from pathlib import Path

from nox.cli import models
from nox.cli.outcome import Outcome
from nox.codegen.export.folder import WEIGHTS, export_of, require_place
from nox.errors import InputError


def export(args: Namespace) -> Outcome:
    start = time.perf_counter()
    require_place(args.output, args.name)
    if args.backend not in (None, "auto", "c") or args.device not in (None, "cpu"):
        raise InputError("an export is C for a CPU, so leave out --backend and --device; --arch names the processor")
    is_saved = models.is_saved(args.model)
    is_onnx = not is_saved and (os.path.isfile(args.model) or args.model.lower().endswith(".onnx"))
    if is_generator := models.is_generator(args.model) if is_saved else not is_onnx:
        from nox.cli.generate.export import generator_of  # it needs transformers

        generator_of(args, is_saved).export_c(args.output, args.name)
    else:
        if given := models.given_options(args, ("context", "set")):
            raise InputError(f"{given} can apply only to a generator of text, but {args.model!r} is none")
        models.open_module(args).export_c(args.output, args.name)
    folder, seconds = Path(args.output), time.perf_counter() - start
    files = sorted([WEIGHTS, *(each.name for each in folder.iterdir() if export_of(each) == args.name)])
    weight_bytes = (folder / WEIGHTS).stat().st_size
    facts = {"folder": args.output, "name": args.name, "is_generator": is_generator, "files": files}
    lines = [
        f"exported {args.model} to {args.output} in {seconds:.1f} s, with {weight_bytes:,} bytes of weights",
        f"build it with `make -C {shlex.quote(args.output)}`; {args.name}.h documents the API",
    ]
    return Outcome(facts | {"weight_bytes": weight_bytes, "seconds": seconds}, lines)
