"""The Ray example runs as a script, as a user would run it, and checks its own results."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_actors_run_a_pickled_module_and_compile_nothing():
    script = ROOT / "examples" / "ray_batch_inference.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "1000 rows match torch" in done.stdout
    assert "compilations in the actors: 0" in done.stdout
