"""Transcribes sound of any length."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING, Any

import torch

from nox.cli.generate.model import Model
from nox.cli.generate.output import Meter, Printer
from nox.errors import DomainError, InputError, ModelError
from nox.generation import Generator

if TYPE_CHECKING:
    from nox.cli.generate.sound import Samples

_WINDOWS_AT_ONCE = 20  # the spectrogram of an hour would take more than a gigabyte to compute
_PROMPT_TOKENS = 4  # the start, the language, the task, and whether to give timestamps


def run(model: Model, args: Namespace, settings: dict[str, Any]) -> None:
    if args.audio is None and args.save:
        model.generator()
        return
    if args.audio is None:
        raise InputError(f"{args.model!r} reads speech; give it a sound file with --audio FILE")
    if model.feature_extractor is None:
        raise ModelError(f"{args.model!r} has no feature extractor; save its processor in the model's folder")
    from nox.cli.generate import sound

    settings = settings | _task(model, args) | _length(model, args)
    samples = sound.read(args.audio, rate := model.feature_extractor.sampling_rate)
    generator, start = model.generator(), time.perf_counter()
    printer = Printer(model.tokenizer, strips=True)
    meter = Meter(_Segments(printer, getattr(model.generation_config, "no_timestamps_token_id", None)))
    try:
        _transcribe(generator, samples, settings | {"streamer": meter})
    except DomainError as error:
        if not hasattr(error, "sequences"):
            raise
        raise DomainError(
            f"the context of {model.context} tokens is full, and the text of a window has not ended; "
            f"give fewer --max-new-tokens{model.or_more_context()}"
        ) from None
    finally:
        printer.end()
    print(
        f"audio: {len(samples) / rate:.1f} s in {time.perf_counter() - start:.1f} s; {meter.decoding}", file=sys.stderr
    )


def _task(model: Model, args: Namespace) -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    config = model.generation_config
    given = {name: value.lower() for name in ("language", "task") if (value := getattr(args, name)) is not None}
    if not getattr(config, "is_multilingual", True) or not hasattr(config, "lang_to_id"):
        if given:
            raise InputError(f"{args.model!r} has one language and one task; leave out --language and --task")
    elif (language := given.get("language")) is not None:
        codes = sorted(token.strip("<|>") for token in config.lang_to_id)
        if TO_LANGUAGE_CODE.get(language, language) not in codes:
            raise InputError(f"the model knows no language {args.language!r}; give one of {', '.join(codes)}")
    return given


def _length(model: Model, args: Namespace) -> dict[str, int]:
    """Whisper refuses more new tokens than fit, and without a limit transformers gives 20."""
    if args.max_new_tokens is not None and _PROMPT_TOKENS + args.max_new_tokens <= model.context:
        return {"max_new_tokens": args.max_new_tokens}
    return {"max_length": model.context}


def _transcribe(generator: Generator, samples: Samples, settings: dict[str, Any]) -> None:
    """With timestamps, the model's own `generate` starts each window where its last whole sentence ended."""
    extractor = generator.feature_extractor
    window, hop = extractor.n_samples, extractor.hop_length
    has_timestamps = hasattr(generator.generation_config, "no_timestamps_token_id")

    def features(part: Samples, **options: Any) -> torch.Tensor:
        return torch.as_tensor(extractor(part, sampling_rate=extractor.sampling_rate, **options).input_features)

    def pause_before_the_edge(progress: torch.Tensor) -> None:
        done, total = progress[0].tolist()
        if (total - done) * hop < window:
            raise _Pause(done * hop)

    if len(samples) < window + hop or not has_timestamps:
        for start in range(0, max(len(samples) - hop + 1, 1), window):
            generator.generate(features(samples[start : start + window]), **settings)
        return
    while len(samples) >= hop:
        part = samples[: _WINDOWS_AT_ONCE * window]
        monitor = pause_before_the_edge if len(part) < len(samples) else None
        whole = features(part, truncation=False, padding="longest") if len(part) > window else features(part)
        try:
            generator.generate(whole, return_timestamps=True, monitor_progress=monitor, **settings)
            samples = samples[len(part) :]
        except _Pause as pause:
            samples = samples[pause.args[0] :]


class _Pause(Exception):
    """The next window would run past the part of the sound that the model was given. It starts at this sample."""


class _Segments:
    """A streamer that hands on a window's text as far as the model keeps it.

    Two timestamps in a row close a segment. Text that the window's edge cut off after that comes again in the next one.
    """

    def __init__(self, printer: Printer, last_text_token: int | None) -> None:
        self._printer, self._last_text_token = printer, last_text_token or sys.maxsize
        self._pending: list[int] = []
        self._has_closed_one = False

    def put(self, tokens: torch.Tensor) -> None:
        if (token := int(tokens)) != self._printer.tokenizer.eos_token_id:
            self._pending.append(token)
        if self._ending() == [True, True]:
            self._flush()
            self._has_closed_one = True

    def end(self) -> None:
        if not self._has_closed_one or self._ending() == [False, True]:
            self._flush()
        self._pending, self._has_closed_one = [], False

    def _ending(self) -> list[bool]:
        """Which of the last two tokens are timestamps."""
        return [token > self._last_text_token for token in self._pending[-2:]]

    def _flush(self) -> None:
        for token in self._pending:
            if token <= self._last_text_token:
                self._printer.put(torch.tensor([token]))
        self._pending = []
