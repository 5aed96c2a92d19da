"""The processes that run one module together: their collectives, and how they agree on each call and each error.

All ranks must issue the same collectives in the same order. So a rank raises an error of its own only where the others'
next collective is `agree`, and it then joins that one to tell them.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed

from nox import errors
from nox.errors import DeviceError, InputError, NoxError

_SAMPLED = 4096  # elements of each tensor that ranks compare
_TOLERANCE = 1e-4  # of the summary of floats, which each rank may have computed with its own rounding
_GOING_ON = "going on"
_by_group: weakref.WeakValueDictionary[Any, Ranks] = weakref.WeakValueDictionary()


class Claim(NamedTuple):
    """Something that must be equal on all ranks, and the error if it is not."""

    text: str
    error: type[NoxError]
    problem: str


class Ranks:
    """One for each process group, so that the modules on it take turns."""

    def __init__(self, mesh: Any) -> None:
        self.group = mesh.get_group()
        self.rank, self.count = self.group.rank(), self.group.size()
        is_cuda = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        self._lock = threading.RLock()
        self._is_interrupted = self._is_settled = self._is_together = False
        self._postponed: Exception | None = None
        self._loss: str | None = None  # why the group cannot be used any more

    @classmethod
    def of(cls, mesh: Any) -> Ranks:
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(mesh, Ranks):
            return mesh
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1 or mesh.get_coordinate() is None:
            raise InputError(
                f"mesh is {mesh!r}, but must be a one-dimensional DeviceMesh with this process in it, such as "
                "init_device_mesh('cpu', (world_size,)); only nox.plan takes a number of ranks"
            )
        if (found := _by_group.get(mesh.get_group())) is None:
            found = _by_group[mesh.get_group()] = cls(mesh)
        return found

    def all_to_all(self, sent: torch.Tensor, received: torch.Tensor) -> Started:
        """Row `i` of each goes to rank `i`, or comes from it."""
        as_bytes = (x.view(-1).view(torch.uint8) for x in (received, sent))
        return Started(self, (lambda: self.group.alltoall_base(*as_bytes, [], [])) if sent.numel() else None)

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Started:
        options = distributed.AllreduceOptions()
        options.reduceOp = getattr(distributed.ReduceOp, op.upper())
        return Started(self, (lambda: self.group.allreduce([tensor], options)) if tensor.numel() else None)

    def gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked."""
        sent = tensor.to(self.device).expand(self.count, *tensor.shape).contiguous()
        self.all_to_all(sent, received := torch.empty_like(sent)).wait()
        return received.to(tensor.device)

    def first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor."""
        own = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        if own.numel():
            Started(self, lambda: self.group.broadcast(own.view(-1).view(torch.uint8), 0)).wait()
        return own.to(tensor.device)

    @contextlib.contextmanager
    def seeded_alike(self, devices: Collection[torch.device]) -> Iterator[None]:
        """Inside, torch's generators give all ranks the same numbers, which follow from rank 0's."""
        seed, gpus = int(self.first(torch.randint(2**62, ()))), [x.index for x in devices if x.type == "cuda"]
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(seed)
            yield

    def objects(self, own: Any) -> list[Any]:
        """Every rank's small Python object."""
        found: list[Any] = [None] * self.count
        on_gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with self.transport(), on_gpu:  # torch sends objects from the current GPU
            distributed.all_gather_object(found, own, self.group)
        return found

    def doing(self, what: str) -> Claim:
        return Claim(what, InputError, "every rank must make the same calls in the same order")

    @contextlib.contextmanager
    def together(self, defers_interrupts: bool = True) -> Iterator[None]:
        """For work that calls `agree`. An error on one rank is raised on all, and Ctrl-C waits for an agreement."""
        with self._lock:
            if self._is_together:
                yield
                self._is_settled = False  # the outer work goes on
                return
            handler = signal.getsignal(signal.SIGINT)
            is_main = threading.current_thread() is threading.main_thread()
            defers = defers_interrupts and is_main and handler is signal.default_int_handler
            try:
                self._is_together, self._is_settled, self._postponed = True, False, None
                if defers:
                    signal.signal(signal.SIGINT, lambda *_: setattr(self, "_is_interrupted", True))
                yield
            except BaseException as error:
                if not (self._is_settled or self._loss) and (defers_interrupts or isinstance(error, Exception)):
                    self._compare((), 0, error)
                raise
            finally:
                self._is_together, is_interrupted, self._is_interrupted = False, self._is_interrupted, False
                if defers:
                    signal.signal(signal.SIGINT, handler)
            if is_interrupted:
                raise KeyboardInterrupt

    def agree(self, claims: Sequence[Claim] = (), tensors: Sequence[torch.Tensor] = (), is_last: bool = False) -> None:
        """Raises on all ranks if one has an error, or if their claims or samples of their tensors differ.

        After the last agreement of some work, an error is a rank's own.
        """
        if self._is_interrupted:
            raise KeyboardInterrupt
        if error := self._postponed:
            self._postponed = None
            raise error
        exact, summary = _summarised(tensors)
        self._is_settled = True
        self._compare([*claims, Claim(exact, InputError, _OTHER_VALUES)], summary, None)
        self._is_settled = is_last

    def _compare(self, claims: Sequence[Claim], summary: float, error: BaseException | None) -> None:
        """One small exchange if all is well. A rank that has an error returns, to raise it."""
        texts = [claim.text for claim in claims]
        code = -1 if error else zlib.crc32(repr(texts).encode())
        rows = self.gathered(torch.tensor([code, summary], dtype=torch.float64)).tolist()
        if all(row[0] == code >= 0 for row in rows):
            if max(row[1] for row in rows) - min(row[1] for row in rows) > _TOLERANCE:
                raise InputError(_OTHER_VALUES)
            return
        reports = self.objects((error and (type(error).__name__, str(error)), texts))
        if error:
            return
        for rank, (failure, _) in enumerate(reports):
            if failure:
                raise _error_from(rank, *failure)
        for place, claim in enumerate(claims):
            theirs = [others[place] if place < len(others) else _GOING_ON for _, others in reports]
            if other := next((rank for rank, text in enumerate(theirs) if text != theirs[0]), None):
                shown = f": rank 0 has {theirs[0]}, and rank {other} has {theirs[other]}"
                raise claim.error(claim.problem + ("" if claim.problem is _OTHER_VALUES else shown))
        raise DeviceError("the ranks are at different steps; every rank must make the same calls in the same order")

    def postpone(self, error: Exception) -> None:
        """For an error that arises between two collectives. The next agreement raises it."""
        self._postponed = self._postponed or error

    def leave(self, error: Exception) -> None:
        """For one after which this rank cannot reach the next agreement. The others wait until the group's timeout."""
        self._loss = f"rank {self.rank} could not finish a call; start all ranks again ({error})"

    def require_alive(self) -> None:
        if self._loss:
            raise DeviceError(self._loss)

    @contextlib.contextmanager
    def transport(self) -> Iterator[None]:
        """After a failed collective nobody knows how far the others have come, so the group is given up."""
        self.require_alive()
        try:
            yield
        except (RuntimeError, ValueError) as error:
            self._loss = (
                f"rank {self.rank} has lost the other ranks, because one has ended or did not answer within the "
                f"group's timeout; start all of them again ({error})"
            )
            raise DeviceError(self._loss) from error


class Started:
    """A collective that is under way. One of no elements has nothing to do."""

    def __init__(self, ranks: Ranks, start: Callable[[], Any] | None) -> None:
        with ranks.transport():
            self._ranks, self._work = ranks, start() if start else None

    def wait(self) -> None:
        if self._work is not None:
            with self._ranks.transport():
                self._work.wait()


_OTHER_VALUES = (
    "the ranks were given different values, but each must get the same whole tensors; "
    "use no DistributedSampler, and seed every rank alike"
)


def _summarised(tensors: Sequence[torch.Tensor]) -> tuple[str, float]:
    """A checksum of the integers in a sample of each tensor, and a number that follows the floats smoothly."""
    checksum, summary = 0, 0.0
    for tensor in (x for x in tensors if x.numel()):
        sample = tensor.reshape(-1)[:: -(-tensor.numel() // _SAMPLED) | 1].cpu()
        if not sample.is_floating_point():
            checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
            continue
        squashed = sample.double().nan_to_num(0.5, 3, -3).asinh()  # so that a mask of -1e38 does not drown the rest
        weighted = squashed * torch.arange(1, len(sample) + 1, dtype=torch.float64).sin()
        size = weighted.norm().item() + 1e-30
        summary += weighted.sum().item() / size + torch.tensor(size, dtype=torch.float64).log().item()
    return str(checksum), summary


def _error_from(rank: int, kind: str, message: str) -> BaseException:
    if kind == "KeyboardInterrupt":
        return KeyboardInterrupt(f"on rank {rank}")
    if isinstance(own := getattr(errors, kind, None), type):
        return own(f"{message} (on rank {rank})")  # type: ignore[no-any-return]
    return DeviceError(f"rank {rank} raised {kind}: {message}")
