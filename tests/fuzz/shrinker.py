"""Makes a failing case small, by keeping every simplification under which it still fails in the same way."""

import re
import time
from dataclasses import replace

from tests.fuzz.case import Block, Branch, Let, Loop, Unfit, variables


def shrink(case, message, failure, seconds=20):
    """`failure(case)` is a message or None. Returns the smallest case found, and its message."""
    deadline, tried = time.monotonic() + seconds, {str(case)}
    while True:
        for candidate in map(_without_dead_code, _simpler(case, message)):
            if time.monotonic() > deadline:
                return case, message
            if str(candidate) in tried:
                continue
            tried.add(str(candidate))
            try:
                found = failure(candidate)
            except Unfit:
                continue
            if found and kind(found) == kind(message):
                case, message = candidate, found
                break
        else:
            return case, message


def kind(message):
    """A mismatch, a crash, a hang, or an error's type with the op that it names."""
    return re.match(r"[^:]*(: \w+(?=:))?", message)[0]


def _simpler(case, message):
    def giving(*results):
        return replace(case, body=replace(case.body, results=results))

    results = case.body.results
    yield from (giving(name) for name in variables(message)[:1] if name in results)
    if differentiated := re.match(r"mismatch: d+ (\w+)", message):
        users = [name for name in results if re.search(rf"\b{differentiated[1]}\b", _text(giving(name).body))]
        yield from (giving(*part) for part in (*zip(users), users) if part)
    if len(results) > 1:
        yield from (giving(*part) for part in (results[: len(results) // 2], results[len(results) // 2 :]))
        yield from (giving(*results[:i], *results[i + 1 :]) for i in range(len(results)))
    if wish := case.gradients:
        named = tuple(name for name in wish.intermediates if name in variables(message)[:1])
        for change in ({"intermediates": named}, {"order": 1}, {"pressure": 0}, {"shows_results": False}):
            yield replace(case, gradients=replace(wish, **change))
    yield replace(case, options={}, joint_limit=None)
    yield from (replace(case, options={name: value}) for name, value in case.options.items())
    yield from (giving(name) for statement in case.body.statements for name in statement.names)
    yield from (replace(case, body=body) for body in _simpler_blocks(case.body, _dtypes(case)))
    yield from (replace(case, points=(point,)) for point in case.points)


def _text(block):
    return "\n".join(_pruned(block).lines())


def _simpler_blocks(block, dtypes):
    for i, statement in enumerate(block.statements):
        for statements in _replacements(statement, dtypes):
            yield replace(block, statements=(*block.statements[:i], *statements, *block.statements[i + 1 :]))


def _replacements(statement, dtypes):
    if any("set_state" in line for line in statement.lines()):
        yield []
    if isinstance(statement, Let):
        operands = [name for name in variables(statement.text) if dtypes.get(name) == statement.dtype]
        yield from ([replace(statement, text=name, nature="plain")] for name in operands)
    elif isinstance(statement, Branch):
        for role in ("then", "otherwise"):
            block = getattr(statement, role)
            if all(name in dtypes for name in block.results):
                aliases = [Let(new, old, dtypes[old]) for new, old in zip(statement.names, block.results)]
                yield [*block.statements, *aliases]
            yield from ([replace(statement, **{role: each})] for each in _simpler_blocks(block, dtypes))
    else:
        yield from ([replace(statement, body=each)] for each in _simpler_blocks(statement.body, dtypes))


def _dtypes(case):
    found = {each.name: each.dtype for each in case.inputs}
    pending = list(case.body.statements)
    while pending:
        statement = pending.pop()
        if isinstance(statement, Let):
            found[statement.name] = statement.dtype
        pending += [
            inner for block in vars(statement).values() if isinstance(block, Block) for inner in block.statements
        ]
    return found


def _without_dead_code(case):
    body = _pruned(case.body)
    used = {"v0", "v1", "v2", *re.findall(r"\w+", _text(body))}
    return replace(case, body=body, inputs=tuple(x for x in case.inputs if x.name in used))


def _pruned(block):
    live, kept = set(block.results), []
    for statement in reversed(block.statements):
        if isinstance(statement, Branch):
            statement = replace(statement, then=_pruned(statement.then), otherwise=_pruned(statement.otherwise))
        elif isinstance(statement, Loop):
            statement = replace(statement, body=_pruned(statement.body))
        text = "\n".join(statement.lines())
        if live.intersection(statement.names) or "set_state" in text:
            kept.append(statement)
            live.update(variables(text))
    return Block(tuple(reversed(kept)), block.results)
