"""The form of a manifest. Its checksum finds damage; this finds what a faulty tool has written and sealed.

A form is a type, a dict of forms (a key that ends in "?" may be absent, and "*" stands for any key), a list of the one
form of all items, a tuple of alternatives, a set of the values allowed, or a function that says whether a value fits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from nox import limits
from nox.dtypes import DataType
from nox.symbolic import UNBOUNDED

_MAX_DEPTH = 3 * limits.MAX_FORMULA_DEPTH  # a call in a term of a sum
_CALLS = {"div": 2, "mod": 2, "min": 2, "max": 2, "ge": 1, "eq": 1}


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _extent(value: Any) -> bool:
    return type(value) is int and 0 <= value <= UNBOUNDED


def _pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(n) is int and abs(n) < 2**63 for n in value)


def _device(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", value) is not None


def _file(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"([\w-]+/)*\w[\w.-]*", value, re.ASCII) is not None


def _dim(value: Any) -> bool:
    """See `records.write_dim`."""
    pending = [value]
    while pending:
        match pending.pop():
            case int(number) if not isinstance(number, bool):
                pass
            case ["symbol", str(), int(low), limit, "dim" | "bound"]:
                pending += [low, limit]
            case ["sum", *terms] if terms and all(isinstance(term, list) and term for term in terms):
                pending += [factor for term in terms for factor in term]
            case [str(kind), *arguments] if _CALLS.get(kind) == len(arguments):
                pending += arguments
            case _:
                return False
    return True


def _anything(_: Any) -> bool:
    """Its reader checks it."""
    return True


_NONE = type(None)
_TENSOR = {"name": str, "shape": [_dim], "dtype": {str(x) for x in DataType}, "device": _device, "channels_last": bool}
_VALUES = ({"low": _extent, "high": _extent}, [_extent])
_SLOT = {"device": _device, "offset": _count, "bytes": _count, "growing_axis?": _count}
_C = {
    "architectures": [{"name": _file, "features": [str], "flags": [str], "prelude": _file, "library": _file}],
    "kernels": [{"name": str, "source": _file, "ops": [str]}],
    "runs": _file,
    "tiles": (_file, _NONE),
}
_ENTRY = {"name": str, "types": [str], "num_warps": _count, "num_stages": _count, "ops": [str]}
_CUBIN = {"cubin": _file, "ptx": _file, "hidden_pointers": _count, "threads": _count, "shared_bytes": _count}
_CUDA = {
    "architectures": [{"name": str, "capability": _count, "shared_bytes": _count, "kernels": [_CUBIN]}],
    "kernels": [{**_ENTRY, "divisibility": [_count], "registers": _count, "spill_bytes": _count}],
    "uses_cudnn": bool,
    "debug": bool,
}
_ARENA = {"device": _device} | dict.fromkeys(("bytes", "lower_bound_bytes", "unshared_bytes", "weight_bytes"), _count)
_BUFFER = {"name": str, "device": _device, "offset": _count, "max_bytes": _count, "size": str, "dims": [str]}
_COST = {"name": str, "ops": [str], "bytes": str, "operations": str}
_MANIFEST = {
    "format": _count,
    "versions": {"nox": str},
    "system": str,
    "signature": {
        "inputs": [_TENSOR],
        "outputs": [_TENSOR],
        "state": [_TENSOR],
        "dims": [{"dim": _dim, "values": _VALUES}],
        "constraints": [{"text": str, "condition": _dim}],
        "indirect": [_dim],
    },
    "domain": {"ranges": [{"dim": _anything, "values": _VALUES}], "constraints": [_anything]},
    "aliases": {"*": str},
    "targets": [{"device": _device, "backend": {"c", "triton"}}],
    "weights": [{"device": _device, "file": _file}],
    "initial_state?": [{"name": str, "file": _file}],
    "custom_ops": [{"class": str, "attributes": {"*": _anything}}],
    "library_calls": [{"name": str, "ops": [str]}],
    "state_slots": [_SLOT],
    "fault_slots": [_SLOT],
    "plan": {"arenas": [_ARENA], "buffers": [{**_BUFFER, "steps": _pair}], "thread_scratch_bytes?": _count},
    "sites": {"host_code": str, "statements": [{"lines": _pair, "native": bool, "launches": [_COST]}]},
    "files": {"*": {"bytes": _count, "xxh3_128": str}},
}


def is_too_deep(manifest: Any) -> bool:
    """Whether reading it could exhaust Python's stack."""
    level = [manifest]
    for _ in range(_MAX_DEPTH):
        nests = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [part for nest in nests for part in nest]
    return bool(level)


def flaws(manifest: dict[str, Any]) -> Iterator[str]:
    """What is wrong with a manifest. Take only the first, since each test counts on those before it."""
    yield from _misfits(manifest, _MANIFEST, "")
    for i, target in enumerate(manifest["targets"]):
        form = _C if target["backend"] == "c" else {"kernels": [_ENTRY]} if target["device"] == "cpu" else _CUDA
        yield from _misfits(target, form, f"targets[{i}]")
        if target.get("architectures") == []:
            yield f"has no architectures in targets[{i}]"
    if manifest["format"] >= 3 and "initial_state" not in manifest:
        yield "lacks initial_state"
    if not manifest["targets"]:
        yield "has no targets"
    weighty = {arena["device"] for arena in manifest["plan"]["arenas"] if arena["weight_bytes"]}
    for device in sorted(weighty - {blob["device"] for blob in manifest["weights"]}):
        yield f"has no weights for {device}"
    sizes = {arena["device"]: arena["bytes"] for arena in manifest["plan"]["arenas"]}
    slots = [(slot, slot["bytes"]) for slot in (*manifest["state_slots"], *manifest["fault_slots"])]
    for place, size in (*slots, *((buffer, buffer["max_bytes"]) for buffer in manifest["plan"]["buffers"])):
        if place["offset"] + size > sizes.get(place["device"], -1):
            yield f"places {place} outside its arena"
    signature = manifest["signature"]
    if len(manifest["state_slots"]) != len(signature["state"]):
        yield f"has {len(manifest['state_slots'])} state_slots for {len(signature['state'])} states"
    for slot, state in zip(manifest["state_slots"], signature["state"]):
        if slot.get("growing_axis", -1) >= len(state["shape"]):
            yield f"lets an axis grow that the state {state['name']!r} lacks"
    for each in signature["dims"]:
        dim, values = each["dim"], each["values"]
        ends = [values["low"], values["high"]] if isinstance(values, dict) else values[:1] + values[-1:]
        if not isinstance(dim, list) or dim[0] != "symbol" or dim[2:4] != ends or ends != sorted(ends):
            yield f"gives the dim {dim} the values {values}"


def disagreements(manifest: dict[str, Any], source: str) -> Iterator[str]:
    """Where a manifest without flaws lists more or fewer things than the generated module uses."""
    signature = manifest["signature"]
    for what, listed, use in (
        ("outputs", signature["outputs"], r"\w+ = new_output\((\d+),"),
        ("custom_ops", manifest["custom_ops"], r"\w+ = externals\[(\d+)\]"),
    ):
        if len(listed) != (used := max(map(int, re.findall(rf"^ +{use}", source, re.MULTILINE)), default=-1) + 1):
            yield f"lists {len(listed)} {what}, but the module has {used}"
    listed = len(signature["inputs"]) + len(signature["dims"])
    for parameters in re.findall(r"^    def forward\((.*)\):$", source, re.MULTILINE):
        if listed != (used := parameters.count(",")):
            yield f"lists {listed} inputs and dims, but the module takes {used}"


def _misfits(value: Any, form: Any, path: str) -> Iterator[str]:
    if isinstance(form, dict) and isinstance(value, dict):
        for key, inner in form.items():
            for name in value if key == "*" else [key.removesuffix("?")]:
                place = f"{path}.{name}".lstrip(".")
                if name in value:
                    yield from _misfits(value[name], inner, place)
                elif not key.endswith("?"):
                    yield f"lacks {place}"
    elif isinstance(form, list) and isinstance(value, list):
        for i, item in enumerate(value):
            yield from _misfits(item, form[0], f"{path}[{i}]")
    elif not _fits(value, form):
        yield f"has {value!r:.60} as {path}"


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, tuple):
        return any(next(_misfits(value, each, ""), None) is None for each in form)
    if isinstance(form, set):
        return isinstance(value, str) and value in form
    return type(value) is form if isinstance(form, type) else callable(form) and bool(form(value))
