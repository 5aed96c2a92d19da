"""Writes a generator's export: a unit for each module, and the C that drives them as `decoding.py` does."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nox import symbolic as S
from nox.codegen.export import folder as F
from nox.codegen.export.ports import Port
from nox.codegen.export.spelling import wrapped
from nox.codegen.export.unit import ALIGNMENT_BYTES, Unit
from nox.codegen.export.weights import WeightFile
from nox.codegen.render import render
from nox.errors import InputError, UnsupportedError
from nox.generation.decoding import Limits
from nox.generation.export.defaults import Defaults
from nox.module.module import Module
from nox.utils.scratch import scratch_folder

_ITEM_BYTES = {"int64_t": 8, "double": 8, "float": 4, "uint32_t": 4, "bool": 1, "char": 1}
_TWISTER_WORDS = 624
_NOTE = "README.txt"  # tells the folder of the tokenizer from one of the user's


@dataclass(frozen=True)
class _Buffer:
    c_type: str
    name: str
    count: int
    purpose: str

    @property
    def size_bytes(self) -> int:
        return -(-self.count * _ITEM_BYTES[self.c_type] // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def export(
    modules: Mapping[str, Module],
    limits: Limits,
    defaults: Defaults,
    companions: Sequence[Any],
    folder: str | os.PathLike[str],
    name: str,
) -> Path:
    require_place(folder, name)
    units = {role: Unit(module.compiled, module.domain, f"{name}_{role}") for role, module in modules.items()}
    weights = WeightFile([unit.executable for unit in units.values()])
    values = _values(units, limits, defaults) | {"name": name, "NAME": name.upper()}
    files = {path: text for unit in units.values() for path, text in unit.files(weights).items()}
    own = {".h": "api.h", ".c": "driver.c", "_run.c": "run.c", ".py": "module.py"}
    files |= {name + end: render(f"templates/export/generator/{each}.j2", **values) for end, each in own.items()}
    files[f"{name}_npy.h"] = render("templates/export/npy.h.j2")
    files |= F.build_files(name, list(units.values()), list(files), [f"{name}.c"])
    target = F.write(folder, name, files, weights)
    _save_companions(companions, target / f"{name}_tokenizer", name)
    return target


def require_place(folder: str | os.PathLike[str], name: str) -> None:
    """What can be checked before there is a generator."""
    F.require_place(folder, name)
    place = Path(folder, f"{name}_tokenizer")
    if os.path.lexists(place) and (place.is_symlink() or F.export_of(place / _NOTE) != name):
        raise InputError(
            f"exporting would overwrite {str(place)!r}, which is no part of an earlier export named {name}; "
            "choose another folder"
        )


def _save_companions(companions: Sequence[Any], place: Path, name: str) -> None:
    try:
        if place.exists():
            shutil.rmtree(place)
        if companions:
            with scratch_folder(".nox-draft-", place.parent) as draft:
                for each in companions:
                    each.save_pretrained(draft / place.name)
                note = "The library takes token ids, and reads nothing here. Exporting again replaces the folder.\n"
                (draft / place.name / _NOTE).write_text(F.marked(_NOTE, name, note))
                (draft / place.name).replace(place)
    except OSError as error:
        raise InputError(f"cannot write {str(place)!r}: {error.strerror or error}; choose another place") from None


def _values(units: Mapping[str, Unit], limits: Limits, defaults: Defaults) -> dict[str, Any]:
    decoder, encoder = units["decoder"], units.get("encoder")
    ports = {port.name: port for port in decoder.ports.inputs}
    vocabulary: Any = ports["bias"].shape[0]
    memory = list(encoder.ports.outputs) if encoder else []
    source = encoder.ports.inputs[0] if encoder else None
    if source and source.is_channels_last:
        raise UnsupportedError("the encoder's input is channels-last, which an export of a generator does not take")
    if len(defaults.prompt) > limits.context:
        raise UnsupportedError(f"the decoder's prompt is longer than the context, {limits.context}; compile with more")
    features: Any = source.shape[1:] if source and not limits.source else ()
    buffers = _buffers(limits, vocabulary, memory)
    scratch_bytes = sum(each.size_bytes for each in buffers)
    lists = ("suppressed", "suppressed_first", "forced_first", "forced_last")
    within: dict[str, Any] = {x: [t for t in getattr(defaults, x) if 0 <= t < vocabulary] for x in lists}
    if outside := [t for t in (*defaults.forced_first, *defaults.forced_last) if not 0 <= t < vocabulary]:
        raise InputError(f"the generation config forces the token {outside[0]}, but there are only {vocabulary}")
    return {
        "decoder": decoder,
        "encoder": encoder,
        "units": list(units.values()),
        "limits": limits,
        "defaults": replace(defaults, **within),
        "vocabulary": vocabulary,
        "ports": ports,
        "memory": memory,
        "features": features,
        "feature_count": math.prod(features),
        "buffers": buffers,
        "scratch_bytes": scratch_bytes,
        # The encoder is done before the decoder starts, so they take turns in one arena.
        "arena_bytes": scratch_bytes + max(unit.arena_bytes for unit in units.values()),
        "thread_bytes": max(unit.thread_bytes for unit in units.values()),
        "alignment_bytes": ALIGNMENT_BYTES,
        "length_axes": [_length_axis(port) for port in decoder.ports.state],
        "listed": lambda items: "\n    ".join(wrapped(", ".join(map(str, items)))),
    }


def _buffers(limits: Limits, vocabulary: int, memory: Sequence[Port]) -> list[_Buffer]:
    context = limits.context
    buffers = [
        _Buffer("int64_t", "tokens", 2 * context + 1, "the result, in which padding may take no room of the context"),
        _Buffer("int64_t", "sequence", context + 1, "what the decoder reads of them"),
        _Buffer("int64_t", "mask", context + 1, "0 where that is padding"),
        _Buffer("int64_t", "cached", context, "the token of each row of the cache, or -1 for padding"),
        _Buffer("int64_t", "chosen", context, "the tokens of one call of the decoder"),
        _Buffer("double", "uniforms", context, "a random number for each of them"),
        _Buffer("uint32_t", "twister", _TWISTER_WORDS, "the state of the random numbers"),
        _Buffer("float", "logits", vocabulary, "of the last token"),
        _Buffer("float", "bias", vocabulary, "minus infinity for a token that cannot come next"),
        _Buffer("bool", "seen", vocabulary, "the tokens that the repetition penalty applies to"),
        _Buffer("bool", "is_end", vocabulary, "the end tokens"),
    ]
    if limits.is_padded:
        buffers.append(_Buffer("int64_t", "positions", context, "which count the tokens that are no padding"))
    if limits.source:
        buffers += [_Buffer("int64_t", x, max(limits.source, 2), "of the encoder") for x in ("source", "source_mask")]
    return buffers + [_Buffer("char", f"memory{i}", port.most_bytes, str(port)) for i, port in enumerate(memory)]


def _length_axis(cache: Port) -> int:
    """Lowering it must keep the first rows where they lie, so only one sequence or one head may come before it."""
    names = [dim.name if isinstance(dim, S.Sym) else dim for dim in cache.shape]
    if "length" not in names or not set(names[: names.index("length")]) <= {1, "batch"}:
        raise UnsupportedError(
            f"the state {cache} is no cache that is appended in place, which an export of a generator needs; "
            "compile it without a shared arena"
        )
    return names.index("length")
