"""Processes that form a gloo group on loopback, and run a test's function on each rank."""

import atexit
import datetime
import functools
import inspect
import os
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import distributed

from tests.fuzz.workers import Died, Worker

_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo"}
_mesh = None


class Team:
    def __init__(self, count, timeout_seconds=120, patience_seconds=300, environment=None):
        self._folder, self._pool = tempfile.TemporaryDirectory(), ThreadPoolExecutor(count)
        environment = _ENVIRONMENT | (environment or {})
        self.workers = [Worker(environment, patience_seconds, is_lasting=True) for _ in range(count)]
        store = os.path.join(self._folder.name, "store")
        self._each(lambda rank, worker: worker.call(f"{__name__}._join", store, rank, count, timeout_seconds))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.__exit__()
        self._pool.shutdown()
        self._folder.cleanup()

    def outcomes(self, function, *arguments, **options):
        """What `function(mesh, ...)` returns or raises on each rank. It is named by its dotted path, or importable."""
        path = function if isinstance(function, str) else _path_of(function)

        def call(rank, worker):
            try:
                return worker.call(f"{__name__}._call", path, arguments, options)
            except Died as death:
                return death

        return self._each(call)

    def run(self, function, *arguments, **options):
        """The results. If a rank raises, so does this."""
        outcomes = self.outcomes(function, *arguments, **options)
        if failure := next((x for x in outcomes if isinstance(x, BaseException)), None):
            raise failure
        return outcomes

    def _each(self, call):
        return list(self._pool.map(call, range(len(self.workers)), self.workers))


_teams = {}


def on_ranks(count, function, *arguments, **options):
    """Runs it on a team that tests share, because starting one takes seconds. One that has failed is not used again."""
    if count not in _teams:
        _teams[count] = Team(count)
    try:
        return _teams[count].run(function, *arguments, **options)
    except BaseException:
        _teams.pop(count).__exit__()
        raise


@atexit.register
def _dismiss():
    while _teams:
        _teams.popitem()[1].__exit__()


def _path_of(function):
    """pytest imports a test's file under a name of its own."""
    parts = inspect.getfile(function).removesuffix(".py").split(os.sep)
    return ".".join([*parts[len(parts) - 1 - parts[::-1].index("tests") :], function.__name__])


def _join(store, rank, count, timeout_seconds):
    global _mesh
    from torch.distributed.device_mesh import init_device_mesh

    timeout = datetime.timedelta(seconds=timeout_seconds)
    distributed.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    _mesh = init_device_mesh("cpu", (count,))


@functools.cache
def _imported(path):
    module, _, name = path.rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)


def _call(path, arguments, options):
    torch.manual_seed(0)
    try:
        return _imported(path)(_mesh, *arguments, **options)
    except BaseException as error:
        error.add_note(f"On rank {_mesh.get_rank()}:\n{traceback.format_exc()}")
        return error
