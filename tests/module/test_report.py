import re
from html.parser import HTMLParser

import pytest
import torch

import nox
from nox.codegen.c import roofline
from tests.support import N, trace

ODD = '</td><script>alert("x")</script> & é'


class Page(HTMLParser):
    """The tags, the links, and for each anchor the text and the links that follow it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self._anchor = set(), {None: ""}, {None: []}, None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        if "id" in attributes:
            self._anchor = attributes["id"]
            assert self._anchor not in self.text
            self.text[self._anchor], self.links[self._anchor] = "", []
        self.links[self._anchor] += [attributes[key] for key in ("href", "src") if key in attributes]

    def handle_data(self, data):
        self.text[self._anchor] += f"{data}|"


def network(**options):
    weight = torch.linspace(-1, 1, 256).reshape(16, 16)
    graph = trace(
        lambda x: nox.matmul(nox.relu(x @ weight, name=ODD), weight, name="head"), (N, 16), domain={N: (1, 8)}
    )
    return nox.compile(graph, **options)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_node_leads_to_its_kernel_source_buffer_and_time(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(roofline, "cpu_limits", lambda threads: None)  # slow to measure, and not shown
    module = network(backend=backend)
    page = Page(module.report(tmp_path / "new" / "report.html", [torch.ones(3, 16)]))
    (node,) = [anchor for anchor, text in page.text.items() if text.startswith(ODD) and anchor.startswith("node")]
    kernel, *_, buffer = (link[1:] for link in page.links[node])
    assert next(each for each in module.kernels if ODD in each.ops).source in page.text[kernel]
    assert "N * 64" in page.text[buffer] and f"#{buffer}" in page.links["memory"]
    assert f"#{node}" in page.links[kernel] and f"#{node}" in page.links[buffer]
    assert float(re.search(r"\|(\d+\.\d)\|", page.text[node])[1]) > 0


@pytest.mark.parametrize("backend", ["c", "reference"])
def test_the_page_stands_alone_and_names_are_only_text(backend, tmp_path):
    page = Page(network(backend=backend).report(tmp_path / "report.html"))
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert {link for links in page.links.values() for link in links} <= {f"#{anchor}" for anchor in page.text}
    assert "nothing was timed" in page.text[None]


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(nox.InputError, match="cannot write the report"):
        network().report(tmp_path)
