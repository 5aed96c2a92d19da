"""The artifact of a module that is split: a folder for each rank, under a manifest that gives their number.

Each rank writes and reads only its own part, so ranks need no common file system.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, convert, to_builtins

from nox.artifact import folder
from nox.artifact.folder import Json, Reader, Writer, part_name
from nox.errors import DeviceError, InputError, ModelError
from nox.runtime.stored import Count

if TYPE_CHECKING:
    from nox.runtime.ranks import Ranks

T = TypeVar("T")


class Part(Struct):
    rank: Count
    ranks: Count
    save: str  # drawn anew by each save, as two checkpoints of one training step have the same program


def save(path: str | os.PathLike[str], ranks: Ranks, write: Callable[[Writer], Json]) -> None:
    """`write` adds this rank's files and gives its manifest. Nothing is replaced until all have written theirs."""
    with ranks.together(), folder.drafting(path) as (target, draft):
        ranks.agree([ranks.doing("a save")])
        offers = ranks.objects((uuid.uuid4().hex, target.name, draft.name))
        writer = Writer(draft / part_name(ranks.rank))
        writer.finish({"part": to_builtins(Part(ranks.rank, ranks.count, offers[0][0])), **write(writer)})
        # The ranks that see each other's drafts share a file system, and the first of them replaces the folder.
        drafts = {rank: target.parent / name for rank, (_, to, name) in enumerate(offers) if to == target.name}
        near = [each / part_name(rank) for rank, each in drafts.items() if each.is_dir()]
        is_first = near[0] == writer.path
        ranks.agree()
        if is_first:
            for each in near[1:]:
                each.rename(draft / each.name)
            Writer(draft).finish({"ranks": ranks.count})
            folder.strangers_for(draft, target)  # refuses while no rank has replaced anything
        ranks.agree()
        if is_first:
            folder.put_in_place(draft, target)
        ranks.agree(is_last=True)


def reading(ranks: Ranks | None, path: str | os.PathLike[str], allows_edits: bool, read: Callable[[Reader], T]) -> T:
    """What `read` makes of this rank's part, or without ranks of an artifact that is not split."""
    if ranks is None:
        return folder.reading(path, allows_edits, lambda reader: read(_own_part(reader, 0, 1)))
    from nox.runtime.ranks import Claim

    def read_part(reader: Reader) -> tuple[Part | None, T]:
        own = _own_part(reader, ranks.rank, ranks.count)
        return part_of(own), read(own)

    part, result = folder.reading(path, allows_edits, read_part)
    problem = "the ranks' parts are of different saves; give every rank the same artifact, or save it again"
    ranks.agree([ranks.doing("a load"), Claim(f"the save {part.save[:12] if part else None}", ModelError, problem)])
    return result


@contextlib.contextmanager
def loading(mesh: Any, device: Any) -> Iterator[tuple[Ranks | None, Any]]:
    """The ranks, which all raise an error of the block, and the device. On GPUs, each takes its current one."""
    if mesh is None:
        yield None, device
        return
    from nox.runtime.ranks import Ranks

    ranks = Ranks.of(mesh)
    with ranks.together(defers_interrupts=False):
        yield ranks, ranks.device if ranks.device.type == "cuda" and device in (None, "cuda") else device
        ranks.agree(is_last=True)


def part_of(reader: Reader) -> Part | None:
    with folder.blaming_manifest():
        return convert(reader.manifest.get("part"), Part | None)


def parts_here(path: str | os.PathLike[str]) -> list[Path]:
    """The folders of the parts that this file system has, or that of an artifact that is not split."""
    reader = Reader(path)
    if "ranks" not in reader.manifest:
        return [Path(path)]
    return folder.parts_in(reader.path) or [reader.path / part_name(0)]


def _own_part(reader: Reader, rank: int, ranks: int) -> Reader:
    where, part = repr(str(reader.path)), part_of(reader)
    saved = part.ranks if part else reader.manifest.get("ranks", 1)
    if saved != ranks and ranks == 1:
        raise InputError(
            f"{where} was saved for {saved} ranks; start that many, as with torchrun, and load it on each with mesh="
        )
    if saved != ranks:
        raise DeviceError(
            f"{where} was saved for {'one process' if saved == 1 else f'{saved} ranks'}, but the mesh has {ranks}; "
            f"load it with {'no mesh' if saved == 1 else f'a mesh of {saved}'}, or compile the model for this one"
        )
    if part and part.rank != rank:
        raise ModelError(f"{where} is the part of rank {part.rank}, and this is rank {rank}; load the folder above it")
    if part or ranks == 1:
        return reader
    if not (own := reader.path / part_name(rank)).is_dir():
        raise ModelError(f"{where} lacks the part of rank {rank}; copy the folder {own.name} from where it was saved")
    return _own_part(Reader(own, reader.allows_edits), rank, ranks)
