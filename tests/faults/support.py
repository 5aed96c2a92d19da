"""Forked children, which cost no import of torch, and small modules to harm."""

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings

import torch

import nox
from tests.support import N, trace

PATIENCE_SECONDS = 60


def scaling(factor=2):
    return trace(lambda x: x * factor, (N,), domain={N: (1, 64)})


def factor_of(module):
    (factor,) = module(torch.ones(5))["y0"].unique().tolist()
    return factor


def start(action, *arguments):
    """Runs `action` in a child that leads a process group, and returns its id."""
    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        child = os.fork()
    if child == 0:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE_SECONDS)
            action(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.stderr)
            sys.stderr.flush()
        finally:
            os._exit(1)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(action, *arguments):
    assert status_of(start(action, *arguments)) == 0


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def ctrl_c_works():
    """A job in the background starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def diary():
    """Its state is all inputs so far and their count. It loops `iterations` times, or for ever if that is negative."""
    states = {"seen": nox.Tensor("seen", ("length",)), "count": nox.Tensor("count", ())}
    with nox.Graph(state_tensors=states, domain={"n": (1, 4), "length": (0, 4096)}) as graph:
        x, iterations, at = (
            nox.Tensor("x", ("n",)),
            nox.Tensor("iterations", (), "int64"),
            nox.Tensor("at", (1,), "int64"),
        )
        graph.set_state("seen", nox.cat([x, graph.get_state("seen")]))
        graph.set_state("count", graph.get_state("count") + x.dims[0])
        loop = nox.Loop(max_iter=None)
        loop.init_inputs = [x.index_select(0, at)]
        with loop, loop.body() as body:
            body.add_output(body.inputs[0] + 1)
            loop.continue_if(loop.iteration + 1 != iterations)
        graph.add_output(loop.outputs[0] + graph.get_state("count"), "y")
    return graph


def note(module, *values, iterations=1, at=0):
    return module(torch.tensor(values, dtype=torch.float32), iterations, torch.tensor([at]))["y"].item()


def state_of(module):
    return module.state["seen"].tolist(), module.state["count"].item()
