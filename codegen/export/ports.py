"""A module's inputs, outputs and state as its C API shows them: dense, with their axes in the order of memory."""

from __future__ import annotations

from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.c.spelling import storage_type
from nox.codegen.export.spelling import commented
from nox.dtypes import DataType
from nox.runtime import program as P
from nox.runtime.executable import Executable
from nox.runtime.signature import TensorSpec, channels_last_order
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain
from nox.utils.named import Namer


@dataclass(frozen=True)
class Port:
    name: str
    constant: str  # of the enum that numbers it
    dtype: DataType
    shape: Shape
    is_channels_last: bool  # Python shows its last axis as the second
    most_bytes: int

    @property
    def c_type(self) -> str:
        return storage_type(self.dtype)

    @property
    def numpy_type(self) -> str:
        """As a .npy file spells it. NumPy has no bfloat16, so those are their bits."""
        kind = "u" if self.dtype is DataType.BFLOAT16 else self.dtype.value[0]
        return f"{'|' if self.dtype.itemsize == 1 else '<'}{kind}{self.dtype.itemsize}"

    def __str__(self) -> str:
        return commented(f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]")


class Ports:
    def __init__(self, executable: Executable, program: P.Program, domain: Domain, macro: str) -> None:
        signature, namer = executable.signature, Namer()

        def port(role: str, spec: TensorSpec, shape: Shape, dtype: DataType, most_bytes: int) -> Port:
            stem = f"{role}_{spec.name}".upper()
            while f"{(own := namer.identifier(stem))}_BYTES" in namer.taken:  # the macro for an output's size
                pass
            namer.taken.add(f"{own}_BYTES")
            return Port(spec.name, f"{macro}_{own}", dtype, shape, spec.channels_last, most_bytes)

        def dense(role: str, spec: TensorSpec, sizes: list[Dim]) -> Port:
            shape = channels_last_order(spec.dims) if spec.channels_last else spec.dims
            most = max(map(domain.maximum, sizes or [S.product(shape)]))
            return port(role, spec, shape, spec.dtype, max(most, 0) * spec.dtype.itemsize)

        self.inputs = [dense("in", spec, []) for spec in signature.inputs]
        self.output_sizes = [_sizes(program.versions[0], index) for index in range(len(signature.outputs))]
        self.outputs = [dense("out", spec, sizes) for spec, sizes in zip(signature.outputs, self.output_sizes)]
        self.state = [
            port("state", spec, stored_order(spec.dims, slot.growing_axis), slot.dtype or spec.dtype, slot.size_bytes)
            for spec, slot in zip(signature.state, executable.state_slots)
        ]
        views = (view for step in program.steps() if isinstance(step, P.Call) for view in (*step.inputs, *step.outputs))
        shapes = [*(each.shape for each in (*self.inputs, *self.outputs, *self.state)), *(view.shape for view in views)]
        self.most_rank = max([1, *map(len, shapes)])


def stored_order(shape: Shape, growing_axis: int | None) -> Shape:
    """A cache's growing axis is outermost."""
    return (shape[growing_axis], *shape[:growing_axis], *shape[growing_axis + 1 :]) if growing_axis else shape


def _sizes(version: P.Version, index: int) -> list[Dim]:
    """The elements of an output, at each place where the program may make it."""
    steps = (step for step in P.walk(version.steps) if isinstance(step, P.Allocate))
    return [S.product(step.shape) for step in steps if step.buffer.name == version.outputs[index].name]
