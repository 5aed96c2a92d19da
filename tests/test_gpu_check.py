import copy
import json
import os
import sys
import tarfile
import time
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch

import nox
from bench import gpu, gpu_decoding, gpu_jobs, gpu_measure, gpu_packages, gpu_pytest, gpu_training
from bench.gpu_models import Network, cases
from bench.training.workloads import Workload
from tests.quantised.stored import dequantised
from tests.runtime.stand_in_torch import without_a_driver

needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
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
    for runtime in ("nox", "eager", "compile"):
        assert {"latency_ms", "stream_ms", "peak_bytes"} <= report["speed"]["distilgpt2_int4 float16"][runtime].keys()
        assert report["speed"]["softmax float32"][runtime]["share_of_copy"] > 0
    assert report["speed"]["distilgpt2_int4 float16"]["nox_speed_over"]["compile"]["stream_ms"] > 0


@pytest.mark.slow
@needs_transformers
def test_a_dry_run_reports_decoding_and_fresh_shapes_beside_their_peers(tmp_path, monkeypatch):
    path = tmp_path / "report.json"
    monkeypatch.setattr(gpu, "_test", lambda *args: None)
    gpu.main(["--dry-run", "--cases", "minilm", "llama_int4", "--report", str(path)])
    report = json.loads(path.read_text())
    assert list(report["decoding"]) == ["llama_int4 at 8", "llama_int4 at 20"]
    for case in report["decoding"].values():
        assert [list(ratios) for ratios in case["nox_speed_over"].values()] == [["tokens_per_s"]] * 2, case
        assert case["nox"]["token_bytes"] < case["compile"]["token_bytes"] and case["nox"]["share_of_bandwidth"]
    ratios = report["speed"]["minilm float16"]["nox_speed_over"]
    assert {peer for peer in ratios if "fresh_ms" in ratios[peer]} == {"eager", "dynamic"}


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize(("runtime", "scheme"), [("nox", "int4"), ("nox", None), ("compile", None)])
def test_decoding_is_timed_only_if_its_logits_are_those_of_transformers(runtime, scheme, monkeypatch):
    with torch.no_grad():
        checked, timed = gpu_decoding.measure(runtime, scheme, 20, "cpu")
        assert checked["error"] < 3e-3 and timed["tokens_per_s"] and timed["share_of_bandwidth"]
        other = copy.deepcopy(gpu_decoding.llama("cpu"))
        other.model.layers[0].self_attn.v_proj.weight.neg_()
        monkeypatch.setattr(gpu_decoding, "llama", lambda device: other)
        with pytest.raises(ValueError, match="the logits are off"):  # the runtime keeps the weights from before
            next(gpu_decoding.measure(runtime, scheme, 20, "cpu"))


@pytest.mark.slow
def test_a_dry_run_reports_training(tmp_path):
    path, options = tmp_path / "report.json", ["--only", "training", "--cases", "train_lstm", "--runtimes", "eager"]
    gpu.main(["--dry-run", *options, "--report", str(path)])
    figures = json.loads(path.read_text())["training"]["train_lstm"]["eager"]
    assert figures["status"] == "ok" and {"loss_error", "ready_s", "step_ms", "peak_bytes"} <= figures.keys()


class Fit(torch.nn.Linear):
    def __init__(self):
        super().__init__(12, 4)

    def forward(self, x):
        return super().forward(x).square().mean()


def test_training_is_timed_only_if_its_updates_are_those_of_torch():
    def workload(*rates):
        remaining = iter(rates)

        def optimizer(parameters, fused):
            return torch.optim.SGD(parameters, next(remaining))

        def batch(count, size):
            return {"x": torch.randn(count, size, 12)}

        return Workload("fit", Fit, optimizer, batch, {"x": ["batch", "size", 12]}, [(4, 3), (2, 2)], (2, 2))

    checked, timed = gpu_training.measure("nox", workload(0.1, 0.1, 0.1), "cpu")
    assert checked["loss_error"] < 1e-5 and timed["step_ms"] > 0
    with pytest.raises(ValueError, match="a loss is off"):
        next(gpu_training.measure("nox", workload(0.1, 0.2), "cpu"))


@needs_transformers
def test_a_token_reads_each_weight_of_llama_once_and_its_cache():
    model = gpu_decoding.llama("meta")
    assert gpu_decoding.token_bytes(model, None, 4096) == 1_235_814_400 * 2 + 128 * 2**20
    assert gpu_decoding.token_bytes(model, "int4", 0) == 128256 * 2048 + 973_078_528 * 19 // 32 + 33 * 2048 * 2


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.setattr(gpu_decoding, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"transformers is not installed.*make gpu-packages"):
        next(gpu_decoding.measure("nox", None, 8, "cpu"))


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_carried_transformers_serves_only_a_machine_without_one(is_installed, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / ("transformers.py" if is_installed else "other.py")).touch()
    with tarfile.open(tmp_path / gpu_packages.ARCHIVE, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("transformers.py"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "own")])
        patch.setattr(gpu_packages, "FOLDER", tmp_path)
        patch.setattr(gpu_packages, "find_spec", PathFinder.find_spec)
        gpu_packages.supply(tmp_path / "carried")
        found = PathFinder.find_spec("transformers").origin
    assert found == str(tmp_path / ("own" if is_installed else "carried") / "transformers.py")


def test_fresh_shapes_never_repeat():
    case = next(case for case in cases(tiny=False) if case.is_encoder)
    shapes = {x.shape for x in gpu_measure.fresh_inputs(case, 2046)}
    assert len(shapes) == 2046 and not shapes & {(1, 128), (8, 256)}


@pytest.mark.parametrize("processes", [1, 2])
def test_the_jobs_after_a_crash_are_still_done(tmp_path, processes):
    results = run(tmp_path, "-c", WORKER, "first", "crashes", "leaves", "last", processes=processes)
    assert statuses(results) == ["ok", "crashed", "ok", "ok"]
    assert results["crashes"]["exit"] == 3 and "last words" in results["crashes"]["output"]
    assert results["leaves"]["process"] != results["last"]["process"]


@pytest.mark.parametrize("overdue", ["hung", "cut off"])
def test_a_job_that_hangs_is_stopped(overdue, tmp_path, monkeypatch):
    def skip_an_hour(results, real=time.monotonic):
        if results["hangs"]["status"] == "running":
            monkeypatch.setattr(time, "monotonic", lambda: real() + 3600)

    results = run(tmp_path, "-c", WORKER, "hangs", "last", on_news=skip_an_hour, seconds=7200, overdue=overdue)
    assert statuses(results) == [overdue, "ok"]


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
