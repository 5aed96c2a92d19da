"""The text goes to standard output as it comes, and all else to standard error."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
from transformers import TextStreamer

from nox.cli.outcome import printable
from nox.utils.named import counted


def note(message: str) -> None:
    print(f"noxc: {printable(message)}", file=sys.stderr, flush=True)


class Printer(TextStreamer):  # type: ignore[misc]
    """Prints tokens as text, whole characters at a time."""

    def __init__(self, tokenizer: Any, strips: bool) -> None:
        """`strips` drops the white space at the start."""
        # Cleaning up would change text that is already printed.
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.text, self._strips = "", strips

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._strips and not self.text:
            text = text.lstrip()
        self.text += text
        if stream_end and not self.text.endswith("\n"):
            text += "\n"
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class Meter:
    """A streamer that times the tokens and hands them on. Each prompt comes first, and is left out."""

    def __init__(self, receiver: Any) -> None:
        self.tokens: list[int] = []
        self.first_token_s = 0.0
        self._receiver, self._start = receiver, time.perf_counter()
        self._seen = 0  # calls since the last end
        self._steps, self._steps_s, self._last = 0, 0.0, 0.0

    def put(self, tokens: torch.Tensor) -> None:
        now, self._seen = time.perf_counter(), self._seen + 1
        if self._seen == 1:
            return
        if not self.tokens:
            self.first_token_s = now - self._start
        elif self._seen > 2:  # the first token after a prompt has waited for it
            self._steps, self._steps_s = self._steps + 1, self._steps_s + now - self._last
        self._last = now
        self.tokens += tokens.tolist()
        self._receiver.put(tokens)

    def end(self) -> None:
        self._seen = 0
        self._receiver.end()

    @property
    def decoding(self) -> str:
        rate = f", {self._steps / self._steps_s:.1f} tokens/s" if self._steps else ""
        return f"decoding: {counted(len(self.tokens), 'token')}{rate}"
