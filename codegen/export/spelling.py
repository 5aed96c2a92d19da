"""How an export writes text, lists and failures in C."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from nox.utils.named import one_line

_COLUMNS = 108  # which leaves room for the indentation
_PLAIN = re.compile(r'[^ -~]|["\\?]')


def literal(text: str) -> str:
    """A string of UTF-8. Octal escapes, unlike hexadecimal ones, end after three digits."""
    escaped = _PLAIN.sub(lambda found: "".join(f"\\{x:03o}" for x in found[0].encode(errors="replace")), text)
    return f'"{escaped}"'


def commented(text: str) -> str:
    """Text within a block comment."""
    return one_line(text, 200).replace("*/", "* /").replace("/*", "/ *")


def plain(text: object) -> str:
    """Text within a message's format, in which `{}` stands for a value."""
    return re.sub("[{}]", r"\g<0>\g<0>", str(text))


def integers(items: Iterable[str]) -> str:
    return f"(const int64_t[]){{{', '.join(items) or 0}}}"


def wrapped(statement: str) -> list[str]:
    """Breaks a line at its spaces, but never within a string."""
    unbroken = re.sub(r'"[^"]*"', lambda found: found[0].replace(" ", "\0"), statement)
    options = {"break_long_words": False, "break_on_hyphens": False}
    lines = textwrap.wrap(unbroken, _COLUMNS, subsequent_indent="    ", **options)  # type: ignore[arg-type]
    return [line.replace("\0", " ") for line in lines]


def failure(status: str, message: str, values: Sequence[str] = ()) -> list[str]:
    """The statement that returns an error. Each `{}` of the message takes one of the values."""
    pieces = textwrap.wrap(message, 80, drop_whitespace=False, replace_whitespace=False, expand_tabs=False)
    return wrapped(f"return fail(self, {status}, {' '.join(map(literal, pieces or ['']))}, {integers(values)});")


def block(head: str, body: Sequence[str]) -> list[str]:
    return [*wrapped(f"{head} {{".lstrip()), *(f"    {line}" if line else line for line in body), "}"]
