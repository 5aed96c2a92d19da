"""`noxc`, the command line. Only the command that is chosen is imported, so `--help` does not wait for torch."""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from nox.cli.outcome import FAILED, INTERRUPTED, MISTAKE, Outcome
from nox.cli.parser import make_parser
from nox.errors import NoxError

_OPTIONS = {
    r"\bdomain\b": "--dim NAME=LOW:HIGH gives the domain",
    r"\bshapes=": "--shape INPUT=DIM,DIM gives shapes=",
    r"\bconstants=": "--constant INPUT=VALUE gives constants=",
    r"\boutputs=": "--keep VALUE gives outputs=",
    r"\bmax_data_dim\b": "--max-data-dim N gives max_data_dim",
    r"\brebuild=": "--rebuild gives rebuild=True",
    r"\barch=": "--arch gives arch=",
}
"""The library's messages name Python arguments as the way out."""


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
        _print(f"noxc: error: {_with_hints(str(error))}", sys.stderr)
        if args.json:
            _print(json.dumps({"error": str(error), "kind": type(error).__name__}), sys.stdout)
        return MISTAKE
    _print(json.dumps(outcome.facts, indent=2) if args.json else "\n".join(outcome.lines), sys.stdout)
    return 0 if outcome.ok else FAILED


def _with_hints(message: str) -> str:
    if "--" in message:  # it already speaks of options
        return message
    hints = (hint for pattern, hint in _OPTIONS.items() if re.search(pattern, message))
    return message + "".join(f"\n  (here, {hint})" for hint in hints)


def _show_warning(message: Any, *where: Any, **more: Any) -> None:
    _print(f"noxc: warning: {message}", sys.stderr)


def _print(text: str, stream: Any) -> None:
    """Names come from the model, so they may hold control characters, or ones that the terminal lacks."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    try:
        print(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
