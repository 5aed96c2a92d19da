import tempfile

import pytest

from nox.runtime import cache as disk


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in a process that has loaded no library and given no warning."""
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "_libraries", {})
    disk._warn.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """An empty temporary folder."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"
