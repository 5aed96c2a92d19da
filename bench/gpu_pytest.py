"""A pytest plugin that makes the process a worker of `gpu-check`. It takes the tests in order, the most basic first."""

import time

import pytest

from bench import gpu_jobs

_KERNELS = "tests/codegen/test_triton_on_a_gpu.py::test_"
STAGES = {  # by the start of a test's name; the first match counts
    "one kernel": f"{_KERNELS}one_kernel",
    "scalar ops": f"{_KERNELS}scalar_ops",
    "schedules": f"{_KERNELS}schedules",
    "templates": f"{_KERNELS}templates",
    "quantised templates": "tests/codegen/triton/",
    "cuDNN and cuBLAS": "tests/codegen/test_triton_host.py",
    "models": "tests/test_models_on_a_gpu.py",
    "generators": "tests/generation/",
    "graphs and streams": "tests/runtime/",
    "other variants": _KERNELS,
    "the rest": "",
}


def stage_of(test: str) -> str:
    return next(stage for stage, start in STAGES.items() if test.startswith(start))


class _Runner:
    def __init__(self) -> None:
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:  # the file may hold tests that need a GPU
            gpu_jobs.note(report.nodeid, status="failed", output=gpu_jobs.excerpt(report.longreprtext))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        for test in gpu_jobs.claim(sorted(items, key=lambda test: list(STAGES).index(stage_of(test)))):
            start, self._reports = time.monotonic(), []
            items[test].ihook.pytest_runtest_protocol(item=items[test], nextitem=None)
            errors = [gpu_jobs.excerpt(report.longreprtext) for report in self._reports if report.failed]
            if lost := gpu_jobs.gpu_error():
                errors.append(f"It left the GPU unusable: {lost}")
            if errors:
                facts = {"status": "failed", "output": "\n".join(errors)}
            else:
                facts = {"status": "skipped" if any(report.skipped for report in self._reports) else "ok"}
            gpu_jobs.note(test, **facts, seconds=round(time.monotonic() - start, 1))
            if lost:
                break
        return True


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Runner())


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.TESTS_FAILED:  # the notes tell of those; this is the worker's own health
        session.exitstatus = pytest.ExitCode.OK
