"""Calls functions in another process, so that a crash or a hang is only a result."""

import faulthandler
import gc
import importlib
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests import interpreter

ROOT = Path(__file__).parents[2]

_CALLS_IN_A_LIFE = 1000  # a loaded library is never unloaded
_MOST_BYTES = 3 << 30  # so that the oracle drops a huge result, where it would otherwise fill the machine
_SHOWN_LINES = 30


class Died(Exception):
    """The worker crashed or hung. The next call starts another."""


class Worker:
    def __init__(self, environment=None, patience_seconds=300, is_lasting=False):
        """One that `is_lasting` is not replaced when it has grown, as a member of a process group cannot be."""
        self._is_lasting = is_lasting
        self._environment = {**os.environ, "OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "1000", **(environment or {})}
        self.patience_seconds, self._process = patience_seconds, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            with self._process as process, self._log:
                process.kill()
            self._process = None

    def call(self, function, *arguments, **options):
        """`function` is a dotted path, so that the caller need not import it."""
        is_worn = self._process and (self._calls >= _CALLS_IN_A_LIFE or self._peak_kib * 1024 > _MOST_BYTES // 2)
        if not self._process or (is_worn and not self._is_lasting):
            self._start()
        self._calls += 1
        self._log.truncate(0)
        try:
            pickle.dump((function, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            if not select.select([self._process.stdout], [], [], self.patience_seconds)[0]:
                self._process.send_signal(signal.SIGABRT)  # which prints where it is
                raise self._died(f"hang: no answer in {self.patience_seconds} s")
            result, error, self._peak_kib = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise self._died(f"crash: exit status {self._process.wait()}") from None
        if error:
            raise error
        return result

    def _start(self):
        self.__exit__()
        self._peak_kib = 0
        self._calls, self._log = 0, tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=self._environment, **pipes)

    def _died(self, how):
        self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().splitlines()[:_SHOWN_LINES]
        self.__exit__()
        return Died("\n".join([how, *last_words]))


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if not os.environ.pop("LD_PRELOAD", None):  # a sanitizer reports crashes itself, and would slow the C compiler
        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.choose()
    gc.set_threshold(50_000)
    while sys.stdin.buffer.peek():
        path, arguments, options = pickle.load(sys.stdin.buffer)
        module, _, name = path.rpartition(".")
        try:
            answer = getattr(importlib.import_module(module), name)(*arguments, **options), None
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            answer = None, error
        pickle.dump((*answer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
