"""Every page's snippets run as they stand, and what a page points to exists."""

import re
import sys
from unittest import mock

import pytest

import nox
import nox.generation.cache  # which adds a row to `op_map` that must outlast each page
from nox.compiler.targets import TARGETS
from nox.frontends.pytorch import op_map
from nox.ir.scalar_ops import SCALAR_OPS
from nox.onnx.operator import OPERATORS
from tests.docs import pages
from tests.docs.pages import PAGES, RELEASED, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _globals_restored(monkeypatch):
    """Some pages add rows to nox's tables, which other tests go through."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(SCALAR_OPS), mock.patch.dict(OPERATORS), mock.patch.dict(op_map), mock.patch.dict(TARGETS):
        yield
    nox.GlobalMemoryManager.release()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@each_page
def test_the_snippets_of_a_page_run(page, tmp_path):
    pages.run(page, tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", RELEASED, ids=lambda page: page.name)
def test_the_snippets_of_the_released_docs_still_run(page, tmp_path):
    pages.run(page, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages.needing("gpu"), ids=lambda page: page.name)
def test_the_snippets_that_need_a_gpu_run(page, tmp_path):
    pages.run(page, tmp_path, having="gpu")


@pytest.mark.parametrize(
    "text",
    [
        "```python\nassert False\n```",
        "```sh\nnoxc inspect missing.onnx\n```",
        "```python\nprint('a\\nb\\nc')\n```\n```text printed\na\nc\n```",
        "```python\nprint('a\\nb\\nc')\n```\n```text printed\nc\n...\na\n```",
        "```python\nprint('a + b')\n```\n```text printed\na\n```",
        "```python gpus\n```",
    ],
)
def test_a_page_that_is_wrong_fails(text, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        pages.run(tmp_path / "page.md", tmp_path)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in readme] == ["README.md"]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", pages.FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", pages.FENCE.sub("", target.read_text()).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], f"{path}#{anchor}"


@each_page
def test_the_sources_and_commands_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"`((?:nox|codegen|kernels|templates|tests|examples|bench(?!/results))/[\w./]*)`", text)
    modules = [name.replace(".", "/") for name in re.findall(r"python -m ((?:bench|tests)[\w.]*)", text)]
    assert [path for path in paths + modules if not ((ROOT / path).exists() or (ROOT / f"{path}.py").exists())] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?=`| +[A#]|$)", text, re.MULTILINE)) <= set(targets)
