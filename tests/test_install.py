"""The package works when installed, where neither the checkout nor its symlinks can help."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each source folder, and where it is installed.
FOLDERS = {"nox": "nox", "codegen": "nox/codegen", "kernels": "nox/kernels", "templates": "nox/templates"}
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]

PROGRAM = """
import sys

import sympy
import torch

import nox

torch.manual_seed(0)
weight, rows = torch.randn(8, 5), sympy.Symbol("rows")
with nox.Graph("tiny", domain={rows: (1, 16)}) as graph:
    graph.add_output(nox.relu(nox.Tensor("x", shape=(rows, 8)) @ weight, name="y"))
module = nox.compile(graph, backend="c")
for x in torch.randn(1, 8), torch.randn(13, 8):
    torch.testing.assert_close(module(x=x)["y_out"], (x @ weight).relu())

for name, loaded in list(sys.modules.items()):
    if name.partition(".")[0] == "nox":
        print(*getattr(loaded, "__path__", None) or [loaded.__file__], sep="\\n")
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree: the tests see edits that are not committed, and builds leave nothing behind."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    # A git hook that runs the tests sets variables that would point these commands at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
        run(*git, *arguments, cwd=copy, env=environment)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", source, "--wheel-dir", folder)
    return next(folder.glob("nox_compiler-*.whl"))


def assert_compiles_and_runs(requirement, scratch):
    target = scratch / "site"
    pip("install", requirement, "--target", target)
    environment = {**os.environ, "PYTHONPATH": str(target), "NOX_CACHE_DIR": str(scratch / "cache")}
    origins = run(sys.executable, "-c", PROGRAM, cwd=scratch, env=environment).splitlines()
    assert str(target / "nox" / "codegen") in origins
    assert [origin for origin in origins if not Path(origin).is_relative_to(target)] == []


def test_wheel_holds_every_source_file_inside_nox_and_nothing_else(source, wheel):
    expected = {
        f"{installed}/{Path(parent, name).relative_to(source / folder)}"
        for folder, installed in FOLDERS.items()
        for parent, _, names in os.walk(source / folder)
        for name in names
        if not name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        found = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert "nox/py.typed" in found
    assert sorted(found) == sorted(expected)


def test_installed_from_a_wheel_it_compiles_and_runs(wheel, tmp_path):
    assert_compiles_and_runs(wheel, tmp_path)


@pytest.mark.slow
def test_installed_from_a_git_url_it_compiles_and_runs(source, tmp_path):
    assert_compiles_and_runs(f"git+{source.as_uri()}", tmp_path)
