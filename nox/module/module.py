"""`Module`: a compiled graph, as its user sees it. Loading one must not import the compiler, so neither does this."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nox.artifact import archive
from nox.dtypes import DataType
from nox.errors import DeviceError, InputError, UnknownNameError, UnsupportedError
from nox.memory.plan import Plan
from nox.runtime.arguments import in_order
from nox.runtime.compiled import Compiled
from nox.runtime.cpu.native import require_threads, usable_threads
from nox.runtime.instance import Instance
from nox.runtime.listing import KernelInfo, LibraryCall
from nox.runtime.results import Outputs
from nox.runtime.signature import TensorSpec
from nox.utils.devices import device_name
from nox.utils.named import Named

if TYPE_CHECKING:  # what a call does not need is imported where it is used, so that loading stays quick
    from nox.module.warm_up import LibraryWorkspace
    from nox.runtime.profile import Profile
    from nox.runtime.ranks import Ranks
    from nox.symbolic.domain import Domain

HIDDEN_STATE_PREFIX = "_nox"


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: tuple[Any, ...]  # ints and sympy expressions
    dtype: DataType
    device: str


@dataclass(frozen=True)
class Stats:
    compilations: int  # kernel builds in this process for this module
    launches: int  # kernels and library calls run in the last call


class Module:
    """A compiled graph. Call it with the inputs, by position or by name, to get a mapping from name to result.

    Results belong to the caller. Calls from several threads take turns; `clone` gives an instance that runs beside it.
    """

    def __init__(
        self,
        compiled: Compiled,
        domain: Domain | Callable[[], Domain],
        aliases: Mapping[str, str],
        threads: int | None = None,
        arena: Any = None,
        eager: bool = True,
        ranks: Ranks | None = None,
    ) -> None:
        self._ranks = ranks if compiled.executable.sharding else None
        with self._together():
            require_threads(threads)
        self.compiled, self._domain = compiled, domain
        self._aliases, self._threads, self._arena = aliases, threads, arena
        self._signature = compiled.executable.signature
        self._input_names = [spec.name for spec in self._signature.inputs]
        self._output_names = [spec.name for spec in self._signature.outputs]
        self._permuted = [spec.name for spec in self._signature.outputs if spec.channels_last]
        self._instance: Instance | None = None
        try:
            with self._together():
                self._load()
        except DeviceError:
            if eager:  # a module that was built for other hardware can still be inspected
                raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Outputs:
        if kwargs or len(args) != len(self._input_names):
            return self._run(self._ordered(args, kwargs), None)
        return self._run(args, None)

    def run(self, inputs: Mapping[Any, Any] | Sequence[Any], out: Any = None) -> Outputs:
        """Calls the module with a dict or a list of inputs. `out` likewise gives tensors to fill."""
        if isinstance(inputs, dict | Mapping):
            return self._run(self._ordered((), inputs), out)
        return self._run(self._ordered(inputs if isinstance(inputs, list | tuple) else [inputs], {}), out)

    def _ordered(self, args: Sequence[Any], named: Mapping[Any, Any]) -> Sequence[Any]:
        if not args and len(named) == len(self._input_names):
            try:
                return [named[name] for name in self._input_names]
            except KeyError:
                pass
        with self._together():
            return in_order(self._signature.inputs, args, named)

    def _together(self) -> contextlib.AbstractContextManager[None]:
        """For what may fail on one rank alone, while the others go on to an agreement."""
        return self._ranks.together() if self._ranks else contextlib.nullcontext()

    def _run(self, arguments: Sequence[Any], out: Any) -> Outputs:
        outputs = Outputs(zip(self._output_names, (self._instance or self._load())(arguments, out)))
        outputs.aliases = self._aliases
        for name in self._permuted:
            outputs[name] = outputs[name].movedim(-1, 1)
        return outputs

    @property
    def instance(self) -> Instance:
        """The arena, the state and the loaded code."""
        return self._instance or self._load()

    @property
    def ranks(self) -> Ranks | None:
        """The processes among which it is split."""
        if (sharding := self.compiled.executable.sharding) and self._ranks is None:
            raise DeviceError(
                f"the module is split among {sharding.ranks} ranks; start that many, as with torchrun, "
                "and on each call nox.load(path, mesh=mesh)"
            )
        return self._ranks

    @property
    def domain(self) -> Domain:
        """A loaded module makes it on first use, because that imports sympy."""
        if callable(self._domain):
            self._domain = self._domain()
        return self._domain

    @property
    def inputs(self) -> Named[Port]:
        return self._ports(self._signature.inputs)

    @property
    def outputs(self) -> Named[Port]:
        return self._ports(self._signature.outputs)

    @property
    def source(self) -> str:
        """The generated Python module."""
        return self.compiled.executable.source

    @property
    def kernels(self) -> Named[KernelInfo]:
        return Named(self.compiled.kernels)

    @property
    def library_calls(self) -> Named[LibraryCall]:
        return Named(self.compiled.library_calls)

    @property
    def plan(self) -> Plan:
        return self.compiled.plan

    @property
    def stats(self) -> Stats:
        return Stats(self.compiled.compilations, self._instance.launches if self._instance else 0)

    @property
    def state(self) -> State:
        """The state tensors by name. Reading one copies it out, and assigning copies in."""
        return State(self.instance)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self.state.update(values)

    def reset_state(self, /, **dims: int) -> None:
        """Starts the state again. It takes the dims of the next call, and `dims` for those that no input has."""
        self.instance.reset_state(dims)

    def truncate_state(self, /, **dims: int) -> None:
        """Keeps the first rows of every state along these dims, as in `truncate_state(length=8)`."""
        self.instance.truncate_state(dims)

    def check_indices(self) -> None:
        """Waits for the GPU, and raises for a bad index that a call has left unreported; see `defer_index_checks`."""
        self.instance.check_indices()

    def warm_up(self, shapes: Sequence[Mapping[Any, int]] | None = None) -> None:
        """Builds the CUDA graphs of the whole domain now. On the CPU there is nothing to do.

        A module that calls cuDNN or cuBLAS also runs on zeros at `shapes`, which lists points of the domain as `gears`
        does; by default they are its top and the gears. That takes those libraries' first-call costs for this thread.
        Its state is kept, and its custom ops are not called.
        """
        from nox.module.warm_up import warm_up

        warm_up(self.instance, None if shapes is None else self._signature.points(shapes) or None)

    @property
    def library_workspace(self) -> dict[str, LibraryWorkspace]:
        """For each GPU, the memory that cuDNN, cuBLAS and TensorRT use outside the arena."""
        from nox.module.warm_up import library_workspace

        return library_workspace(self.instance)

    def profile(self, inputs: Mapping[Any, Any] | Sequence[Any], repeats: int = 5) -> Profile:
        """The time, bytes and arithmetic of each kernel, and on a CPU its share of what the machine can do.

        It runs a clone several times over, so the state stays as it is, but custom ops are called each time.
        """
        if not self.compiled.executable.binaries:
            raise UnsupportedError("the reference back end has no kernels to profile; compile with another")
        if (program := self.compiled.program) is None:
            raise UnsupportedError("this module's `instantiate` was edited, so nox cannot tell its launches apart")
        from nox.codegen.c import compiler, roofline
        from nox.runtime.profile import measure

        twin, threads = self.clone(), usable_threads(self._threads or torch.get_num_threads())
        on_cpu = list(self.instance.code) == ["cpu"] and compiler.find_compiler() is not None

        def call() -> None:
            twin.instance.copy_state_from(self.instance)
            twin.run(inputs)

        return measure(twin.instance, program, call, max(repeats, 1), roofline.cpu_limits(threads) if on_cpu else None)

    def report(self, path: str | os.PathLike[str], inputs: Mapping[Any, Any] | Sequence[Any] | None = None) -> Path:
        """Writes one HTML page that links each node to its kernels, their source and its buffers.

        Given inputs, it also shows the times that `profile` measures on them.
        """
        from nox.module.report import write_report

        return write_report(self.compiled, None if inputs is None else self.profile(inputs), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the artifact, a folder for `nox.load`, without the state. An older one is replaced in one step.

        On a mesh, all ranks call it, and each writes its own part.
        """
        archive.save(path, self.contents, self.ranks)

    def export_c(self, folder: str | os.PathLike[str], name: str = "model") -> Path:
        """Writes a C library that needs no Python, with weights and build files. The state is left out."""
        from nox.codegen.export.folder import export_module

        return export_module(self.compiled, self.domain, folder, name)

    @property
    def contents(self) -> archive.Contents:
        """What an artifact holds of it."""
        return archive.Contents(self.compiled, lambda: self.domain, self._aliases)

    def clone(self) -> Module:
        """A new instance, with its own arena, state and random key, that shares this one's weights and code."""
        return Module(
            self.compiled, self._domain, self._aliases, self._threads, None, self._instance is not None, self._ranks
        )

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_whole()
        compiled = replace(self.compiled, compilations=0)
        return Module, (compiled, self._domain, self._aliases, self._threads, None, False)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self._signature.inputs, self._signature.outputs))
        return f"<Module ({inputs}) -> ({outputs})>"

    def _require_whole(self) -> None:
        if sharding := self.compiled.executable.sharding:
            raise UnsupportedError(
                f"the module is split among {sharding.ranks} ranks, so one of them cannot pickle or copy it; "
                "on all ranks, call clone(), or save(path) and nox.load(path, mesh=mesh)"
            )

    def _ports(self, specs: Sequence[TensorSpec]) -> Named[Port]:
        return Named(Port(s.name, tuple(map(self.domain.spell, s.dims)), s.dtype, s.device) for s in specs)

    def _load(self) -> Instance:
        arenas, sizes = self._arena, self.compiled.executable.arena_bytes
        if isinstance(arenas, Mapping):
            arenas = {device_name(device): buffer for device, buffer in arenas.items()}
        elif arenas is not None:
            arenas = {max(sizes, key=lambda device: (sizes[device], device)): arenas}
        if unused := set(arenas or ()) - set(sizes):
            raise InputError(f"an arena was given for {sorted(unused)}, but the module uses {list(sizes)}")
        with torch.inference_mode(False):
            self._instance = self._new_instance(arenas)
        return self._instance

    def _new_instance(self, arenas: Mapping[str, torch.Tensor] | None) -> Instance:
        executable = self.compiled.executable
        if (ranks := self.ranks) is None:
            return Instance(executable, self._threads, arenas)
        from nox.runtime.shared_instance import SharedInstance

        return SharedInstance(executable, ranks, self._threads, arenas)


class State(MutableMapping[str, torch.Tensor]):
    """A module's state tensors."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        specs = enumerate(instance.signature.state)
        self._places = {spec.name: i for i, spec in specs if not spec.name.startswith(HIDDEN_STATE_PREFIX)}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._instance.read_state(self._place(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Assigns all of these, or if one is refused, none."""
        with self._instance.together():
            self._instance.write_state({self._place(name): value for name, value in dict(other, **named).items()})

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def _place(self, name: str) -> int:
        if name not in self._places:
            raise UnknownNameError(f"there is no state named {name!r}; the module has {list(self)}")
        return self._places[name]

    def __delitem__(self, name: str) -> None:
        raise InputError(f"the state {name!r} cannot be removed; reset_state() starts it again")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return repr(dict(self))
