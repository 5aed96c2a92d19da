import json
import os
import subprocess
import time

import pytest
import torch

import nox
from bench import gpu
from bench.gpu_models import Network, cases


@pytest.mark.slow
def test_a_dry_run_reports_every_figure_for_every_runtime(tmp_path):
    path = tmp_path / "report.json"
    status = gpu.main(["--dry-run", "--cases", "minilm", "softmax", "distilgpt2_int4", "--report", str(path)])
    report = json.loads(path.read_text())
    assert status == 0 and report["card"].startswith("none"), report
    for runtime in gpu.RUNTIMES:
        assert {"latency_ms", "stream_ms", "peak_bytes"} <= report["results"]["minilm float16"][runtime].keys()
        assert report["results"]["softmax float32"][runtime]["share_of_copy"] > 0
    assert report["results"]["minilm float32"]["nox_speed_over"]["compile"]["stream_ms"] > 0


def test_a_process_is_stopped_at_its_share_of_the_time():
    assert gpu._run(["timeit", "import time; time.sleep(60)"], {}, 0.5, time.monotonic() + 0.2)["exit"] == "out of time"


def test_a_process_that_is_out_of_time_can_still_report(monkeypatch, tmp_path):
    def wait(process, timeout=None):  # the time is up as soon as the process is ready
        monkeypatch.undo()
        ready.read_text()
        raise subprocess.TimeoutExpired("", timeout)

    os.mkfifo(ready := tmp_path / "ready")
    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    code = f"import time\ntry: open({str(ready)!r}, 'w').close(); time.sleep(60)\nfinally: print('so', 'far')"
    ending = gpu._run(["timeit", code], {}, 1, time.monotonic())
    assert ending["exit"] == "out of time" and "so far" in ending["output"]


@pytest.mark.parametrize("case", cases(tiny=True), ids=lambda case: case.name)
def test_both_forms_of_a_case_agree(case):
    network, x = Network(case), case.sample(case.timed)
    found, expected = nox.compile(network.graph(), backend="reference")(x)["y"], network(x)
    if case.scheme:
        assert 0 < (found - expected).norm() < 0.3 * expected.norm()
    else:
        torch.testing.assert_close(found, expected)
