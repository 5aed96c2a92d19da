"""The sources of one module: its header, its host code and its kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.codegen.c.binary import CBinary
from nox.codegen.c.toolchain import STACK_BYTES
from nox.codegen.export import architectures, spelling
from nox.codegen.export.binding import Binding
from nox.codegen.export.host import Host
from nox.codegen.export.ports import Ports
from nox.codegen.export.weights import HEADER_BYTES, MAGIC, WeightFile
from nox.codegen.render import render
from nox.errors import UnsupportedError
from nox.runtime import program as P
from nox.runtime import randomness
from nox.runtime.compiled import Compiled
from nox.runtime.external import CustomFunction
from nox.symbolic.domain import Domain

ALIGNMENT_BYTES = 64  # that kernels assume of the arena and the weights


class Unit:
    """Every symbol and file of it starts with `prefix`."""

    def __init__(self, compiled: Compiled, domain: Domain, prefix: str) -> None:
        self.program, self.binary = _exportable(compiled)
        self.compiled, self.executable, self.prefix, self.macro = compiled, compiled.executable, prefix, prefix.upper()
        self.ports = Ports(self.executable, self.program, domain, self.macro)
        self.host = Host(self.program, self.ports, prefix)
        self.kernel_sets = architectures.kernel_sets(self.binary.architectures)

    def sources(self) -> list[tuple[str, architectures.KernelSet | None, bool]]:
        """Each file to compile, the set of kernels that it belongs to, and whether it holds the microkernels."""
        kinds = {"kernels": False, "tiles": True} if self.binary.tiles else {"kernels": False}
        files = [(f"{self.prefix}_{x}_{each.identifier}.c", each, kinds[x]) for each in self.kernel_sets for x in kinds]
        return [(f"{self.prefix}.c", None, False), *files]

    def files(self, weights: WeightFile) -> dict[str, str]:
        prefix, binary, values = self.prefix, self.binary, self._values(weights)
        prelude = architectures.common_prelude(binary.architectures[0])
        files = {
            f"{prefix}.h": render("templates/export/api.h.j2", **values),
            f"{prefix}.c": render("templates/export/host.c.j2", **values, **self._host(weights)),
            f"{prefix}_kernels.h": render("templates/export/kernels.h.j2", **values, **self._kernels()),
            f"{prefix}_prelude.h": prelude,
        }
        # Last, because it lists the offsets that the others have used.
        frame = {"fields": self.host.fields(), "offsets": self.host.names.offset_tables()}
        files[f"{prefix}_frame.h"] = render("templates/export/frame.h.j2", **values, **frame)
        if binary.tiles:
            files[f"{prefix}_tiles.h"] = binary.tiles.content
        shared = dict.fromkeys(re.findall(r"^NOX_KERNEL .*?(nox_\w+)\(", prelude, re.MULTILINE))
        for name, kernel_set, is_tiles in self.sources()[1:]:
            own = {"kernel_set": kernel_set, "is_tiles": is_tiles, "shared": shared}
            files[name] = render("templates/export/kernel_set.c.j2", **values, **own)
        return files

    @property
    def arena_bytes(self) -> int:
        """Without the threads' scratch. An empty one could not be declared as an array."""
        return max(self.executable.arena_bytes["cpu"], ALIGNMENT_BYTES)

    @property
    def thread_bytes(self) -> int:
        return -(-self.program.thread_scratch_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES

    def _values(self, weights: WeightFile) -> dict[str, Any]:
        facts = ((kind, text) for kind, text in self.executable.signature.facts() if kind in ("dim", "where"))
        return {
            "unit": self,
            "name": self.prefix,
            "NAME": self.macro,
            "title": spelling.commented(self.compiled.name),
            "ports": self.ports,
            "bounds": [spelling.commented(text) for _, text in facts],
            "custom_ops": [(function, self._declared(external)) for external, function in self.host.custom_ops],
            "runs": [step.name for step in self.program.steps() if isinstance(step, P.NativeRun)],
            "key": next((each for each in self.ports.state if each.name == randomness.KEY), None),
            "weights": weights,
            "alignment_bytes": ALIGNMENT_BYTES,
            "header_bytes": HEADER_BYTES,
            "stack_bytes": STACK_BYTES,
            "literal": spelling.literal,
        }

    def _declared(self, external: object) -> list[str]:
        """The operands and the results of a custom op's first call."""
        call = next(step for step in self.program.steps() if isinstance(step, P.Call) and step.external == external)
        return [
            spelling.commented(f"{role}[{place}]: {view.dtype}[{', '.join(map(str, view.shape))}]")
            for role, views in (("inputs", call.inputs), ("outputs", call.outputs))
            for place, view in enumerate(views)
        ]

    def _host(self, weights: WeightFile) -> dict[str, Any]:
        host, dim, executable = self.host, self.host.dim, self.executable
        state = [
            {
                "port": port,
                "offset": slot.offset_bytes,
                "initial": weights.initial.get((executable, index)),
                "numel": dim(S.product(port.shape)),
                "shape": spelling.integers(map(str, _initial_shape(self, index))),
            }
            for index, (port, slot) in enumerate(zip(self.ports.state, executable.state_slots))
        ]
        versions = [
            {
                "forward": host.function("forward", each),
                "lines": host.forward(each),
                "check_indices": host.function("check_indices", each),
                "checks": host.fault_check(each),
                "is_gear": host.is_gear(each),
            }
            for each in self.program.versions
        ]
        return {
            "magic": ", ".join(map(str, MAGIC)),
            "binding": Binding(executable.signature, self.ports, dim, self.macro).lines(),
            "addresses": host.addresses(),
            "input_sizes": [dim(S.product(port.shape) * port.dtype.itemsize) for port in self.ports.inputs],
            "output_sizes": [
                dim(S.minimum(_largest(sizes) * port.dtype.itemsize, port.most_bytes))
                for port, sizes in zip(self.ports.outputs, self.ports.output_sizes)
            ],
            "state": state,
            "versions": versions,
            "fault_slots": executable.fault_slots,
        }

    def _kernels(self) -> dict[str, Any]:
        printer, runs = self.host.printer, [step for step in self.program.steps() if isinstance(step, P.NativeRun)]
        sources = (kernel.source.content for kernel in self.binary.kernels)
        return {
            "kernels": [text.replace("NOX_KERNEL void", "static NOX_ONCE void", 1).rstrip() for text in sources],
            "bodies": [list(map(printer.step, run.steps)) for run in runs],
            "cycles": [printer.dim(run.cycles) for run in runs],
        }


def _initial_shape(unit: Unit, index: int) -> Sequence[int]:
    """In the order of memory. Empty for a state that starts as zeros."""
    executable = unit.executable
    value = executable.initial_state.get(executable.signature.state[index].name)
    axis = executable.state_slots[index].growing_axis
    return () if value is None else (value.movedim(axis, 0) if axis else value).shape


def _largest(sizes: Sequence[S.Dim]) -> S.Dim:
    """A bound that follows from the dims alone."""
    most: S.Dim = 0
    for size in sizes:
        most = S.maximum(most, S.ceiling(size))
    return most


def _exportable(compiled: Compiled) -> tuple[P.Program, CBinary]:
    if sharding := compiled.executable.sharding:
        raise UnsupportedError(
            f"the module is split among {sharding.ranks} ranks, which exchange tensors through torch.distributed, "
            "so it has no form in C; compile it without mesh= to export it"
        )
    binaries, program = list(compiled.executable.binaries.values()), compiled.program
    if len(binaries) != 1 or not isinstance(binaries[0], CBinary):
        found = " and ".join(f"{each.backend!r} on {each.device}" for each in binaries) or "'reference'"
        raise UnsupportedError(f"the module's back end is {found}; to export C, compile with backend='c' on the CPU")
    if not isinstance(program, P.Program) or "nox_meeting" not in binaries[0].architectures[0].prelude.content:
        cause = "its host code was edited" if program is None else "an older release saved it"
        raise UnsupportedError(f"the module has no program to print as C, because {cause}; compile the model again")
    if program.is_checked:
        raise UnsupportedError("a module that was compiled with debug=True cannot be exported; compile it without")
    if foreign := [each.name for each in program.externals() if not isinstance(each, CustomFunction)]:
        raise UnsupportedError(
            f"the operators {list(dict.fromkeys(foreign))} run in torch, which an export does not have; "
            "define each in op_map, or as a custom op whose C function you link in"
        )
    return program, binaries[0]
