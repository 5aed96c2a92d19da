"""What surrounds the body of every kernel: its parameters, its pointers, its names and the width of its indices.

The grid has one axis.
"""

from __future__ import annotations

import builtins
import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any

from nox import symbolic as S
from nox.codegen.host.wrapping import wrapped
from nox.codegen.render import indented, render
from nox.codegen.triton import spelling
from nox.codegen.triton.spec import Parameter, PrintedKernel, Settings, Variant
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.ir.kernel import Kernel, extent
from nox.runtime.program import Argument, Buffer, Launch
from nox.symbolic import Dim, Sym
from nox.symbolic.expr import polynomial, terms
from nox.symbolic.printer import COMPARISON, LOGIC, PRODUCT, SUM, Printer, Syntax
from nox.utils.named import Namer

MAX_PROGRAMS = 2**31 - 1
NARROW_LIMIT = 2**31 - 2**21  # leaves room for the lanes of a tile that lie past the end

Definition = tuple[str, str]
"""A variable and its value."""


def home(buffer: Buffer) -> str:
    """What a kernel must know about where a buffer lies."""
    return {"weight": "weights", "input": "tensor", "output": "tensor"}.get(buffer.kind, "arena")


class Frame:
    def __init__(self, launch: Launch, settings: Settings, reserved: Iterable[str] = ()) -> None:
        """`reserved` are the variables of a template."""
        self.launch, self.kernel, self.settings = launch, launch.kernel, settings
        self._namer = Namer([*vars(builtins), "tl", "nm", "triton", "arena", "weights", "violation", *reserved])
        self._names: dict[Any, str] = {}
        self.is_wide = not all(map(self._is_narrow, self._indices()))
        self.index_type = DataType.INT64 if self.is_wide else DataType.INT32
        syntax = Syntax(
            floor_div="nm.floor_div({0}, {1})",
            floor_mod="nm.floor_mod({0}, {1})",
            minimum="tl.minimum({0}, {1})",
            maximum="tl.maximum({0}, {1})",
            both=" & ",
            as_integer=f"tl.cast({{0}}, tl.{self.index_type})",
            bracket_comparisons=True,
        )
        self.dim = Printer(self.name, syntax)
        for sym in self.kernel.dims:
            self.name(sym)
        self.pointers = [self._pointer_name(slot) for slot in range(len(self.kernel.slots))]

    def around(self, kernel: Kernel) -> Frame:
        """The same names and pointers, for a part of the kernel that is printed over other axes."""
        part = copy.copy(self)
        part.kernel = kernel
        return part

    def name(self, sym: Sym) -> str:
        return self.variable(sym, sym.name)

    def variable(self, key: Any, stem: str) -> str:
        """The variable that holds `key`, which is named on first use."""
        if key not in self._names:
            self._names[key] = self._namer.identifier(stem)
        return self._names[key]

    def fresh(self, stem: str) -> str:
        return self._namer.identifier(stem)

    def alias(self, sym: Sym, name: str) -> Sym:
        """Says that a variable of a template holds `sym`."""
        self._names[sym] = name
        return sym

    def widened(self, value: str) -> str:
        """A 32-bit integer as an index."""
        return f"tl.cast({value}, tl.int64)" if self.is_wide else value

    def conditions(self, condition: Dim) -> list[str]:
        """Comparisons that all hold just where the condition does."""
        parts = factors(condition)
        return [self._comparison(part) for part in parts] if parts is not None else [self.dim.condition(condition)]

    def _comparison(self, atom: S.Atom) -> str:
        """Triton sees that a mask is even over 16 bytes only in the forms `lanes < limit` and `lanes >= limit`."""
        if not isinstance(atom, S.CallAtom) or atom.kind != "ge":
            return self.dim.condition(atom)
        moving = [(m, c) for m, c in terms(atom.args[0]) if any(sym.kind == "axis" for sym in S.symbols(*m))]
        if not moving:
            return self.dim.condition(atom)
        left, (_, step) = polynomial(moving), min(moving, key=lambda term: (len(term[0]), abs(term[1]), term[1]))
        if step > 0:
            return f"{self.dim(left, SUM)} >= {self.dim(left - atom.args[0], SUM)}"
        return f"{self.dim(-left, SUM)} < {self.dim(atom.args[0] - left + 1, SUM)}"

    def address(self, slot: int, offset: Dim | str) -> str:
        """Integers are summed before they meet the pointer, so that only one addition has 64 bits."""
        text = offset if isinstance(offset, str) else self.dim(offset, PRODUCT)
        return self.pointers[slot] if offset == 0 else f"{self.pointers[slot]} + {text}"

    def mask(self, slot: int, offset: Dim | str, conditions: Sequence[str]) -> str | None:
        """The mask of an access. Under `debug` it also checks the offset."""
        if not self.settings.debug:
            return conjunction(conditions) if conditions else None
        numel = self._numel_name(slot) + (" // 8" if self._is_scratch(slot) else "")
        position = offset if isinstance(offset, str) else self.dim(offset)
        return f"nm.checked({position}, {conjunction(conditions) or True}, {numel}, violation, {slot})"

    def finish(self, name: str, summary: str, body: Sequence[str], programs: Dim, variant: Variant) -> PrintedKernel:
        if S.bounds(programs)[1] > MAX_PROGRAMS and self.settings.domain.maximum(programs) > MAX_PROGRAMS:
            raise UnsupportedError(
                f"the kernel for {', '.join(self.launch.origin[:3])} would need {programs} programs, which may exceed "
                f"the {MAX_PROGRAMS} of a CUDA grid; narrow the domain"
            )
        casts = [(self.name(sym), self.widened(self.name(sym))) for sym in self.kernel.dims if self.is_wide]
        fetches, exit_ = self._from_table(programs)
        lines = defined([*self._pointer_definitions(), *fetches, *casts], [*exit_, *body])
        used = _mentioned(lines)
        parameters = tuple(each for each in self._parameters() if each.name in used)
        integers = [each.name for each in parameters if each.argument.role in ("dim", "capacity")]
        source = render(
            "templates/triton/kernel.py.j2",
            unspecialised=integers if self.settings.debug else [],
            signature=wrapped(f"def {name}({', '.join(each.name for each in parameters)}):"),
            body=[piece for line in indented([f'"""{summary}"""', *lines]) for piece in wrapped(line)],
        )
        return PrintedKernel(name, source.rstrip(), parameters, (programs,), variant.num_warps, variant.num_stages)

    def _from_table(self, programs: Dim) -> tuple[list[Definition], list[str]]:
        """The dims that lie in memory, and the lines by which a program that has nothing to do returns."""
        if (table := self.kernel.table) is None:
            return [], []
        fetches = []
        for place, sym in enumerate(table.symbols):
            value = f"tl.load({self.pointers[table.slot]} + {self.dim(table.first + place)}).to(tl.{self.index_type})"
            fetches.append((self.name(sym), f"tl.multiple_of({value}, 16)" if self._is_round(sym) else value))
        tests = [f"tl.load({self.pointers[table.slot]}) == 0"] if table.is_gated else []
        if not S.symbols(programs).isdisjoint(table.symbols):
            tests.append(f"tl.program_id(0) >= {self.dim(programs, SUM)}")
        test = tests[0] if len(tests) == 1 else " | ".join(f"({each})" for each in tests)
        return fetches, [f"if {test}:", "    return"] if tests else []

    def _is_round(self, sym: Sym) -> bool:
        return all(value % 16 == 0 for value in self.settings.domain.values.get(sym, [1]))

    def _parameters(self) -> tuple[Parameter, ...]:
        bases: dict[str, Parameter] = {}
        offsets, checks = [], []
        for slot, (buffer, pointer) in enumerate(zip(self.launch.buffers, self.pointers)):
            if home(buffer) == "tensor":
                element = spelling.signature_type(spelling.stored_type(buffer.dtype))
                bases[pointer] = Parameter(pointer, f"*{element}", 16, Argument("base", slot))
            else:
                bases.setdefault(home(buffer), Parameter(home(buffer), "*u8", 16, Argument("base", slot)))
                offsets.append(Parameter(self._offset_name(slot), "i64", 16, Argument("offset", slot)))
            checks.append(Parameter(self._numel_name(slot), "i64", 1, Argument("capacity", slot)))
        checks.append(Parameter("violation", "*i64", 16, Argument("violation")))
        dims = []
        for index, sym in enumerate(self.kernel.dims):
            if not (self.kernel.table and sym in self.kernel.table.symbols):
                kind = f"i{self.index_type.itemsize * 8}"
                dims.append(Parameter(self.name(sym), kind, 16 if self._is_round(sym) else 1, Argument("dim", index)))
        return (*bases.values(), *offsets, *dims, *(checks if self.settings.debug else ()))

    def _pointer_definitions(self) -> list[Definition]:
        definitions = []
        for slot, (buffer, pointer) in enumerate(zip(self.launch.buffers, self.pointers)):
            dtype = DataType.INT64 if self._is_scratch(slot) else spelling.stored_type(buffer.dtype)
            start = pointer if home(buffer) == "tensor" else f"({home(buffer)} + {self._offset_name(slot)})"
            if start != pointer or dtype is not buffer.dtype:
                definitions.append((pointer, f"{start}.to(tl.pointer_type(tl.{dtype}))"))
        return definitions

    def _pointer_name(self, slot: int) -> str:
        if self.kernel.table and slot == self.kernel.table.slot:
            return self.fresh("dims")
        if self._is_scratch(slot) or self.launch.buffers[slot].kind == "faults":
            return self.fresh("scratch" if self._is_scratch(slot) else "faults")
        if (form := self.kernel.template) and slot in (form.partials, form.counters):
            return self.fresh("partials" if slot == form.partials else "counters")
        if form and slot == form.flags:
            return self.fresh("flags")
        written = self.kernel.slots[slot].written
        return self.fresh(f"{'out' if written else 'in'}{sum(s.written == written for s in self.kernel.slots[:slot])}")

    def _offset_name(self, slot: int) -> str:
        return self.variable(("offset", slot), f"{self.pointers[slot]}_at")

    def _numel_name(self, slot: int) -> str:
        return self.variable(("numel", slot), f"{self.pointers[slot]}_numel")

    def _is_scratch(self, slot: int) -> bool:
        return self.kernel.template is not None and slot == self.kernel.template.scratch

    def _indices(self) -> list[Dim]:
        kernel = self.kernel
        sizes = [S.product(map(extent, axes)) for axes in (kernel.rows, kernel.columns)]
        dims = [*kernel.dims, *sizes, *kernel.index_expressions()]
        if kernel.template:
            dims += [dim for operand in kernel.template.operands for dim in (operand.offset, *operand.shape)]
            if kernel.template.scratch is not None:
                dims.append(sizes[0] * 4)
        return [*dims, *(argument for call in S.calls(*dims) for argument in call.args)]

    def _is_narrow(self, dim: Dim) -> bool:
        """Whether every coefficient and every partial sum of the terms fits 32 bits, all over the domain."""
        if any(abs(c) >= NARROW_LIMIT for _, c in terms(dim)):  # its symbol may be 0 wherever the kernel runs
            return False

        def magnitude(atom: S.Atom) -> Dim:
            return atom if atom.lo >= 0 else max(-atom.lo, atom.hi)

        most = S.total(abs(c) * S.product(map(magnitude, monomial)) for monomial, c in terms(dim))
        if S.bounds(most)[1] < NARROW_LIMIT:
            return True
        return self.settings.domain.maximum(S.ceiling(most, lambda sym: sym.kind == "axis")) < NARROW_LIMIT


def factors(condition: Dim) -> tuple[S.Atom, ...] | None:
    """The conditions whose "and" this one is, if it has that form."""
    (monomial, coefficient), *others = terms(condition)
    return monomial if coefficient == 1 and not others else None


def conjunction(conditions: Sequence[str]) -> str:
    if len(conditions) == 1:
        return conditions[0]
    return " & ".join(each if each.isidentifier() else f"({each})" for each in conditions)


def truth(conditions: Sequence[str]) -> spelling.Text:
    return spelling.Text(conjunction(conditions), COMPARISON if len(conditions) == 1 else LOGIC)


def defined(definitions: Sequence[Definition], lines: Sequence[str]) -> list[str]:
    """The lines, after those of the definitions that they need."""
    mentioned, kept = _mentioned(lines), []
    for name, value in reversed(definitions):
        if name in mentioned:
            kept.append(f"{name} = {value}")
            mentioned.update(re.findall(r"\w+", value))
    return [*reversed(kept), *lines]


def _mentioned(lines: Sequence[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(line.partition("#")[0] for line in lines)))
