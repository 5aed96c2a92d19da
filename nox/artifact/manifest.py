"""The records of a manifest. msgspec checks their form, which finds what a faulty tool has written and sealed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from nox import symbolic as S
from nox.dtypes import DataType
from nox.memory.plan import Plan, PlannedBuffer, PlannedCollective, PlannedSplit
from nox.runtime.executable import ArenaSlot
from nox.runtime.formats import Sites
from nox.runtime.listing import LibraryCall
from nox.runtime.sharding import Sharding
from nox.runtime.signature import Signature, TensorSpec
from nox.runtime.stored import Count, DeviceName, Dim, Path, Shape
from nox.symbolic.expr import call

_CALLS = {"div": 2, "mod": 2, "min": 2, "max": 2, "ge": 1, "eq": 1}
_Extent = Annotated[int, Meta(ge=0, le=S.UNBOUNDED)]


def write_dim(dim: S.Dim) -> Any:
    """An int, `["symbol", name, low, high, kind]`, `[call, *arguments]`, or `["sum", [coefficient, *factors], ...]`."""
    if isinstance(dim, int):
        return int(dim)
    if isinstance(dim, S.Sym):
        return ["symbol", dim.name, dim.lo, write_dim(dim.limit), dim.kind]
    if isinstance(dim, S.CallAtom):
        return [dim.kind, *map(write_dim, dim.args)]
    return ["sum", *([coefficient, *map(write_dim, factors)] for factors, coefficient in dim.terms)]


def read_dim(record: Any) -> S.Dim:
    match record:
        case int() if not isinstance(record, bool):
            return record
        case ["symbol", str(name), int(low), limit, "dim" | "bound" as kind] if not isinstance(low, bool):
            return S.symbol(name, low, read_dim(limit), kind)
        case ["sum", *terms] if terms and all(isinstance(term, list) and term for term in terms):
            return S.total(S.product(map(read_dim, term)) for term in terms)
        case [str(kind), *arguments] if _CALLS.get(kind) == len(arguments):
            return call(kind, *map(read_dim, arguments))
    raise ValueError(f"{record!r:.60} is no dim")


class Range(Struct):
    low: _Extent
    high: _Extent


class Allowed(Struct):
    """A dim, as a formula of `write_dim` or of `write_formula`, and its values."""

    dim: Any
    values: Range | Annotated[list[_Extent], Meta(min_length=1)]

    @classmethod
    def of(cls, dim: Any, values: Sequence[int]) -> Allowed:
        return cls(dim, Range(values[0], values[-1]) if isinstance(values, range) else list(values))

    def read(self) -> Sequence[int]:
        return range(self.values.low, self.values.high + 1) if isinstance(self.values, Range) else self.values


class TensorRecord(Struct):
    name: str
    dims: Shape = field(name="shape")
    dtype: DataType
    device: DeviceName
    channels_last: bool


class Constraint(Struct):
    text: str
    condition: Dim


class SignatureRecord(Struct):
    inputs: list[TensorRecord]
    outputs: list[TensorRecord]
    state: list[TensorRecord]
    dims: list[Allowed]  # in the order of `forward`'s parameters
    constraints: list[Constraint]
    indirect: Shape

    @classmethod
    def of(cls, signature: Signature) -> SignatureRecord:
        roles = signature.inputs, signature.outputs, signature.state
        inputs, outputs, state = ([TensorRecord(**vars(spec)) for spec in specs] for specs in roles)
        dims = [Allowed.of(sym, values) for sym, values in signature.values.items()]
        return cls(
            inputs, outputs, state, dims, [Constraint(text, x) for x, text in signature.constraints], signature.indirect
        )

    def read(self) -> Signature:
        values: dict[Any, Sequence[int]] = {read_dim(each.dim): each.read() for each in self.dims}
        if not all(
            isinstance(sym, S.Sym) and own and (sym.lo, sym.hi) == (own[0], own[-1]) for sym, own in values.items()
        ):
            raise ValueError("a dim's values are not those of its range")
        inputs, outputs, state = (
            tuple(TensorSpec(x.name, x.dims, x.dtype, x.device, x.channels_last) for x in records)
            for records in (self.inputs, self.outputs, self.state)
        )
        constraints = tuple((each.condition, each.text) for each in self.constraints)
        dims = [*(dim for spec in (*inputs, *state) for dim in spec.dims), *self.indirect, *dict(constraints)]
        if unknown := S.ordered(S.symbols(*dims) - values.keys()):
            raise ValueError(f"it gives no values for {unknown}")
        return Signature(inputs, outputs, state, values, constraints, self.indirect)


class DomainRecord(Struct):
    """The same dims and constraints as the user wrote them; see `formulas`."""

    ranges: list[Allowed]
    constraints: list[Any]


class ArenaRecord(Struct):
    device: DeviceName
    bytes: Count
    lower_bound_bytes: Count
    unshared_bytes: Count
    weight_bytes: Count


class BufferRecord(Struct):
    name: str
    device: DeviceName
    offset: Count
    max_bytes: Count
    size: str
    dims: tuple[str, ...]
    steps: tuple[Count, Count]


class PlanRecord(Struct):
    arenas: list[ArenaRecord]
    buffers: list[BufferRecord]
    thread_scratch_bytes: Count = 0
    fallback_bytes: Count = 0
    training_bytes: dict[str, Count] = {}
    ranks: Count = 1
    splits: tuple[PlannedSplit, ...] = ()
    collectives: tuple[PlannedCollective, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> PlanRecord:
        columns = plan.arena_bytes, plan.lower_bound_bytes, plan.unshared_bytes, plan.weight_bytes
        arenas = [ArenaRecord(device, *(column[device] for column in columns)) for device in plan.arena_bytes]
        buffers = [
            BufferRecord(b.name, b.device, b.offset, b.max_bytes, b.size, b.dims, (b.first_step, b.end_step))
            for b in plan.buffers
        ]
        sizes = plan.thread_scratch_bytes, plan.fallback_bytes, dict(plan.training_bytes)
        return cls(arenas, buffers, *sizes, plan.ranks, plan.splits, plan.collectives)

    def read(self) -> Plan:
        total, live, unshared, weights = (
            {x.device: getattr(x, key) for x in self.arenas} for key in ArenaRecord.__struct_fields__[1:]
        )
        buffers = (
            PlannedBuffer(b.name, b.device, b.offset, b.max_bytes, b.size, b.dims, *b.steps) for b in self.buffers
        )
        return Plan(
            total,
            live,
            unshared,
            weights,
            tuple(buffers),
            self.thread_scratch_bytes,
            self.fallback_bytes,
            self.training_bytes,
            self.ranks,
            self.splits,
            self.collectives,
        )


class DeviceFile(Struct):
    device: DeviceName
    file: Path


class StateFile(Struct):
    name: str
    file: Path


class ProgramFile(Struct):
    file: Path
    host_code: str  # the checksum of what was printed from it


class ObjectRecord(Struct):
    path: str = field(name="class")
    attributes: dict[str, Any]


class Manifest(Struct, kw_only=True):
    name: str
    versions: dict[str, str]
    system: str
    signature: SignatureRecord
    domain: DomainRecord
    aliases: dict[str, str]
    quantization: str | None = None
    targets: Annotated[list[Any], Meta(min_length=1)]  # each is its target's `Binary`
    weights: list[DeviceFile]
    initial_state: list[StateFile]
    externals: list[ObjectRecord]
    library_calls: list[LibraryCall]
    state_slots: Sequence[ArenaSlot]
    fault_slots: Sequence[ArenaSlot]
    plan: PlanRecord
    program: ProgramFile | None = None
    sites: Sites | None = None
    sharding: Sharding | None = None

    def __post_init__(self) -> None:
        sizes = {arena.device: arena.bytes for arena in self.plan.arenas}
        places = [(slot.device, slot.offset_bytes + slot.size_bytes) for slot in (*self.state_slots, *self.fault_slots)]
        places += [(buffer.device, buffer.offset + buffer.max_bytes) for buffer in self.plan.buffers]
        if any(end > sizes.get(device, -1) for device, end in places):
            raise ValueError("a buffer lies outside its arena")
        if {arena.device for arena in self.plan.arenas if arena.weight_bytes} - {x.device for x in self.weights}:
            raise ValueError("a device has no weights")
        if len(self.state_slots) != len(self.signature.state):
            raise ValueError(f"it has {len(self.state_slots)} state_slots for {len(self.signature.state)} states")
        if any(
            (slot.growing_axis or 0) >= max(len(x.dims), 1) for slot, x in zip(self.state_slots, self.signature.state)
        ):
            raise ValueError("an axis grows that its state lacks")
        if "nox" not in self.versions:
            raise ValueError("it lacks versions.nox")
