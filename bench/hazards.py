"""Finds races on registers in sm_90 machine code, where tensor cores work while the warp goes on.

A `GMMA` instruction reads its left operand, if that lies in registers, and updates its sums at some time before a
`WARPGROUP.DEPBAR` waits for its group. No other instruction may write those registers until then.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from nox.codegen.triton.build import BuiltKernel

Registers = frozenset[int]
InFlight = tuple[Registers, ...]
"""The registers of each group, the oldest first. The last group is still open."""

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([\w.]+)\s*(.*?)\s*;", re.MULTILINE)
_RESULT = re.compile(r"R(\d+)")
_RESULT_AFTER_PREDICATE = re.compile(r"(?:P\w, )?R(\d+)")
_OPERAND_REGISTERS = 4  # of a thread, in every type
_MOST_GROUPS = 8  # older ones count as one, so that a loop that never waits has finitely many states


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    operands: str


def races(built: BuiltKernel) -> list[str]:
    """The instructions of a kernel that overwrite registers in flight."""
    return overwritten_in_flight(disassemble(built.cubin.image)) if "wgmma.mma_async" in built.ptx else []


def disassemble(cubin: bytes) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwritten_in_flight(listing: str) -> list[str]:
    """The instructions that write, on some path through the code, a register that tensor cores may still be using."""
    code, labels = list[Instruction](), dict[str, int]()
    for label, guard, name, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(bool(guard), name, operands))
    pending: list[tuple[int, InFlight]] = [(0, (frozenset(),))]
    seen, found = set(), set()
    while pending:
        place, groups = state = pending.pop()
        if state not in seen and place < len(code):
            seen.add(state)
            written = _written(code[place])
            if any(not group.isdisjoint(written) for group in groups):
                found.add(place)
            after = _in_flight_after(code[place], groups)
            pending += [(each, after) for each in _successors(code[place], place, labels)]
    return [f"{code[place].name} {code[place].operands}" for place in sorted(found)]


def _in_flight_after(instruction: Instruction, groups: InFlight) -> InFlight:
    _, name, operands = instruction
    if name.startswith("WARPGROUP.DEPBAR") and not instruction.is_conditional:
        return groups[-1 - int(operands.split()[-1], 0) :]
    if "GMMA" not in name:
        return groups
    sums, left = (_RESULT.match(each) for each in operands.split(", ")[:2])
    columns = int(name.split("x")[1])
    used = {*_run(sums, columns // 2), *_run(left, _OPERAND_REGISTERS)}
    groups = (*groups[:-1], groups[-1] | used)
    if "gsb0" in operands:
        groups = (*groups, frozenset())
    return (groups[0] | groups[1], *groups[2:]) if len(groups) > _MOST_GROUPS else groups


def _written(instruction: Instruction) -> Sequence[int]:
    op, *options = instruction.name.split(".")
    if "GMMA" in op or op in ("WARPSYNC", "BAR", "RET", "NANOSLEEP"):  # tensor cores keep their own order
        return ()
    pattern = _RESULT_AFTER_PREDICATE if op in ("SHFL", "ATOMG", "LOP3") else _RESULT
    if "128" in options or (op == "LDSM" and "4" in options) or op in ("HMMA", "IMMA"):
        count = 4
    elif op in ("CS2R", "DADD", "DMUL", "DFMA") or (op == "LDSM" and "2" in options):
        count = 2
    elif op in ("F2F", "F2I", "I2F"):
        count = 2 if any(each in options[:1] for each in ("F64", "S64", "U64")) else 1
    else:
        count = 2 if "64" in options or "WIDE" in options else 1
    return _run(pattern.match(instruction.operands), count)


def _run(first: re.Match[str] | None, count: int) -> Sequence[int]:
    return range(int(first[1]), int(first[1]) + count) if first else ()


def _successors(instruction: Instruction, place: int, labels: dict[str, int]) -> list[int]:
    op = instruction.name.partition(".")[0]
    targets = [labels[label] for label in re.findall(r"\.L\w+", instruction.operands)] if op in ("BRA", "BRX") else []
    is_final = op in ("BRA", "EXIT", "RET") and not instruction.is_conditional and "," not in instruction.operands
    return targets if is_final else [*targets, place + 1]
