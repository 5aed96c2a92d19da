"""Breaks the lines of generated Python that pass the last column. It changes nothing but the layout."""

from __future__ import annotations

import re
import textwrap

COLUMNS = 120
_TOKEN = re.compile(r"""f?'(?:[^'\\]|\\.)*'|f?"(?:[^"\\]|\\.)*"|\#.*|[^ '"#]+?(?=f?['"])|[^ '"#]+| +""")
_STATEMENT = re.compile(r"(if |elif |return |[\w., ]+ [-+*|&]?= )(.*?)(:?)")
_CALL = re.compile(r"((?:@|def |raise |for \w+ in |[\w., ]+ = )?[\w.]+\()(.*)(\):?)")
_PIECE = re.compile(r"\{\{|\}\}|\{[^}]*\}|\\U.{8}|\\u.{4}|\\x..|\\.|.")  # of a string, which is never cut
_LONGEST_STRING = 72


def wrapped(line: str) -> list[str]:
    """A statement, a comment or a one-line docstring, with its indentation."""
    text, indent = line.lstrip(" "), line[: len(line) - len(line.lstrip(" "))]
    if len(line) <= COLUMNS:
        return [line]
    if text.startswith(("#", '"""')):
        following = f"{indent}# " if text[0] == "#" else indent
        return textwrap.wrap(line, COLUMNS, subsequent_indent=following, break_long_words=text[0] == "#")
    *_, last = _TOKEN.findall(text)
    if last.startswith("#"):
        return [*wrapped(indent + last), *wrapped(line.removesuffix(last).rstrip())]
    if text.endswith(","):  # an item of a tuple, which is within brackets already
        first, *rest = _filled(_parts(text), f"{indent}    ")
        return [indent + first.lstrip(), *rest]
    if (call := _CALL.fullmatch(text)) and call[2] and len(indent + call[1]) <= COLUMNS and _is_balanced(call[2]):
        head, inside, tail = call.groups()
    elif statement := _STATEMENT.fullmatch(text):
        head, inside, tail = f"{statement[1]}(", statement[2], f"){statement[3]}"
    else:
        return [line]
    return [indent + head, *_filled(_parts(inside), f"{indent}    "), indent + tail]


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in "".join(token for token in _TOKEN.findall(text) if token[-1] not in "'\""):
        if (depth := depth + (character in "([") - (character in ")]")) < 0:
            return False
    return True


def _parts(text: str) -> list[list[str]]:
    """The arguments, each as the words between which a line may break. A long string is several words."""
    arguments, depth = [[""]], 0
    for token in _TOKEN.findall(text):
        if token.isspace():
            if depth == 0 and arguments[-1][-1].endswith(","):
                arguments.append([])
            arguments[-1].append("")
        elif token[-1] in "'\"":
            first, *others = _cut(token)
            arguments[-1][-1] += first
            arguments[-1] += others
        else:
            depth += sum(map(token.count, "([")) - sum(map(token.count, ")]"))
            arguments[-1][-1] += token
    return arguments


def _cut(literal: str) -> list[str]:
    opening, quote, parts = literal[: 1 + (literal[0] == "f")], literal[-1], [""]
    for piece in _PIECE.findall(literal[len(opening) : -1]):
        if len(parts[-1] + piece) > _LONGEST_STRING - 16 * parts[-1].endswith(" ") and parts[-1]:
            parts.append("")
        parts[-1] += piece
    return [literal] if len(literal) <= _LONGEST_STRING else [f"{opening}{part}{quote}" for part in parts]


def _filled(arguments: list[list[str]], indent: str) -> list[str]:
    """Breaks between arguments, and inside one only if it is too long for a line of its own."""
    rows: list[str] = []
    for words in arguments:
        for word in words if len(indent + " ".join(words)) > COLUMNS else [" ".join(words)]:
            if rows and len(f"{rows[-1]} {word}") <= COLUMNS:
                rows[-1] += f" {word}"
            else:
                rows.append(indent + word)
    return rows
