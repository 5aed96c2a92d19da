import logging
import re

import pytest

from nox.utils.logging import get_logger

structlog = pytest.importorskip("structlog")  # `make gpu-check` collects this file on machines that lack it


def test_logging_is_quiet_by_default(monkeypatch, capsys):
    monkeypatch.delenv("NOX_LOG", raising=False)
    get_logger("test").error("hidden")
    get_logger("test").bind(size=3).critical("hidden")
    assert capsys.readouterr() == ("", "")


def test_a_line_has_time_level_and_call_site_and_nothing_global_changes(monkeypatch, capsys):
    monkeypatch.setenv("NOX_LOG", "info")
    handlers = list(logging.root.handlers)
    get_logger("test").debug("hidden")
    get_logger("test").info("shown", size=3)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(r"\d{4}-\d\d-\d\dT.*info.*shown.*filename=test_logging.py lineno=\d+.*size=3", line)
    assert logging.root.handlers == handlers and not structlog.is_configured()
