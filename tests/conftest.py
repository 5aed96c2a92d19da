import atexit
import gc
import os
import tempfile

# Test workers share the cores, so idle OpenMP threads must not spin for long.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import pytest
import torch

from tests import interpreter, sampling

# Interpretation is per process, and must be chosen before Triton is imported. Cubins are built in worker processes.
interpreter.choose()
os.environ.setdefault("NOX_VERIFY", "1")  # after every pass
os.environ.setdefault("NOX_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"nox-test-cache-{os.getuid()}"))


@pytest.fixture(params=["reference", "c", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """Options for `nox.compile`: each back end in turn, and Triton on a real GPU where there is one."""
    return {"backend": "triton", "device": "cuda"} if request.param == "cuda" else {"backend": request.param}


@pytest.fixture(autouse=True)
def _seeded():
    # Without a GPU, torch.manual_seed records a traceback for each kind of accelerator that might come later.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture
def driver(monkeypatch):
    """Makes torch and nox see two GPUs, behind the stand-in driver."""
    from tests.runtime.stand_in_torch import stand_in

    with stand_in(monkeypatch) as driver:
        yield driver


@pytest.fixture(autouse=True)
def _stand_in_if_asked(request):
    if request.config.getoption("stand_in") and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("driver")


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the tests marked gpu above the stand-in driver")


def pytest_configure(config):
    config.pluginmanager.register(sampling)


def pytest_collection_finish():
    """What has been imported stays, so the garbage collector need not walk it again and again."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not (config.getoption("stand_in") or torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
