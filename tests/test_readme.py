import re
import shlex
from pathlib import Path

import onnx

from nox.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
MODEL = """<ir_version: 9, opset_import: ["" : 18]>
model (float[batch, seq] x) => (float[batch, seq] y) { y = Softmax(x) }"""


def test_the_python_snippet_runs(capsys):
    (snippet,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(snippet, {})
    assert "torch.Size([8, 16])" in capsys.readouterr().out


def test_the_four_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    assert [main(shlex.split(line)) for line in re.findall("^noxc (.*)", README, re.MULTILINE)] == [0] * 4


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = list((ROOT / "docs").glob("*.md"))
    assert all(f"docs/{page.name}" in README for page in pages)
    for page in [*pages, *ROOT.glob("*.md")]:
        for link in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
