"""Answers one prompt, or chats."""

from __future__ import annotations

import contextlib
import io
import sys
from argparse import Namespace
from typing import Any

import jinja2
import torch

from nox.cli.generate.model import Model
from nox.cli.generate.output import Meter, Printer, note
from nox.errors import DomainError, InputError
from nox.generation import Generator
from nox.utils.named import counted

_CLEAR, _EXIT = "/clear", "/exit"


def run(model: Model, args: Namespace, settings: dict[str, Any]) -> None:
    conversation = Conversation(model, args, settings)
    if args.prompt is None and sys.stdin and sys.stdin.isatty():
        conversation.encode("Hello")  # the template may refuse the system message, or the context have no room for it
        _chat(conversation, model.generator())
        return
    prompt = _standard_input() if args.prompt is None else args.prompt
    if prompt.strip():
        tokens = conversation.encode(prompt)
        conversation.answer(model.generator(), prompt, tokens)
    elif args.save and args.prompt is None:
        model.generator()
    else:
        raise InputError("the prompt is empty; give one after MODEL, or on standard input")


class Conversation:
    """Without a chat template, each prompt stands alone."""

    def __init__(self, model: Model, args: Namespace, settings: dict[str, Any]) -> None:
        self.is_chat = bool(model.tokenizer.chat_template) and not args.raw
        if args.system is not None and not self.is_chat:
            reason = "--raw leaves it out" if args.raw else f"{args.model!r} has none"
            raise InputError(f"--system needs a chat template, but {reason}; put the text in the prompt")
        self._model, self._limit = model, args.max_new_tokens or _default_limit(model)
        self._is_limit_given = args.max_new_tokens is not None
        self._settings = settings | {"max_new_tokens": self._limit}
        if model.generation_config.stop_strings:
            self._settings["tokenizer"] = model.tokenizer
        self._system = [] if args.system is None else [{"role": "system", "content": _valid(args.system, "--system")}]
        self.turns: list[dict[str, str]] = []
        self._cached: list[int] = []

    def encode(self, prompt: str) -> list[int]:
        """The tokens of the turns so far and of this one."""
        model, prompt = self._model, _valid(prompt, "the prompt")
        if self.is_chat:
            messages = [*self._system, *self.turns, {"role": "user", "content": prompt}]
            try:
                encoded = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
            except (jinja2.TemplateError, ValueError) as error:
                way_out = "leave out --system" if self._system else "pass --raw"
                raise InputError(f"the model's chat template fails ({error}); {way_out}") from None
        else:
            encoded = model.tokenizer(prompt)
        tokens: list[int] = encoded["input_ids"]
        if not tokens:
            raise InputError("the model's tokenizer makes no tokens of the prompt; give another")
        if len(tokens) > model.context:
            if self.turns:
                raise DomainError(f"the context of {model.context} tokens is full: the chat would have {len(tokens)}")
            raise DomainError(
                f"the prompt is too long: it has {len(tokens)} tokens, but the context is {model.context}; "
                f"shorten it{model.or_more_context()}"
            )
        return tokens

    def answer(self, generator: Generator, prompt: str, tokens: list[int]) -> None:
        """Prints the answer. What has come of it stays in the chat, however it ends."""
        model, ids = self._model, torch.tensor([tokens])
        has_encoder = model.config.is_encoder_decoder
        printer = Printer(model.tokenizer, strips=self.is_chat or has_encoder)
        meter, reused = Meter(printer), _shared_length(self._cached, tokens[:-1])
        try:
            generator.generate(ids, torch.ones_like(ids), streamer=meter, **self._settings)
        except DomainError as error:
            if not hasattr(error, "sequences"):
                raise
            raise DomainError(
                f"the context of {model.context} tokens is full, and the text has not ended; "
                f"give a shorter prompt or fewer --max-new-tokens{model.or_more_context()}"
            ) from None
        finally:
            if meter.tokens and self.is_chat:
                self.turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": printer.text}]
            self._cached = [] if has_encoder else tokens + meter.tokens[:-1]
        ends = model.generation_config.eos_token_id
        has_ended = meter.tokens[-1] in (ends if isinstance(ends, list) else [ends])
        if len(meter.tokens) == self._limit and not has_ended and not self._is_limit_given:
            note(f"stopped after {counted(self._limit, 'token')}; --max-new-tokens allows more")
        computed = counted(len(tokens) - reused, "token") + (f" after {reused} in the cache" if reused else "")
        rate = (len(tokens) - reused) / meter.first_token_s
        print(f"prompt: {computed}, {rate:.1f} tokens/s; {meter.decoding}", file=sys.stderr)


def _shared_length(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def _default_limit(model: Model) -> int:
    """A model that was not tuned to answer seldom ends by itself, and transformers' 20 tokens are too few."""
    config = model.generation_config
    if model.config.is_encoder_decoder:
        return int(config.max_new_tokens or max(min(config.max_length or model.context, model.context) - 1, 1))
    return int(config.max_new_tokens or max(model.context // 2, 1))


def _chat(conversation: Conversation, generator: Generator) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its editing and history)

    memory = f"{_CLEAR} starts a new chat" if conversation.is_chat else "each line is a prompt of its own"
    note(f"{memory}; Ctrl-C stops an answer, and Ctrl-D or {_EXIT} leaves")
    while (line := _next_line()) != _EXIT:
        if line == _CLEAR:
            conversation.turns.clear()
        elif line:
            try:
                conversation.answer(generator, line, conversation.encode(line))
            except KeyboardInterrupt:
                note("stopped")
            except (DomainError, InputError) as error:
                kept = f". The chat is kept as it stands, and {_CLEAR} starts a new one" if conversation.turns else ""
                note(f"error: {error}{kept}")


def _next_line() -> str:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        print("> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except UnicodeDecodeError:
        note(f"error: that line is not {sys.stdin.encoding} text; type it again")
        return ""
    except EOFError:
        print(file=sys.stderr)
        return _EXIT


def _standard_input() -> str:
    """Without the line ends at its end, which `echo` and editors add."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin.read().rstrip("\n") if sys.stdin else ""


def _valid(text: str, what: str) -> str:
    """Python keeps bytes that are no UTF-8 as surrogates, and UTF-16 is full of zeros."""
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise InputError(f"{what} is not UTF-8 text; convert it, for example with iconv")
    return text
