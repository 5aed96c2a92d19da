"""A sample of torch's own operator samples. Importing them changes torch's global flags, so they run in a process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--every 23",
        "--every 29 --route from_torch --backend reference",
        "--every 31 --dtypes int32 --backend reference",
    ],
)
def test_they_match_eager_torch(options):
    command = [sys.executable, "-m", "bench.torch_operators", "--samples", "1", *options.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    total, native, fallback = map(
        int, re.search(r"of (\d+) operators, (\d+) native .*? (\d+) fall", done.stdout).groups()
    )
    assert total > 10 and native + fallback == total and native > 2 * fallback, done.stdout
