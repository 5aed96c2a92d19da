"""The manifest's plain forms of dims, the signature, the plan, slots and sites. Each has a writer and a reader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.artifact.folder import Json, checksum
from nox.dtypes import DataType
from nox.memory.plan import Plan, PlannedBuffer
from nox.runtime.executable import Slot
from nox.runtime.listing import Cost, Site
from nox.runtime.signature import Signature, TensorSpec
from nox.symbolic.expr import call


def write_dim(dim: S.Dim) -> Any:
    """An int, `["symbol", name, low, high, kind]`, `[call, *arguments]`, or `["sum", [coefficient, *factors], ...]`."""
    if isinstance(dim, int):
        return int(dim)
    if isinstance(dim, S.Sym):
        return ["symbol", dim.name, dim.lo, write_dim(dim.limit), dim.kind]
    if isinstance(dim, S.Call):
        return [dim.kind, *map(write_dim, dim.args)]
    return ["sum", *([coefficient, *map(write_dim, factors)] for factors, coefficient in dim.terms)]


def read_dim(record: Any) -> S.Dim:
    if isinstance(record, int):
        return record
    head, *rest = record
    if head == "symbol":
        return S.symbol(rest[0], rest[1], read_dim(rest[2]), rest[3])
    if head == "sum":
        return S.total(S.product(map(read_dim, term)) for term in rest)
    return call(head, *map(read_dim, rest))


def write_values(values: Sequence[int]) -> Any:
    return {"low": values[0], "high": values[-1]} if isinstance(values, range) else list(values)


def read_values(record: Any) -> Sequence[int]:
    return range(record["low"], record["high"] + 1) if isinstance(record, dict) else list(record)


def write_signature(signature: Signature) -> Json:
    """The dims keep their order, which is that of `forward`'s parameters."""
    return {
        "inputs": list(map(_write_tensor, signature.inputs)),
        "outputs": list(map(_write_tensor, signature.outputs)),
        "state": list(map(_write_tensor, signature.state)),
        "dims": [{"dim": write_dim(sym), "values": write_values(values)} for sym, values in signature.values.items()],
        "constraints": [{"text": text, "condition": write_dim(holds)} for holds, text in signature.constraints],
        "indirect": list(map(write_dim, signature.indirect)),
    }


def read_signature(record: Json) -> Signature:
    values: dict[Any, Sequence[int]] = {read_dim(each["dim"]): read_values(each["values"]) for each in record["dims"]}
    signature = Signature(
        tuple(map(_read_tensor, record["inputs"])),
        tuple(map(_read_tensor, record["outputs"])),
        tuple(map(_read_tensor, record["state"])),
        values,
        tuple((read_dim(each["condition"]), each["text"]) for each in record["constraints"]),
        tuple(map(read_dim, record["indirect"])),
    )
    dims = [dim for spec in (*signature.inputs, *signature.state) for dim in spec.dims]
    used = S.symbols(*dims, *signature.indirect, *(condition for condition, _ in signature.constraints))
    if unknown := S.ordered(used - values.keys()):
        raise ValueError(f"it gives no values for {unknown}")
    return signature


def _write_tensor(spec: TensorSpec) -> Json:
    return {
        "name": spec.name,
        "shape": list(map(write_dim, spec.dims)),
        "dtype": str(spec.dtype),
        "device": spec.device,
        "channels_last": spec.channels_last,
    }


def _read_tensor(record: Json) -> TensorSpec:
    shape = tuple(map(read_dim, record["shape"]))
    return TensorSpec(record["name"], shape, DataType(record["dtype"]), record["device"], record["channels_last"])


def write_plan(plan: Plan) -> Json:
    arenas = [
        {
            "device": device,
            "bytes": size,
            "lower_bound_bytes": plan.lower_bound_bytes[device],
            "unshared_bytes": plan.unshared_bytes[device],
            "weight_bytes": plan.weight_bytes[device],
        }
        for device, size in plan.arena_bytes.items()
    ]
    buffers = [
        {"name": b.name, "device": b.device, "offset": b.offset, "max_bytes": b.max_bytes}
        | {"size": b.size, "dims": b.dims, "steps": [b.first_step, b.end_step]}
        for b in plan.buffers
    ]
    return {"arenas": arenas, "buffers": buffers, "thread_scratch_bytes": plan.thread_scratch_bytes}


def read_plan(record: Json) -> Plan:
    def column(key: str) -> dict[str, int]:
        return {arena["device"]: arena[key] for arena in record["arenas"]}

    buffers = tuple(
        PlannedBuffer(b["name"], b["device"], b["offset"], b["max_bytes"], b["size"], tuple(b["dims"]), *b["steps"])
        for b in record["buffers"]
    )
    sizes = column("bytes"), column("lower_bound_bytes"), column("unshared_bytes"), column("weight_bytes")
    return Plan(*sizes, buffers, record.get("thread_scratch_bytes", 0))


def write_slots(slots: Sequence[Slot]) -> list[Json]:
    return [
        {"device": slot.device, "offset": slot.offset_bytes, "bytes": slot.size_bytes}
        | ({} if slot.growing_axis is None else {"growing_axis": slot.growing_axis})
        for slot in slots
    ]


def read_slots(records: Sequence[Json]) -> tuple[Slot, ...]:
    return tuple(Slot(each["device"], each["offset"], each["bytes"], each.get("growing_axis")) for each in records)


def write_sites(sites: Sequence[Site], source: str) -> Json:
    """Lines count from the start of the host code, so that they survive an edit of the kernels above it."""
    start, host = _host_code(source)
    statements = [
        {
            "lines": [site.lines.start - start, site.lines.stop - start],
            "native": site.is_native,
            "launches": [
                {"name": c.name, "ops": c.ops, "bytes": c.bytes, "operations": c.operations} for c in site.costs
            ],
        }
        for site in sites
    ]
    return {"host_code": host, "statements": statements}


def read_sites(record: Json, source: str) -> tuple[Site, ...]:
    """There are none if the host code was edited, since its lines may have moved."""
    start, host = _host_code(source)
    return tuple(
        Site(
            range(start + each["lines"][0], start + each["lines"][1]),
            tuple(Cost(c["name"], tuple(c["ops"]), c["bytes"], c["operations"]) for c in each["launches"]),
            each["native"],
        )
        for each in (record["statements"] if host == record["host_code"] else ())
    )


def _host_code(source: str) -> tuple[int, str]:
    """The number of lines before `instantiate`, and the checksum of the rest, without trailing white space."""
    before, _, rest = source.rpartition("\ndef instantiate(")
    return before.count("\n") + 1, checksum("\n".join(map(str.rstrip, rest.rstrip().split("\n"))).encode())
