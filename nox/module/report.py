"""`module.report`: one HTML page that links each node to its kernels, their source, its buffers and its time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import nox
from nox.codegen.render import render
from nox.errors import InputError
from nox.memory.plan import Plan, PlannedBuffer
from nox.runtime.compiled import Compiled
from nox.runtime.formats import Sites
from nox.runtime.profile import Profile
from nox.runtime.program import Call, Dispatch, Program, is_launch
from nox.utils.units import human


@dataclass(eq=False)
class _Item:
    """A node, a kernel or a buffer. Anchors are numbered, so a model's names are only ever text."""

    anchor: str
    name: str
    nodes: list[_Item] = field(default_factory=list)
    kernels: list[_Item] = field(default_factory=list)
    buffers: list[_Item] = field(default_factory=list)
    seconds: float = 0.0
    launches: int = 0
    bytes: int = 0
    operations: int = 0
    source: str = ""  # of a kernel; a library call has none
    planned: PlannedBuffer | None = None


def write_report(compiled: Compiled, profile: Profile | None, path: str | os.PathLike[str]) -> Path:
    executable, plan = compiled.executable, compiled.plan
    sharding, launches = executable.sharding, _launches(compiled.program)
    signature = sharding.whole(executable.signature) if sharding else executable.signature
    covers = launches or [(part.name, part.ops) for part in compiled.kernels]
    nodes = _numbered("node", (name for _, ops in covers for name in ops))
    kernels = _numbered("kernel", (name for name, _ in covers))
    for node, kernel in dict.fromkeys((nodes[op], kernels[name]) for name, ops in covers for op in ops):
        node.kernels.append(kernel)
        kernel.nodes.append(node)
    for info in compiled.kernels:
        kernels[info.name].source = info.source
    for timed in profile.kernels if profile else ():
        for item in (kernels[timed.name], *(nodes[name] for name in timed.ops)):
            item.seconds += timed.seconds
            item.launches += timed.launches
            item.bytes += timed.bytes
            item.operations += timed.operations
    buffers = [_Item(f"buffer{i}", planned.name, planned=planned) for i, planned in enumerate(plan.buffers)]
    for buffer, planned in zip(buffers, plan.buffers):
        if owner := _owner(planned, nodes, launches):
            owner.buffers.append(buffer)
            buffer.nodes.append(owner)

    page = render(
        "templates/report.html.j2",
        title=compiled.name,
        version=nox.__version__,
        facts=signature.facts(),
        plan=plan,
        sharding=sharding,
        node_of=nodes,
        pictures={device: _picture(plan, device, buffers) for device, size in plan.arena_bytes.items() if size},
        nodes=list(nodes.values()),
        kernels=sorted(kernels.values(), key=lambda kernel: -kernel.seconds),
        buffers=buffers,
        seconds=profile and max(profile.seconds, 1e-9),
        source=executable.source,
        human=human,
    )
    try:
        (target := Path(path)).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write the report to {str(path)!r}: {error.strerror}; name another file") from None
    return target


def _launches(program: Program | Sites | None) -> list[tuple[str, tuple[str, ...]]]:
    """The name and the nodes of each, in the order of the program."""
    if isinstance(program, Sites):
        return [(launch.name, launch.ops) for each in program.statements for launch in each.launches]
    steps = (step for step in (program.steps() if program else ()) if isinstance(step, Dispatch | Call))
    return [(step.name, step.origin) for step in steps if is_launch(step)]


def _numbered(kind: str, names: Iterable[str]) -> dict[str, _Item]:
    return {name: _Item(f"{kind}{i}", name) for i, name in enumerate(dict.fromkeys(names))}


def _owner(
    buffer: PlannedBuffer, nodes: Mapping[str, _Item], launches: Sequence[tuple[str, Sequence[str]]]
) -> _Item | None:
    """A buffer has its node's name, with a number behind it if that was taken. Where both are nodes, its step tells."""
    candidates = [name for name in (buffer.name, re.sub(r"_\d+$", "", buffer.name)) if name in nodes]
    writers = [name for _, ops in launches[buffer.first_step : buffer.first_step + 1] for name in ops]
    return next((nodes[name] for name in sorted(candidates, key=lambda name: name not in writers)), None)


def _picture(plan: Plan, device: str, buffers: Sequence[_Item]) -> str:
    """The plan's picture, whose groups are its buffers in order, with each linked to its row."""
    anchors = (item.anchor for item, planned in zip(buffers, plan.buffers) if planned.device == device)
    return re.sub(r"<g>.*?</g>", lambda group: f'<a href="#{next(anchors)}">{group[0]}</a>', plan.svg(device))
