import json
import os
import time

import pytest
import torch

import nox
from bench import gpu, gpu_jobs, gpu_pytest
from bench.gpu_models import Network, cases
from tests.quantised.stored import dequantised
from tests.runtime.stand_in_torch import without_a_driver

WORKER = """
import os, sys, time
from bench import gpu_jobs
for job in gpu_jobs.claim(sys.argv[1:]):
    if job == "crashes":
        print("last words")
        os._exit(3)
    if job == "hangs":
        time.sleep(600)
    gpu_jobs.note(job, status="ok", process=os.getpid())
    if job == "leaves":
        break
"""
TESTS = """
import pytest
from bench import gpu_jobs
def test_fails(): assert 1 == 2
def test_is_skipped(): pytest.skip()
def test_loses_the_gpu(): gpu_jobs.gpu_error = lambda: "illegal address"
def test_passes(): pass
"""


def run(folder, *command, on_news=lambda results: None, seconds=600, **limits):
    results = {}

    def hear(news):
        results.update(news)
        on_news(news)

    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    limits = {"processes": 1, "job_seconds": 600, "deadline": time.monotonic() + seconds, **limits}
    gpu_jobs.run(command, environment, folder / "jobs", on_news=hear, **limits)
    return results


def statuses(results):
    return [facts["status"] for facts in results.values()]


@pytest.mark.slow
@without_a_driver
def test_a_dry_run_tests_above_the_stand_in_driver_and_reports_every_figure(tmp_path):
    path = tmp_path / "report.json"
    options = ["-k", "one_kernel or resnet50-float16", "--processes", "1", "--cases", "distilgpt2_int4", "softmax"]
    status = gpu.main(["--dry-run", *options, "--report", str(path)])
    report = json.loads(path.read_text())
    assert status == 0 and report["passed"] and report["gpu"].startswith("none"), report
    assert report["stages"] == {"one kernel": {"ok": 1}, "models": {"ok": 1}}
    for runtime in gpu.SHARES:
        assert {"latency_ms", "stream_ms", "peak_bytes"} <= report["speed"]["distilgpt2_int4 float16"][runtime].keys()
        assert report["speed"]["softmax float32"][runtime]["share_of_copy"] > 0
    assert report["speed"]["distilgpt2_int4 float16"]["nox_speed_over"]["compile"]["stream_ms"] > 0


@pytest.mark.parametrize("processes", [1, 2])
def test_the_jobs_after_a_crash_are_still_done(tmp_path, processes):
    results = run(tmp_path, "-c", WORKER, "first", "crashes", "leaves", "last", processes=processes)
    assert statuses(results) == ["ok", "crashed", "ok", "ok"]
    assert results["crashes"]["exit"] == 3 and "last words" in results["crashes"]["output"]
    assert results["leaves"]["process"] != results["last"]["process"]


def test_a_job_that_hangs_is_stopped(tmp_path, monkeypatch):
    def skip_an_hour(results, real=time.monotonic):
        if results["hangs"]["status"] == "running":
            monkeypatch.setattr(time, "monotonic", lambda: real() + 3600)

    results = run(tmp_path, "-c", WORKER, "hangs", "last", on_news=skip_an_hour, seconds=7200)
    assert statuses(results) == ["hung", "ok"]


def test_a_worker_that_cannot_start_is_reported_and_not_replaced(tmp_path):
    ((job, facts),) = run(tmp_path, "-c", "import missing_package").items()
    assert (job, facts["status"]) == (gpu_jobs.WORKER, "crashed") and "missing_package" in facts["output"]


def test_the_report_tells_what_broke_while_the_run_goes_on_and_after_it_is_cut_off(tmp_path, monkeypatch, capsys):
    path, seen = tmp_path / "report.json", []
    report = gpu.Report(path, "none", wants_tests=True)

    def hear(results, real=time.monotonic):
        report.update("tests", results)
        if results["hangs"]["status"] == "running":
            seen.append((json.loads(path.read_text()), capsys.readouterr().out))
            monkeypatch.setattr(time, "monotonic", lambda: real() + 3600)

    run(tmp_path, "-c", WORKER, "crashes", "hangs", "last", on_news=hear)
    ((meanwhile, printed),), report.is_over = seen, True
    assert list(meanwhile["failures"]) == ["crashes"] and "CRASHED tests: crashes\n  last words" in printed
    assert statuses(meanwhile["tests"]) == ["running", "not reached"] and not meanwhile["passed"]
    assert statuses(json.loads(path.read_text())["tests"]) == ["cut off", "not reached"] and not report.has_passed()


def test_a_test_that_loses_the_gpu_fails_and_its_process_is_replaced(tmp_path):
    (tmp_path / "conftest.py").write_text("from bench import gpu_jobs\ngpu_jobs.gpu_error = lambda: None")
    (tmp_path / "test_broken.py").write_text("import missing_package")
    (tmp_path / "test_it.py").write_text(TESTS)
    results = run(tmp_path, "-m", "pytest", "-p", "bench.gpu_pytest", f"--rootdir={tmp_path}", str(tmp_path))
    assert statuses(results) == ["failed", "failed", "skipped", "failed", "ok"]
    assert "illegal address" in results["test_it.py::test_loses_the_gpu"]["output"]


@pytest.mark.parametrize("start", [start for start in gpu_pytest.STAGES.values() if start])
def test_each_stage_names_tests_that_exist(start):
    path, _, name = start.partition("::")
    assert (gpu.ROOT / path).exists() and (not name or f"def {name}" in (gpu.ROOT / path).read_text())


@pytest.mark.parametrize("case", cases(tiny=True), ids=lambda case: case.name)
def test_both_forms_of_a_case_agree(case):
    network, x = Network(case), case.sample(case.timed)
    graph = network.graph()
    found = nox.compile(graph, backend="reference")(x)["y"]
    if case.scheme:
        for name, weight in network.weights.items():
            if weight.ndim == 2 and name != "positions":  # which is only sliced
                weight.data = dequantised(graph, weight.data)
    torch.testing.assert_close(found, network(x))
