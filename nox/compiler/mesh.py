"""The options `mesh` and `shard`: which part this process compiles, and with whom."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch

from nox.codegen.agreements import effects_of
from nox.codegen.target import Options
from nox.compiler import pipeline
from nox.compiler.job import Job
from nox.errors import InputError, UnsupportedError
from nox.graph.graph import Graph
from nox.ops.collectives import Member
from nox.runtime.compiled import Compiled
from nox.runtime.program import Program
from nox.runtime.ranks import Claim, Ranks
from nox.runtime.shared_instance import same_program
from nox.sharding.splitting import Request


@dataclass(frozen=True)
class Mesh:
    member: Member
    ranks: Ranks | None  # None on one device, and on paper
    shard: Any

    @classmethod
    def of(cls, mesh: Any, shard: Any, may_be_number: bool = False) -> Mesh:
        if mesh is None:
            if shard:
                raise InputError("shard says how to split among the ranks of a mesh, so it needs mesh=")
            return cls(Member(0, 1), None, None)
        if may_be_number and isinstance(mesh, Integral) and not isinstance(mesh, bool):
            if int(mesh) < 1:
                raise InputError(f"mesh is {mesh}, but there must be at least one rank")
            return cls(Member(0, int(mesh)), None, shard)
        ranks = Ranks.of(mesh)
        return cls(Member(ranks.rank, ranks.count), ranks, shard)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[Mesh]:
        """If one rank cannot compile, all raise its error. The block must end with `built`."""
        with self.ranks.together(defers_interrupts=False) if self.ranks else contextlib.nullcontext():
            yield self

    def placed(self, options: Options) -> Options:
        """On a mesh of GPUs, each rank takes its current one."""
        is_on_gpu = self.ranks is not None and self.ranks.device.type == "cuda" and options.device in (None, "cuda")
        return replace(options, device=str(self.ranks.device)) if self.ranks and is_on_gpu else options

    def request(self, graph: Graph, trained: Mapping[str, Collection[str]] | None = None) -> Request:
        return Request(self.member, self.shard, weights_by_name(graph) if self.shard else {}, trained)

    def built(self, jobs: Sequence[Job]) -> list[Compiled]:
        compiled = pipeline.build(jobs)
        if self.ranks:
            claims = [same_program(job.parted.sharding.checksum) for job in jobs if job.parted]
            self.ranks.agree([self.ranks.doing("a compilation"), *claims, _same_effects(compiled)], is_last=True)
        return compiled


def _same_effects(compiled: Sequence[Compiled]) -> Claim:
    """Each rank runs the passes on its own part. If they dropped a collective on one alone, a call would hang."""
    versions = (version for x in compiled if isinstance(x.program, Program) for version in x.program.versions)
    checksum = zlib.crc32(repr([list(effects_of(version.steps)) for version in versions]).encode())
    problem = (
        "the ranks would not make the same exchanges, as when a branch always has a bad index in one rank's part; "
        "correct that branch, or keep its tensors whole with shard="
    )
    return Claim(f"the exchanges {checksum:08x}", UnsupportedError, problem)


def weights_by_name(graph: Graph) -> dict[str, torch.Tensor]:
    """The constants that `shard` may name."""
    tensors = (x for part in graph.walk() for op in part.ops for x in op.inputs)
    values = ((x.name, graph.declare(x) if x.is_declared else x.value) for x in tensors)
    return {name: x.constant for name, x in values if x is not None and x.constant is not None}
