"""`noxc`, the command line. Only the command that is chosen is imported, so `--help` does not wait for torch."""

from __future__ import annotations

import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from nox.cli.outcome import FAILED, INTERRUPTED, MISTAKE, Outcome, printable, with_hints
from nox.cli.parser import make_parser
from nox.errors import NoxError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = make_parser().parse_args(argv)
    module, function = args.command.split(":")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            outcome: Outcome = getattr(importlib.import_module(f"nox.cli.{module}"), function)(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (NoxError, OSError) as error:
        _print(f"noxc: error: {with_hints(str(error))}", sys.stderr)
        if args.json:
            _print(json.dumps({"error": str(error), "kind": type(error).__name__}), sys.stdout)
        return MISTAKE
    if args.json or outcome.lines:
        _print(json.dumps(outcome.facts, indent=2) if args.json else "\n".join(outcome.lines), sys.stdout)
    return 0 if outcome.ok else FAILED


def _show_warning(message: Any, *where: Any, **more: Any) -> None:
    _print(f"noxc: warning: {message}", sys.stderr)


def _print(text: str, stream: Any) -> None:
    """Names come from the model, so they may hold characters that the terminal lacks."""
    encoding = stream.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
