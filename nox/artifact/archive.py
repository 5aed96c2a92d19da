"""Saves a compiled module as a folder, and reads it back."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

import nox
from nox import symbolic as S
from nox.artifact import code, custom_ops, records, schema, weights
from nox.artifact.folder import MANIFEST, Json, Reader, blaming_manifest, checksum, reading, replacing
from nox.errors import CompileError, DeviceError, UnsupportedError
from nox.runtime import storage
from nox.runtime.compiled import Compiled, CRecipe
from nox.runtime.executable import Executable
from nox.runtime.listing import LibraryCall
from nox.runtime.signature import Signature
from nox.utils.devices import device_name

if TYPE_CHECKING:
    from nox.symbolic.domain import Domain

SOURCE = "module.py"


@dataclass(frozen=True)
class Loaded:
    compiled: Compiled
    domain: Callable[[], Domain]  # put off, because it imports sympy
    aliases: Mapping[str, str]


def save(path: str | os.PathLike[str], compiled: Compiled, domain: Domain, aliases: Mapping[str, str]) -> None:
    from nox.artifact.formulas import write_domain

    executable = compiled.executable
    if not executable.binaries:
        raise UnsupportedError(
            "the reference back end generates no code, so there is nothing to save; "
            "compile with backend='c' or 'triton', or pickle this module"
        )
    with replacing(path) as writer:
        writer.add(SOURCE, executable.source)
        targets = [
            {"device": device, **code.write(writer, _folder(device), own)} for device, own in _codes(compiled).items()
        ]
        blobs = [
            {"device": device, "file": weights.write(writer, f"{_folder(device)}/weights.safetensors", blob)}
            for device, blob in executable.weights.items()
        ]
        initial = [
            {"name": name, "file": weights.write(writer, f"state/{i}.safetensors", x.reshape(-1).view(torch.uint8))}
            for i, (name, x) in enumerate(executable.initial_state.items())
        ]
        writer.finish(
            {
                "versions": _versions(uses_triton=any(target["backend"] == "triton" for target in targets)),
                "system": platform.system(),
                "signature": records.write_signature(executable.signature),
                "domain": write_domain(domain),
                "aliases": dict(aliases),
                "quantization": compiled.quantization,
                "targets": targets,
                "weights": blobs,
                "initial_state": initial,
                "custom_ops": list(map(custom_ops.write, executable.externals)),
                "library_calls": [{"name": call.name, "ops": call.ops} for call in compiled.library_calls],
                "state_slots": records.write_slots(executable.state_slots),
                "fault_slots": records.write_slots(executable.fault_slots),
                "plan": records.write_plan(compiled.plan),
                "sites": records.write_sites(executable.sites, executable.source),
            }
        )


def load(path: str | os.PathLike[str], device: Any = None, rebuild: bool = False) -> Loaded:
    """Reads and checks every file. No kernel is loaded yet, so this works on any machine."""
    return reading(path, rebuild, functools.partial(_read, device=device))


def _read(reader: Reader, device: Any) -> Loaded:
    manifest, source = reader.manifest, reader.text(SOURCE)
    is_edited = checksum(source.encode()) != manifest["files"].get(SOURCE, {}).get("xxh3_128")
    if not is_edited and (flaw := next(schema.disagreements(manifest, source), None)):
        raise reader.damage(MANIFEST, flaw)
    if device is not None:
        manifest, source = _moved(manifest, source, device_name(device))
    if reader.allows_edits:
        _require_python(source, reader)
    elif manifest["system"] != platform.system() and any(each["backend"] == "c" for each in manifest["targets"]):
        raise DeviceError(
            f"{str(reader.path)!r} was built on {manifest['system']}, but this is {platform.system()}; "
            "load it with rebuild=True"
        )
    codes = {target["device"]: code.read(reader, target, source) for target in manifest["targets"]}
    plan = records.read_plan(manifest["plan"])
    with blaming_manifest("the signature"):
        signature = records.read_signature(manifest["signature"])
    with blaming_manifest("a custom op"):
        externals = tuple(map(custom_ops.read, manifest["custom_ops"]))
    executable = Executable(
        source,
        signature,
        plan.arena_bytes,
        {blob["device"]: weights.read(reader, blob["file"]) for blob in manifest["weights"]},
        {name: own.binary for name, own in codes.items()},
        externals,
        records.read_slots(manifest["state_slots"]),
        records.read_slots(manifest["fault_slots"]),
        records.read_sites(manifest["sites"], source),
        _initial_state(reader, signature),
    )
    compiled = Compiled(
        executable,
        plan,
        [kernel for own in codes.values() for kernel in own.kernels],
        [LibraryCall(call["name"], tuple(call["ops"])) for call in manifest["library_calls"]],
        sum(own.compilations for own in codes.values()),
        {name: own.recipe for name, own in codes.items() if own.recipe},
        str(manifest["quantization"]) if manifest.get("quantization") else None,
    )
    return Loaded(compiled, functools.partial(_read_domain, manifest["domain"]), manifest["aliases"])


def _initial_state(reader: Reader, signature: Signature) -> dict[str, torch.Tensor]:
    specs, values = {spec.name: spec for spec in signature.state}, {}
    for record in reader.manifest.get("initial_state", ()):
        with blaming_manifest("the initial state"):
            spec, data = specs[record["name"]], weights.read(reader, record["file"])
            values[spec.name] = storage.typed(data, spec.dtype.torch).view([S.evaluate(n, {}) for n in spec.dims])
    return values


def _codes(compiled: Compiled) -> dict[str, code.Code]:
    kernels, codes = iter(compiled.kernels), {}
    for device, binary in compiled.executable.binaries.items():
        recipe = compiled.recipes.get(device)
        count = len(recipe.kernels if isinstance(recipe, CRecipe) else getattr(binary, "entries", ()))
        codes[device] = code.Code(binary, list(itertools.islice(kernels, count)), recipe)
    return codes


def _folder(device: str) -> str:
    return device.replace(":", "")


def _versions(uses_triton: bool) -> dict[str, str]:
    from importlib import metadata

    versions = {"nox": nox.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | ({"triton": metadata.version("triton")} if uses_triton else {})


def _read_domain(record: Json) -> Domain:
    from nox.artifact.formulas import read_domain

    with blaming_manifest("the domain"):
        return read_domain(record)


def _require_python(source: str, reader: Reader) -> None:
    try:
        defines_entry = "instantiate" in code.top_level(source)
    except SyntaxError as error:
        line = f"line {error.lineno} of " if error.lineno else ""
        raise CompileError(f"{line}{str(reader.path / SOURCE)!r} is not Python: {error.msg}") from None
    if not defines_entry:
        raise CompileError(f"{str(reader.path / SOURCE)!r} defines no function instantiate; put it back")


def _moved(manifest: Json, source: str, device: str) -> tuple[Json, str]:
    """The module on another card. Its source names a device only as a key of `arenas`, `weights` and `code`."""
    devices = [target["device"] for target in manifest["targets"]]
    cards = [each for each in devices if each != "cpu"]
    if [device] in (devices, cards):
        return manifest, source
    if device == "cpu" or len(cards) != 1:
        raise DeviceError(
            f"the artifact was compiled for {devices}, and loading can only move it from one card to another; "
            f"compile the model with device={device!r}"
        )

    def renamed(part: Any) -> Any:
        if isinstance(part, dict):
            return {k: device if (k, x) == ("device", cards[0]) else renamed(x) for k, x in part.items()}
        return list(map(renamed, part)) if isinstance(part, list) else part

    keys = ("signature", "targets", "weights", "state_slots", "fault_slots", "plan")
    moved = re.sub(rf"\b(arenas|weights|code)\[{cards[0]!r}\]", rf"\1[{device!r}]", source)
    sites = records.write_sites(records.read_sites(manifest["sites"], source), moved)
    return manifest | {key: renamed(manifest[key]) for key in keys} | {"sites": sites}, moved
