"""Reads the fenced blocks of the README and the docs, and runs them as a reader would.

A page's `python` blocks share one namespace, and run in order with the `noxc` lines of its `sh` blocks. A word after
the language changes that:

- `printed`: the block is not run. It is an excerpt of what the page has printed so far, with `...` for lines left out.
- `gpu`, `tensorflow`: the block runs only in the tests that have those.
"""

import contextlib
import io
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from nox.cli import main as noxc
from tests.docs import stand_ins

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The runnable blocks of the docs of release 0.1.1, less those that use the compiler's internals. Never edit them.
RELEASED = sorted(ROOT.glob("tests/docs/released/*.md"))
NEEDS = ("gpu", "tensorflow")
FENCE = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    line: int  # of the opening fence
    language: str
    mark: str
    text: str


def blocks(page):
    text = page.read_text()
    for match in FENCE.finditer(text):
        language, _, mark = match[1].partition(" ")
        line = text.count("\n", 0, match.start()) + 1
        # A misspelt word would keep a block from ever running.
        assert language in ("python", "sh", "c", "text"), f"{page.name}:{line} has the language {language!r}"
        assert mark in ("", "printed", *NEEDS), f"{page.name}:{line} has the mark {mark!r}"
        yield Block(line, language, mark, textwrap.dedent(match[2]))


def needing(need):
    return [page for page in PAGES + RELEASED if any(block.mark == need for block in blocks(page))]


def run(page, folder, having=""):
    """Runs a page in `folder`, among stand-ins for the reader's own files."""
    namespace, output = {"__name__": "snippets"}, io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(output):
        stand_ins.write()
        if stand_ins.LANGUAGE_MODEL in page.read_text():
            stand_ins.write_language_model()
        for block in blocks(page):
            if block.mark == "printed":
                printed = output.getvalue()
                assert is_excerpt(block.text, printed), f"{page.name}:{block.line} is no excerpt of:\n{printed}"
            elif block.mark in ("", having) and block.language == "python":
                exec(compile("\n" * block.line + block.text, page, "exec"), namespace)  # tracebacks show the page
            elif block.mark in ("", having) and block.language == "sh":
                for command in re.findall("^noxc (.*)", block.text.replace("\\\n", ""), re.MULTILINE):
                    assert noxc(shlex.split(command, comments=True)) == 0, f"{page.name}: noxc {command}"


def is_excerpt(excerpt, whole):
    """Whether the lines of `excerpt` stand together in `whole`, white space apart. A line `...` matches any lines."""
    lines = filter(None, map(str.strip, excerpt.splitlines()))
    pattern = "".join(r"(?:.*\n)*?" if line == "..." else rf"\s*{re.escape(line)} *\n" for line in lines)
    return re.search(f"^{pattern}", whole, re.MULTILINE) is not None
