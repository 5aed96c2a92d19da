"""A pytest plugin that divides the suite between `make test` and `make test-slow`.

Of a parametrised test, one case for each back end stays in `make test`, and the others are marked `slow`. A hash of
their names chooses, so each run chooses alike. Tests that are picked by a path or by `-k` are not sampled.
`NOX_SLOW_ONE_IN=N` keeps one in N of the slow tests, by the same hash.
"""

import os
import zlib
from collections import defaultdict

import pytest


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(config, items):
    if config.option.file_or_dir or config.option.keyword:
        return
    groups = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            backend = item.callspec.params.get("backend") or item.callspec.params.get("target")
            needs_gpu = item.get_closest_marker("gpu") is not None
            groups[item.parent, item.originalname, str(backend), needs_gpu].append(item)
    for cases in groups.values():
        for item in sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))[1:]:
            item.add_marker(pytest.mark.slow)
    every = int(os.environ.get("NOX_SLOW_ONE_IN", 1))
    items[:] = [x for x in items if not x.get_closest_marker("slow") or zlib.crc32(x.name.encode()) % every == 0]
