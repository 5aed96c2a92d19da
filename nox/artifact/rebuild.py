"""Builds an artifact's kernels from its sources, edited or not, for the architectures that it was saved for."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from nox.codegen.c import toolchain
from nox.errors import CompileError
from nox.runtime.compiled import CRecipe
from nox.runtime.triton_device import Entry

if TYPE_CHECKING:
    from nox.codegen.triton.build import Built


def libraries(recipe: CRecipe) -> tuple[dict[str, bytes], int]:
    """The library for each architecture, and how many kernels had to be built."""

    def located(name: str, text: str) -> str:
        """The compiler's messages then name the file and the line that the user sees."""
        return text and f'\n#line 1 "{name}"\n{text}\n'

    kernels = [located(f"kernels/{name}.c", source) for name, source in recipe.kernels.items()]
    runs, tiles = located("runs.c", recipe.runs), located("tiles.c", recipe.tiles)
    built = {
        name: toolchain.build_sources(located(f"{name}/prelude.h", prelude), kernels, runs, tiles, recipe.flags[name])
        for name, prelude in recipe.preludes.items()
    }
    return {name: image for name, (image, _) in built.items()}, len(kernels) * sum(new for _, new in built.values())


def portable_features() -> dict[str, frozenset[str]]:
    """Portable code needs the kind of machine that built it, which is now this one."""
    return {each.name: each.features for each in toolchain.architectures(["portable"])}


def cubins(
    statements: Mapping[str, str],
    entries: Mapping[str, Entry],
    divisibility: Mapping[str, Sequence[int]],
    shared_bytes: Mapping[int, int],
) -> dict[int, list[Built]]:
    """The kernels for each compute capability. Each is built with whatever else the module's top level holds."""
    from nox.codegen.triton.build import build_cubins
    from nox.codegen.triton.spec import Card, Parameter, PrintedKernel

    common = [text for name, text in statements.items() if name not in (*entries, "instantiate")]
    kernels = []
    for name, entry in entries.items():
        (function,) = ast.parse(statements[name]).body
        assert isinstance(function, ast.FunctionDef)
        names = [each.arg for each in function.args.args]
        if len(names) != len(entry.types):
            raise CompileError(f"{name} now has {len(names)} parameters, but is launched with {len(entry.types)}")
        parameters = tuple(Parameter(*each, "dim") for each in zip(names, entry.types, divisibility[name]))
        source = "\n".join([*common, statements[name], ""])
        kernels.append(PrintedKernel(name, source, parameters, (), entry.num_warps, entry.num_stages))
    cards = [Card(capability, room, processors=1) for capability, room in shared_bytes.items()]
    built = iter(build_cubins([(kernel, card) for card in cards for kernel in kernels]))
    return {card.capability: [next(built) for _ in kernels] for card in cards}
