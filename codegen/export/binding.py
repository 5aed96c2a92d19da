"""Prints the C that finds a call's dims from its shapes and checks them, as `Signature.bind` does in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.export import overflow
from nox.codegen.export.ports import Ports
from nox.codegen.export.spelling import block, failure, plain, wrapped
from nox.runtime.signature import Signature
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import COMPARISON, SUM, Printer

_MOST_SOLUTIONS = 256  # that are compared, where the shapes may not decide a dim


class _Axis(NamedTuple):
    dim: Dim
    extent: str  # where the call has it
    is_held: str  # the condition that it counts, for a state's
    where: str
    whole: str  # the tensor's declaration


class Binding:
    def __init__(self, signature: Signature, ports: Ports, dim: Printer, macro: str) -> None:
        self._signature, self._dim, self._macro = signature, dim, macro
        self._axes = [
            _Axis(n, f"inputs[{x.constant}].shape[{axis}]", "", f"axis {axis} of the input {x.name!r}", str(x))
            for x in ports.inputs
            for axis, n in enumerate(x.shape)
        ]
        for x in ports.state:
            for axis, n in enumerate(x.shape):
                extent, is_held = f"self->state_shapes[{x.constant}][{axis}]", f"self->holds_state[{x.constant}]"
                self._axes.append(_Axis(n, extent, is_held, f"axis {axis} of the state {x.name!r}", str(x)))

    def lines(self) -> list[str]:
        lines: list[str] = []
        sources: dict[Dim, _Axis] = {}
        for axis in self._axes:
            if isinstance(axis.dim, Sym) and not axis.is_held and axis.dim not in sources:
                sources[axis.dim] = axis
                lines += self._taking(axis.dim, axis)
        lines += self._search([sym for sym in self._signature.values if sym not in sources])
        formulas = [*(axis.dim for axis in self._axes), *(condition for condition, _ in self._signature.constraints)]
        lines += overflow.checks(overflow.at_risk(formulas), self._dim, f"{self._macro}_ERROR_DOMAIN")
        for axis in (each for each in self._axes if sources.get(each.dim) is not each):
            way_out = "; reset the state before the dims change" if axis.is_held else ""
            message = f"{plain(axis.where)} is {{}}, but {plain(axis.whole)} needs {{}}{way_out}"
            test = " && ".join(filter(None, [axis.is_held, f"{axis.extent} != {self._dim(axis.dim, SUM)}"]))
            lines += block(f"if ({test})", self._failure("SHAPE", message, [axis.extent, self._dim(axis.dim)]))
        for condition, text in self._signature.constraints:
            symbols = S.ordered(S.symbols(condition))
            found = ", ".join(f"{plain(sym)} = {{}}" for sym in symbols)
            message = f"{found} breaks the domain's constraint {plain(text)}; compile with a wider domain"
            failing = self._failure("DOMAIN", message, list(map(self._dim, symbols)))
            lines += block(f"if (!({self._dim.condition(condition)}))", failing)
        return lines

    def _taking(self, sym: Sym, axis: _Axis) -> list[str]:
        values = self._signature.values[sym]
        allowed = f"{values[0]} to {values[-1]}" if isinstance(values, range) else f"only {list(values)}"
        message = f"the dim {plain(sym)} is {{}} ({plain(axis.where)}), but the domain allows {allowed}"
        failing = self._failure("DOMAIN", f"{message}; compile with a wider one", [self._dim(sym)])
        return [f"{self._dim(sym)} = {axis.extent};", *block(f"if (!({self._is_allowed(sym)}))", failing)]

    def _is_allowed(self, sym: Sym) -> str:
        values, name = self._signature.values[sym], self._dim(sym)
        if not isinstance(values, range):
            return " || ".join(f"{name} == {value}" for value in values)
        within = f"{name} >= {values[0]} && {name} <= {values[-1]}"
        return within if values.step == 1 else f"{within} && ({name} - {values[0]}) % {values.step} == 0"

    def _search(self, open_: Sequence[Sym]) -> list[str]:
        """The other dims take the least values that fit. One that a state holds has only that value to try."""
        if not open_:
            return []
        lines = []
        for place, sym in enumerate(open_):
            lines.append(f"int64_t least{place} = {sym.lo}, most{place} = {sym.hi};")
            for axis in reversed([each for each in self._axes if each.dim is sym]):
                narrowing = f"least{place} = most{place} = {self._dim(sym)};"
                lines += block(f"if ({axis.is_held})", [*self._taking(sym, axis), narrowing])
        tests = [(S.symbols(x.dim), self._fits(x)) for x in self._axes if not isinstance(x.dim, Sym)]
        tests += [(S.symbols(x), self._dim.condition(x, COMPARISON)) for x, _ in self._signature.constraints]
        body = self._noting(open_)
        for place, sym in reversed(list(enumerate(open_))):
            own = [test for symbols, test in tests if sym in symbols and symbols.isdisjoint(open_[place + 1 :])]
            values, name = self._signature.values[sym], self._dim(sym)
            if not (isinstance(values, range) and values.step == 1):
                own.insert(0, f"({self._is_allowed(sym)})")
            skipping = wrapped(f"if (!({' && '.join(own)})) continue;") if own else []
            body = block(f"for ({name} = least{place}; {name} <= most{place}; {name}++)", [*skipping, *body])
        is_decided = " && ".join(f"least{place} == most{place}" for place in range(len(open_)))
        expected = plain(", ".join(dict.fromkeys(axis.whole for axis in self._axes)))
        return [
            *lines,
            f"int64_t solutions = 0, first[] = {{{', '.join(f'least{place}' for place in range(len(open_)))}}};",
            *([f"int64_t used[{len(self._signature.indirect)}] = {{0}};"] if self._signature.indirect else []),
            *body,
            "searched:",
            *block(
                f"if (!solutions && !({is_decided}))",  # or else the checks below say what is wrong
                self._failure("DOMAIN", f"no point of the domain gives these shapes; expected {expected}"),
            ),
            *(f"{self._dim(sym)} = first[{place}];" for place, sym in enumerate(open_)),
        ]

    def _noting(self, open_: Sequence[Sym]) -> list[str]:
        """Keeps the first solution. Later ones must agree with it on all that the model uses."""
        indirect = self._signature.indirect
        keeping = [f"first[{place}] = {self._dim(sym)};" for place, sym in enumerate(open_)]
        if not indirect:
            return [*keeping, "solutions++;", "goto searched;"]
        keeping += (f"used[{i}] = {self._dim(x)};" for i, x in enumerate(indirect))
        for place, sym in enumerate(open_):  # one that no shape of this call mentions keeps its least value
            mentions = [axis.is_held for axis in self._axes if sym in S.symbols(axis.dim)]
            if all(mentions):
                fixing = [f"least{place} = most{place} = {self._dim(sym)};"]
                keeping += block(f"if (!({' || '.join(mentions)}))", fixing) if mentions else fixing
        lines = block("if (!solutions)", keeping)
        for i, dim in enumerate(indirect):
            message = f"the shapes do not decide {plain(dim)}, which the model uses; give it an axis of its own"
            lines += block(f"if (used[{i}] != {self._dim(dim, SUM)})", self._failure("DOMAIN", message))
        return [*lines, f"if (++solutions == {_MOST_SOLUTIONS}) goto searched;"]

    def _fits(self, axis: _Axis) -> str:
        test = f"{axis.extent} == {self._dim(axis.dim, SUM)}"
        return f"(!{axis.is_held} || {test})" if axis.is_held else test

    def _failure(self, kind: str, message: str, values: Sequence[str] = ()) -> list[str]:
        return failure(f"{self._macro}_ERROR_{kind}", message, values)
