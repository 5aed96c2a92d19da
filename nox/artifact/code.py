"""One device's kernels in an artifact: their sources, how they are built, and what was built."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nox.artifact.folder import Json, Reader, Writer
from nox.errors import CompileError, UnsupportedError
from nox.runtime.compiled import CRecipe, CudaRecipe
from nox.runtime.cpu.native import NativeBinary
from nox.runtime.cuda.gpu import Cubins
from nox.runtime.cuda.launch import Cubin
from nox.runtime.executable import Binary
from nox.runtime.listing import KernelInfo
from nox.runtime.triton_device import Entry, Interpreted


@dataclass(frozen=True)
class Code:
    binary: Binary
    kernels: Sequence[KernelInfo]
    recipe: CRecipe | CudaRecipe | None
    compilations: int = 0


def write(writer: Writer, folder: str, code: Code) -> Json:
    binary, recipe = code.binary, code.recipe
    if isinstance(binary, NativeBinary) and isinstance(recipe, CRecipe):
        return _write_c(writer, folder, code.kernels, binary, recipe)
    if isinstance(binary, Cubins) and isinstance(recipe, CudaRecipe):
        return _write_cuda(writer, folder, code.kernels, binary, recipe)
    if isinstance(binary, Interpreted):
        return {"backend": "triton", "kernels": [_write_entry(k, binary.entries[k.name]) for k in code.kernels]}
    raise UnsupportedError(f"an artifact cannot hold kernels of the kind {type(binary).__name__}; pickle the module")


def read(reader: Reader, record: Json, source: str) -> Code:
    """Builds the kernels from their source if the reader allows edits, and otherwise takes what was built."""
    if record["backend"] == "c":
        return _read_c(reader, record)
    sources = top_level(source)
    if missing := [each["name"] for each in record["kernels"] if each["name"] not in sources]:
        raise CompileError(f"module.py no longer defines the kernels {missing}; keep their names and parameters")
    kernels = [KernelInfo(each["name"], sources[each["name"]], tuple(each["ops"])) for each in record["kernels"]]
    entries = {k["name"]: Entry(tuple(k["types"]), k["num_warps"], k["num_stages"]) for k in record["kernels"]}
    if "architectures" not in record:
        return Code(Interpreted(entries), kernels, None)
    return _read_cuda(reader, record, kernels, entries, sources)


def top_level(source: str) -> dict[str, str]:
    """The text of each top-level statement: of a function by its name, and of anything else by its line number."""
    lines, found = source.split("\n"), {}
    for node in ast.parse(source, "module.py").body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        name = node.name if isinstance(node, ast.FunctionDef) else str(first)
        found[name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def _write_c(writer: Writer, folder: str, kernels: Sequence[KernelInfo], binary: NativeBinary, recipe: CRecipe) -> Json:
    return {
        "backend": "c",
        "architectures": [
            {
                "name": name,
                "features": sorted(features),
                "flags": list(recipe.flags[name]),
                "prelude": writer.add(f"{folder}/{name}/prelude.h", recipe.preludes[name]),
                "library": writer.add(f"{folder}/{name}/kernels.so", image),
            }
            for name, (features, image) in binary.libraries.items()
        ],
        "kernels": [
            {"name": k.name, "source": writer.add(f"{folder}/kernels/{k.name}.c", k.source), "ops": k.ops}
            for k in kernels
        ],
        "runs": writer.add(f"{folder}/runs.c", recipe.runs),
        "tiles": writer.add(f"{folder}/tiles.c", recipe.tiles) if recipe.tiles else None,
    }


def _read_c(reader: Reader, record: Json) -> Code:
    architectures = record["architectures"]
    kernels = [KernelInfo(each["name"], reader.text(each["source"]), tuple(each["ops"])) for each in record["kernels"]]
    recipe = CRecipe(
        {kernel.name: kernel.source for kernel in kernels},
        reader.text(record["runs"]),
        reader.text(record["tiles"]) if record["tiles"] else "",
        {each["name"]: reader.text(each["prelude"]) for each in architectures},
        {each["name"]: tuple(each["flags"]) for each in architectures},
    )
    features = {each["name"]: frozenset(each["features"]) for each in architectures}
    if reader.allows_edits:
        from nox.artifact import rebuild

        images, compilations = rebuild.libraries(recipe)
        features |= rebuild.portable_features()
    else:
        images, compilations = {each["name"]: reader.data(each["library"]) for each in architectures}, 0
    libraries = {name: (features[name], image) for name, image in images.items()}
    return Code(NativeBinary(libraries), kernels, recipe, compilations)


def _write_entry(kernel: KernelInfo, entry: Entry) -> Json:
    launch = {"types": entry.types, "num_warps": entry.num_warps, "num_stages": entry.num_stages}
    return {"name": kernel.name, **launch, "ops": kernel.ops}


def _write_cuda(writer: Writer, folder: str, kernels: Sequence[KernelInfo], binary: Cubins, recipe: CudaRecipe) -> Json:
    def built(capability: int, cubin: Cubin, ptx: str) -> Json:
        stem = f"{folder}/sm_{capability}/{cubin.name}"
        files = {"cubin": writer.add(f"{stem}.cubin", cubin.image), "ptx": writer.add(f"{stem}.ptx", ptx)}
        return files | {
            "hidden_pointers": cubin.hidden_pointers,
            "threads": cubin.threads,
            "shared_bytes": cubin.shared_bytes,
        }

    return {
        "backend": "triton",
        "architectures": [
            {
                "name": f"sm_{capability}",
                "capability": capability,
                "shared_bytes": recipe.shared_bytes[capability],
                "kernels": [built(capability, *pair) for pair in zip(cubins, recipe.ptx[capability], strict=True)],
            }
            for capability, cubins in binary.builds.items()
        ],
        "kernels": [
            _write_entry(k, binary.entries[k.name])
            | {"divisibility": recipe.divisibility[k.name], "registers": k.registers, "spill_bytes": k.spill_bytes}
            for k in kernels
        ],
        "uses_cudnn": binary.uses_cudnn,
        "debug": binary.debug,
    }


def _read_cuda(
    reader: Reader, record: Json, kernels: Sequence[KernelInfo], entries: dict[str, Entry], sources: dict[str, str]
) -> Code:
    divisibility = {each["name"]: tuple(each["divisibility"]) for each in record["kernels"]}
    room = {card["capability"]: card["shared_bytes"] for card in record["architectures"]}
    first = next(iter(room))  # `module.kernels` describes this one
    if reader.allows_edits:
        from nox.artifact import rebuild

        built = rebuild.cubins(sources, entries, divisibility, room)
        cubins = {capability: [x.cubin for x in each] for capability, each in built.items()}
        ptx = {capability: [x.ptx for x in each] for capability, each in built.items()}
        resources = [(x.registers, x.spill_bytes) for x in built[first]]
        compilations = sum(x.is_new for each in built.values() for x in each)
    else:
        saved = {card["capability"]: card["kernels"] for card in record["architectures"]}
        cubins = {
            capability: [
                Cubin(name, reader.data(x["cubin"]), entry.types, x["hidden_pointers"], x["threads"], x["shared_bytes"])
                for (name, entry), x in zip(entries.items(), each)
            ]
            for capability, each in saved.items()
        }
        ptx = {capability: [reader.data(x["ptx"]).decode() for x in each] for capability, each in saved.items()}
        resources, compilations = [(each["registers"], each["spill_bytes"]) for each in record["kernels"]], 0
    kernels = [
        replace(
            k, ptx=text, cubin=cubin.image, registers=registers, spill_bytes=spills, shared_bytes=cubin.shared_bytes
        )
        for k, cubin, text, (registers, spills) in zip(kernels, cubins[first], ptx[first], resources)
    ]
    binary = Cubins(entries, cubins, record["uses_cudnn"], record["debug"])
    return Code(binary, kernels, CudaRecipe(divisibility, room, ptx), compilations)
