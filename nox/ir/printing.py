"""The three IRs as text, for logs and for people who debug the compiler."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from nox.ir import scalar as K
from nox.ir.graph import Function, Operation, Region, Value
from nox.ir.kernel import Kernel, extent
from nox.runtime import program as P
from nox.utils.named import Namer


def print_function(function: Function) -> str:
    names: dict[Value, str] = {}
    namer = Namer()

    def name(value: Value) -> str:
        if value.contents is not None:
            return str(list(value.contents) if value.rank else value.contents[0])
        if value.constant is not None and value.type.numel == 1 and not value.constant.is_meta:
            return f"{value.constant.item():g}"
        if value not in names:
            names[value] = ("$" if value.is_literal else "%") + namer.identifier(value.name)
        return names[value]

    def typed(values: Sequence[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    def lines(region: Region, title: str) -> Iterator[str]:
        yield f"{title}({typed(region.params)}):"
        for node in region.nodes:
            operands = ", ".join([*map(name, node.inputs), *_attributes(node.op)])
            yield f"    {typed(node.outputs)}{' = ' if node.outputs else ''}{type(node.op).__name__}({operands})"
            for inner in node.op.regions:
                yield from (f"        {line}" for line in lines(inner, "region"))
        yield f"    return {', '.join(map(name, region.results))}"

    return "\n".join(lines(function.body, function.name))


def print_kernel(kernel: Kernel) -> str:
    ranges = [", ".join(f"{axis} < {extent(axis)}" for axis in axes) for axes in (kernel.rows, kernel.columns)]
    lines = [f"rows({ranges[0]}) columns({ranges[1]}){f' by {kernel.template.op}' if kernel.template else ''}:"]
    names = {scalar: f"v{i}" for i, scalar in enumerate(kernel.scalars)}
    for scalar, name in names.items():
        own = [str(x) for x in list(vars(scalar).values())[1:] if not isinstance(x, tuple | K.Scalar)]
        parts = ", ".join([*own, *(names[operand] for operand in scalar.operands)])
        lines.append(f"    {name}: {scalar.dtype} = {type(scalar).__name__}({parts})")
    lines += [f"    {lookup.symbol} is {names[lookup.value]}" for lookup in kernel.lookups]
    for store in kernel.stores:
        guard = f" if {names[store.guard]}" if store.guard else ""
        lines.append(f"    slot{store.slot}[{store.offset}] {store.combine or ''}= {names[store.value]}{guard}")
    return "\n".join(lines)


def print_steps(steps: Sequence[P.Step]) -> str:
    lines = []
    for step in steps:
        if isinstance(step, P.Launch | P.Call):
            written, read = (", ".join(buffer.name for buffer in each(step)) for each in (P.writes, P.reads))
            lines.append(f"{written} = {step.label if isinstance(step, P.Launch) else step.name}({read})")
        else:
            lines.append(f"{type(step).__name__}({', '.join(map(str, (*P.binds(step), *P.dims_of(step))))})")
        inner = [print_kernel(step.kernel)] if isinstance(step, P.Launch) else map(print_steps, P.blocks(step))
        lines += filter(None, ["\nelse:\n".join(textwrap.indent(text, "    ") for text in inner)])
    return "\n".join(lines)


def _attributes(op: Operation) -> list[str]:
    fields = ((field.name, getattr(op, field.name)) for field in dataclasses.fields(op))
    return [f"{name}={value}" for name, value in fields if not isinstance(value, Region) and not callable(value)]
