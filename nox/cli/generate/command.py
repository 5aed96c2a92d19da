"""Checks all that it can, then compiles or loads the model, and then runs it."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import huggingface_hub.utils as hub
import transformers

from nox.cli.generate import speech, text
from nox.cli.generate.model import Model
from nox.cli.outcome import Outcome
from nox.errors import InputError, UnsupportedError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_FOR_TEXT = {"prompt": "PROMPT", "system": "--system", "raw": "--raw"}
_FOR_SPEECH = {"audio": "--audio", "language": "--language", "task": "--task"}


def generate(args: Namespace) -> Outcome:
    try:
        with quiet_libraries():
            model = Model(args)
            if model.main_input_name == "input_ids":
                _refuse(args, _FOR_SPEECH, "reads text", "give a speech model, such as openai/whisper-tiny")
                text.run(model, args, _settings(args, model))
            elif model.main_input_name == "input_features":
                _refuse(args, _FOR_TEXT, "reads speech", "give only --audio FILE")
                speech.run(model, args, _settings(args, model))
            else:
                raise UnsupportedError(
                    f"{args.model!r} reads {model.main_input_name}, but this command gives a model text or a "
                    "spectrogram; use nox.generation from Python"
                )
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return Outcome({}, [])


def _refuse(args: Namespace, options: dict[str, str], reason: str, way_out: str) -> None:
    if given := [spelt for name, spelt in options.items() if getattr(args, name) not in (None, False)]:
        raise InputError(f"{args.model!r} {reason}, so {', '.join(given)} cannot apply; {way_out}")


def _settings(args: Namespace, model: Model) -> dict[str, Any]:
    """Those of `generate`, for one sequence of tokens."""
    if args.repetition_penalty == 0:
        raise InputError("--repetition-penalty must be above 0; 1 is no penalty")
    settings: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    sampling = {name: getattr(args, name) for name in _SAMPLING if getattr(args, name) is not None}
    if args.temperature == 0:
        settings["do_sample"] = False
    elif sampling:  # Whisper samples only if it is given a temperature
        settings |= {"do_sample": True, "temperature": model.generation_config.temperature or 1.0, **sampling}
    if args.repetition_penalty:
        settings["repetition_penalty"] = args.repetition_penalty
    if (beams := model.generation_config.num_beams or 1) > 1:
        instead = "samples" if settings.get("do_sample", model.generation_config.do_sample) else "decodes greedily"
        model.notes.append(f"the model asks for beam search with {beams} beams, which nox lacks; it {instead}")
    return settings


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """They advise a programmer. Their errors stay, and so does a download's progress on a terminal."""
    logging: Any = transformers.logging
    with contextlib.ExitStack() as stack:
        if "TRANSFORMERS_VERBOSITY" not in os.environ:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module="transformers|huggingface_hub")
            for library in (logging, hub.logging):
                stack.callback(library.set_verbosity, library.get_verbosity())
                library.set_verbosity_error()
            if logging.is_progress_bar_enabled():
                stack.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
                if sys.stderr.isatty():
                    hub.enable_progress_bars()  # type: ignore[attr-defined]
        yield
