"""Takes the constants that nothing reads out of a kernel, so that a template may declare all that fused code might."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# A whole line that declares constants, whose values hold no assignment and take no address.
_CONSTANTS = re.compile(r"( *(?:static )?(?:const \w+|\w+(?= \*const)) )(.*);( */\*.*\*/)?")
_DECLARATOR = re.compile(r"(?:\*const (?:restrict )?)?(\w+)(?:\[\d*\])?(?: NOX_ALIGNED)? = (.*)")
_EFFECT = re.compile(r"[^=!<>]=[^=]|\+\+|--|[(,] ?&\w")
_TOKEN = re.compile(r"[{}]|(?<![\w.])(?<!->)[A-Za-z_]\w*")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_DESIGNATOR = re.compile(r"(?<=[{ ])\.\w+ = ")


@dataclass(eq=False)
class _Constant:
    name: str
    text: str
    reads: list[_Constant | str] = field(default_factory=list)  # a name stands for what is no constant


def without_unused(text: str) -> tuple[list[str], set[str]]:
    """The lines that are left, and the names in them that are not those of constants.

    A declaration of any other form is not seen, so its uses count for a constant that it hides. That only keeps more.
    """
    scopes: list[dict[str, _Constant]] = [{}]

    def reads(code: str) -> list[_Constant | str]:
        found: list[_Constant | str] = []
        for token in _TOKEN.findall(code):
            if token == "{":
                scopes.append({})
            elif token == "}":
                scopes.pop()
            else:
                found.append(next((scope[token] for scope in reversed(scopes) if token in scope), token))
        return found

    lines = text.split("\n")
    codes = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text).split("\n")
    declared, pending = [_constants(line) if code.strip() else [] for line, code in zip(lines, codes)], []
    for code, constants in zip(codes, declared):
        if not constants:
            pending += reads(code)
        for constant in constants:
            constant.reads = reads(constant.text.partition(" = ")[2])
            scopes[-1][constant.name] = constant
    used: set[_Constant | str] = set()
    while pending:
        if (each := pending.pop()) not in used:
            used.add(each)
            pending += each.reads if isinstance(each, _Constant) else []

    left = []
    for line, constants in zip(lines, declared):
        if not constants:
            left.append(line)
        elif kept := [each.text for each in constants if each in used]:
            left.append(line.replace(", ".join(each.text for each in constants), ", ".join(kept)))
    return left, {each for each in used if isinstance(each, str)}


def _constants(line: str) -> list[_Constant]:
    """What the line declares, if it does nothing else."""
    if not (whole := _CONSTANTS.fullmatch(line)) or ";" in whole[2]:
        return []
    parts, depth = [""], 0
    for piece in whole[2].split(", "):
        parts[-1] += piece
        depth += sum(map(piece.count, "([{")) - sum(map(piece.count, ")]}"))
        if depth:
            parts[-1] += ", "
        else:
            parts.append("")
    found = [_DECLARATOR.fullmatch(part) for part in parts[:-1]]
    if depth or not all(each and not _EFFECT.search(_DESIGNATOR.sub("", each[2])) for each in found):
        return []
    return [_Constant(each[1], each[0]) for each in found if each]
