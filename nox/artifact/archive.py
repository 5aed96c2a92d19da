"""Saves a compiled module as a folder, and reads it back."""

from __future__ import annotations

import functools
import json
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import torch

import nox
from nox import symbolic as S
from nox.artifact import externals, parts, weights
from nox.artifact import manifest as M
from nox.artifact.folder import Json, Reader, Writer, blaming_manifest, checksum, reading, replacing
from nox.errors import CompileError, DeviceError, ModelError, UnsupportedError
from nox.runtime import formats, storage, stored
from nox.runtime.compiled import Compiled
from nox.runtime.executable import Binary, Executable, Weights
from nox.runtime.external import CustomFunction, External
from nox.runtime.program import Call, Program, Version, walk
from nox.runtime.signature import Signature
from nox.utils.devices import device_name

if TYPE_CHECKING:
    from nox.runtime.ranks import Ranks
    from nox.symbolic.domain import Domain

SOURCE, PROGRAM = "module.py", "program.json"

Reading = Callable[[Any, bool, Callable[[Reader], Any]], Any]
"""As `folder.reading`. It chooses the part to read of an artifact that is split."""


class Contents(NamedTuple):
    compiled: Compiled
    domain: Callable[[], Domain]  # put off, because it imports sympy
    aliases: Mapping[str, str]


class _ProgramRecord(msgspec.Struct):
    versions: tuple[Version, ...]
    is_checked: bool


class _Bundle(msgspec.Struct):
    """The manifest of modules that share their weights. The other files of each lie in a folder of its name."""

    modules: dict[stored.Path, Json]
    generator: Json


def save(path: str | os.PathLike[str], contents: Contents, ranks: Ranks | None = None) -> None:
    """With ranks, the contents are this one's part, and all of them save together."""
    _save(path, ranks, lambda writer: _write(writer, contents, _weight_writer(writer, contents)))


def save_together(
    path: str | os.PathLike[str],
    modules: Mapping[str, Contents],
    files: Mapping[str, bytes],
    generator: Json,
    ranks: Ranks | None = None,
) -> None:
    """Writes modules from one `compile_together`, and other files, as one artifact."""

    def write(writer: Writer) -> Json:
        write_weights = _weight_writer(writer, next(iter(modules.values())))
        records = {name: _write(writer.within(name), contents, write_weights) for name, contents in modules.items()}
        for name, data in files.items():
            writer.add(name, data)
        return msgspec.to_builtins(_Bundle(records, generator))  # type: ignore[no-any-return]

    _save(path, ranks, write)


def _save(path: str | os.PathLike[str], ranks: Ranks | None, write: Callable[[Writer], Json]) -> None:
    if ranks:
        parts.save(path, ranks, write)
        return
    with replacing(path) as writer:
        writer.finish(write(writer))


def _weight_writer(writer: Writer, contents: Contents) -> Callable[[str], str]:
    """Writes each device's weights once, and gives the name of their file."""
    blobs = contents.compiled.executable.weights.blobs
    return functools.cache(lambda at: weights.write(writer, f"{stored.folder_of(at)}/weights.safetensors", blobs[at]))


def _write(writer: Writer, contents: Contents, write_weights: Callable[[str], str]) -> Json:
    """Writes a module's files, and gives its manifest."""
    from importlib import metadata

    from nox.artifact.formulas import write_domain

    compiled = contents.compiled
    executable, program = compiled.executable, compiled.program
    if not executable.binaries:
        raise UnsupportedError(
            "the reference back end generates no code, so there is nothing to save; "
            "compile with backend='c' or 'triton', or pickle this module"
        )
    versions = {"nox": nox.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: metadata.version(name) for binary in executable.binaries.values() for name in binary.packages}
    encode = functools.partial(_encode, writer, executable.externals)
    writer.add(SOURCE, executable.source)
    manifest = M.Manifest(
        name=compiled.name,
        versions=versions,
        system=platform.system(),
        signature=M.SignatureRecord.of(executable.signature),
        domain=write_domain(contents.domain()),
        aliases=dict(contents.aliases),
        quantization=compiled.quantization,
        targets=list(executable.binaries.values()),
        weights=[
            M.DeviceFile(device, write_weights(device))
            for device in executable.weights.blobs
            if device in executable.arena_bytes  # others belong to a module that was compiled with this one
        ],
        initial_state=[
            M.StateFile(name, weights.write(writer, f"state/{i}.safetensors", x.reshape(-1).view(torch.uint8)))
            for i, (name, x) in enumerate(executable.initial_state.items())
        ],
        externals=list(map(externals.write, executable.externals)),
        library_calls=list(compiled.library_calls),
        state_slots=executable.state_slots,
        fault_slots=executable.fault_slots,
        plan=M.PlanRecord.of(compiled.plan),
        sites=program if isinstance(program, formats.Sites) else None,
        sharding=executable.sharding,
    )
    if isinstance(program, Program):
        record = msgspec.to_builtins(_ProgramRecord(program.versions, program.is_checked), enc_hook=encode)
        text = json.dumps(record, separators=(",", ":")).encode()  # msgspec's refuses a name with a lone surrogate
        manifest.program = M.ProgramFile(writer.add(PROGRAM, text), _host_checksum(executable.source))
    return msgspec.to_builtins(manifest, enc_hook=encode)  # type: ignore[no-any-return]


def load(
    path: str | os.PathLike[str],
    binary_type: Callable[[str], type[Binary]],
    device: Any = None,
    rebuild: bool = False,
    read_by: Reading = reading,
) -> Contents:
    """Reads and checks every file. No kernel is loaded yet, so this works on any machine."""

    def read(reader: Reader) -> Contents:
        if "generator" in reader.manifest:
            raise ModelError(f"{str(reader.path)!r} is a generator; load it with nox.generation.load")
        return _read(reader, binary_type, device, _weight_reader(reader))

    return read_by(path, rebuild, read)  # type: ignore[no-any-return]


def load_together(
    path: str | os.PathLike[str],
    binary_type: Callable[[str], type[Binary]],
    device: Any = None,
    rebuild: bool = False,
    read_by: Reading = reading,
) -> tuple[dict[str, Contents], Json, Path]:
    """The modules and the record that `save_together` wrote, and the folder of its other files, which are checked."""

    def read(reader: Reader) -> tuple[dict[str, Contents], Json, Path]:
        if "generator" not in reader.manifest:
            raise ModelError(f"{str(reader.path)!r} is a module and no generator; load it with nox.load")
        with blaming_manifest():
            bundle = msgspec.convert(reader.manifest, _Bundle)
        for name in reader.manifest["files"]:
            if "/" not in name:
                reader.data(name)
        read_weights = _weight_reader(reader)
        readers = {name: reader.within(name, record) for name, record in bundle.modules.items()}
        modules = {name: _read(each, binary_type, device, read_weights) for name, each in readers.items()}
        return modules, bundle.generator, reader.path

    return read_by(path, rebuild, read)  # type: ignore[no-any-return]


def _weight_reader(reader: Reader) -> Callable[[tuple[tuple[str, str], ...]], Weights]:
    """Maps each device's file once, for all the modules that name it."""
    return functools.cache(lambda files: Weights({device: weights.read(reader, name) for device, name in files}))


def _read(
    reader: Reader, binary_type: Callable[[str], type[Binary]], device: Any, read_weights: Callable[[Any], Weights]
) -> Contents:
    source, decode = reader.text(SOURCE), functools.partial(_decode, reader, ())
    with blaming_manifest():
        record = formats.upgraded(reader.manifest)
        manifest = msgspec.convert(
            record if device is None else _moved(record, device_name(device)), M.Manifest, dec_hook=decode
        )
        binaries = [msgspec.convert(each, binary_type(each["backend"]), dec_hook=decode) for each in manifest.targets]
        signature, plan = manifest.signature.read(), manifest.plan.read()
        functions = tuple(map(externals.read, manifest.externals))
        initial_state = _initial_state(reader, manifest, signature)
        program = _program(reader, manifest, signature, functions, source)
    compilations: Sequence[int] = ()
    if reader.allows_edits:
        _require_python(source, reader)
        binaries, compilations = zip(*(binary.built(source) for binary in binaries))  # type: ignore[assignment]
    elif manifest.system != platform.system() and any(binary.needs_same_system for binary in binaries):
        raise DeviceError(
            f"{str(reader.path)!r} was built on {manifest.system}, but this is {platform.system()}; "
            "load it with rebuild=True"
        )
    executable = Executable(
        source,
        signature,
        plan.arena_bytes,
        read_weights(tuple((each.device, each.file) for each in manifest.weights)),
        {binary.device: binary for binary in binaries},
        functions,
        tuple(manifest.state_slots),
        tuple(manifest.fault_slots),
        initial_state,
        is_edited=program is None,
        sharding=manifest.sharding,
    )
    compiled = Compiled(
        manifest.name, executable, plan, program, manifest.library_calls, sum(compilations), manifest.quantization
    )
    return Contents(compiled, functools.partial(_read_domain, manifest.domain), manifest.aliases)


def _encode(writer: Writer, functions: Sequence[External], item: Any) -> Any:
    if isinstance(item, stored.File):
        return writer.add(item.path, item.content)
    return functions.index(item) if isinstance(item, External) else M.write_dim(item)


def _decode(reader: Reader, functions: Sequence[External], kind: type, record: Any) -> Any:
    if kind is stored.Source:
        return stored.Source(path := msgspec.convert(record, stored.Path), reader.text(path))
    if kind is stored.Kept:
        return stored.Kept(path := msgspec.convert(record, stored.Path), reader.data(path))
    if kind is stored.Built:
        return stored.Built(
            path := msgspec.convert(record, stored.Path), b"" if reader.allows_edits else reader.data(path)
        )
    return functions[record] if kind is External else _read_dim(json.dumps(record))


@functools.lru_cache(256)
def _read_dim(text: str) -> S.Dim:
    """A program names the same few dims hundreds of times."""
    return M.read_dim(json.loads(text))


def _initial_state(reader: Reader, manifest: M.Manifest, signature: Signature) -> dict[str, torch.Tensor]:
    specs, values = {spec.name: spec for spec in signature.state}, {}
    for each in manifest.initial_state:
        spec, data = specs[each.name], weights.read(reader, each.file)
        values[spec.name] = storage.typed(data, spec.dtype.torch).view([S.evaluate(n, {}) for n in spec.dims])
    return values


def _program(
    reader: Reader, manifest: M.Manifest, signature: Signature, functions: Sequence[External], source: str
) -> Program | formats.Sites | None:
    """None if the host code was edited, since it then does something else."""
    stored_form, record = manifest.program or manifest.sites, _ProgramRecord((), False)
    if manifest.program:
        decode = functools.partial(_decode, reader, functions)
        record = msgspec.convert(json.loads(reader.data(manifest.program.file)), _ProgramRecord, dec_hook=decode)
    # A custom op's class may have gained or lost `start_`, but the module waits only where it was compiled to.
    steps = (step for version in record.versions for step in walk(version.steps))
    started = [step.external for step in steps if isinstance(step, Call) and step.is_started]
    for function in (each for each in functions if isinstance(each, CustomFunction)):
        function.can_start = function in started
    if stored_form is None or stored_form.host_code != _host_checksum(source):
        return None
    if isinstance(stored_form, formats.Sites):
        _require_count("outputs", signature.outputs, len(set(re.findall(r"= new_output\((\d+),", source))))
        return stored_form
    _require_count("inputs", signature.inputs, len(record.versions[0].inputs))
    _require_count("outputs", signature.outputs, len(record.versions[0].outputs))
    return Program(manifest.name, signature, record.versions, manifest.plan.thread_scratch_bytes, record.is_checked)


def _require_count(what: str, listed: Sequence[Any], count: int) -> None:
    if len(listed) != count:
        raise ValueError(f"it lists {len(listed)} {what}, but the module has {count}")


def _host_checksum(source: str) -> str:
    """Of `instantiate`, without trailing white space."""
    rest = source.rpartition("\ndef instantiate(")[2]
    return checksum("\n".join(map(str.rstrip, rest.rstrip().split("\n"))).encode())


def _read_domain(record: M.DomainRecord) -> Domain:
    from nox.artifact.formulas import read_domain

    with blaming_manifest():
        return read_domain(record)


def _require_python(source: str, reader: Reader) -> None:
    try:
        names = compile(source, SOURCE, "exec", dont_inherit=True).co_names
    except SyntaxError as error:
        line = f"line {error.lineno} of " if error.lineno else ""
        raise CompileError(f"{line}{str(reader.path / SOURCE)!r} is not Python: {error.msg}") from None
    if "instantiate" not in names:
        raise CompileError(f"{str(reader.path / SOURCE)!r} defines no function instantiate; put it back")


def _moved(manifest: Json, device: str) -> Json:
    """The module on another GPU. Its code keeps the old name, which the instance takes for that of its one GPU."""
    devices = [target["device"] for target in manifest["targets"]]
    gpus = [each for each in devices if each != "cpu"]
    if [device] in (devices, gpus):
        return manifest
    if device == "cpu" or len(gpus) != 1:
        raise DeviceError(
            f"the artifact was compiled for {devices}, and loading can only move it from one GPU to another; "
            f"compile the model with device={device!r}"
        )

    def renamed(part: Any) -> Any:
        if isinstance(part, dict):
            return {k: device if (k, x) == ("device", gpus[0]) else renamed(x) for k, x in part.items()}
        return list(map(renamed, part)) if isinstance(part, list) else part

    keys = ("signature", "targets", "weights", "state_slots", "fault_slots", "plan")
    return manifest | {key: renamed(manifest[key]) for key in keys}
