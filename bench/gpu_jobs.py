"""Runs jobs in worker processes that may crash, hang or lose their CUDA context, and tells what became of each.

Workers list the same jobs in the same order, claim them through a folder, and append what they learn to a file there.
A worker that ends in a job, or leaves after one, is replaced while jobs remain.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
Results = dict[str, Figures]
"""By job, in their order. Each has a `status`: one of those below, or what the worker gave it."""

NOT_REACHED, RUNNING, CUT_OFF, CRASHED, HUNG = "not reached", "running", "cut off", "crashed", "hung"
WORKER = "the worker itself"  # stands for a job in the results if a worker fails outside any
POLL_SECONDS = 0.2
_NEXT_JOB = "\f"  # in the output of a worker
_VARIABLE = "NOX_GPU_CHECK_NOTES"


def note(job: str, **facts: Any) -> None:
    """In a worker: adds to the job's results. Any status but RUNNING ends the job."""
    _append({job: facts})


def claim(jobs: Sequence[str]) -> Iterator[str]:
    """In a worker: the jobs that no other has taken, for as long as the parent lives."""
    folder, parent = Path(os.environ[_VARIABLE]).parent, os.getppid()
    _append({job: {} for job in jobs})
    for place, job in enumerate(jobs):
        try:
            (folder / f"{place}.claimed").touch(exist_ok=False)
        except FileExistsError:
            continue
        print(_NEXT_JOB, end="", flush=True)
        note(job, status=RUNNING)
        yield job
        if os.getppid() != parent:
            return


def serve(jobs: Mapping[str, Callable[[], Iterator[Figures]]]) -> None:
    """In a worker: takes measurements, and notes their figures as they come."""
    for job in claim(list(jobs)):
        try:
            for figures in jobs[job]():
                note(job, **figures)
            note(job, status="ok")
        except Exception:
            note(job, status="failed", output=traceback.format_exc(limit=-3))
        if gpu_error():
            break


def gpu_error() -> str | None:
    """Waits for the GPU. After a kernel has crashed, every later use of it in this process gives the same error."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


def excerpt(text: str) -> str:
    """The cause of an error may stand at either end: a kernel's source follows it, and a crash lists the callers."""
    return text if len(text) <= 5000 else f"{text[:3500]}\n...\n{text[-1500:]}"


def _append(results: Results) -> None:
    with open(os.environ[_VARIABLE], "a") as file:
        print(json.dumps(results), file=file)


class _Worker:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stem: Path) -> None:
        self._notes, self._log = stem.with_suffix(".notes"), stem.with_suffix(".log")
        self._notes.touch()
        self._lines_read = 0
        self.job: str | None = None
        self.since, self.has_worked = time.monotonic(), False
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *command],
                env={**environment, _VARIABLE: str(self._notes)},
                cwd=Path(__file__).parents[1],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def read_into(self, results: Results) -> bool:
        """Tells whether there was news."""
        lines = self._notes.read_text().split("\n")[self._lines_read : -1]  # the last may be half written
        self._lines_read += len(lines)
        for line in lines:
            for job, facts in json.loads(line).items():
                results.setdefault(job, {"status": NOT_REACHED}).update(facts)
                if "status" in facts:
                    self.job, self.since = job if facts["status"] == RUNNING else None, time.monotonic()
                    self.has_worked |= facts["status"] == RUNNING
        return bool(lines)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with the compilers that it started
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            self.process.wait(5)

    def blame(self, status: str, results: Results) -> None:
        output = excerpt(self._log.read_text(errors="replace").rpartition(_NEXT_JOB)[2])
        results.setdefault(self.job or WORKER, {}).update(status=status, exit=self.process.returncode, output=output)


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    *,
    processes: int,
    deadline: float,
    job_seconds: float,
    on_news: Callable[[Results], None],
    overdue: str = HUNG,
) -> None:
    """Runs Python with these arguments as the workers, until the jobs are done or `time.monotonic` is at `deadline`.

    A job that takes more than `job_seconds` is stopped, and gets the status `overdue`.
    """
    folder.mkdir()
    results: Results = {}
    started: list[_Worker] = []

    def start() -> _Worker:
        started.append(_Worker(command, environment, folder / f"worker_{len(started)}"))
        return started[-1]

    workers: list[_Worker] = []
    try:
        workers += (start() for _ in range(processes) if time.monotonic() < deadline)
        while workers and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            ended = [worker.process.poll() is not None for worker in workers]  # first, so that no last note is missed
            has_news = sum(worker.read_into(results) for worker in workers) > 0
            for worker, has_ended in list(zip(workers, ended)):
                if not has_ended and time.monotonic() - worker.since < job_seconds:
                    continue
                worker.stop()
                workers.remove(worker)
                if worker.job or (worker.process.returncode and not worker.has_worked):
                    worker.blame(CRASHED if has_ended else overdue, results)
                    has_news = True
                if worker.has_worked and any(each["status"] == NOT_REACHED for each in results.values()):
                    workers.append(start())
            if has_news:
                on_news(results)
    finally:
        for worker in workers:
            worker.stop()
            worker.read_into(results)
            if worker.job:
                results[worker.job]["status"] = CUT_OFF
        on_news(results)
