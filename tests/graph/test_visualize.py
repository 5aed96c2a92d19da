import shutil
from xml.etree import ElementTree

import pytest

import nox
from tests.graph.flow import BOOL, cond, repeat
from tests.support import N, trace

ODD_NAMES = ['a" [color=red]', "<b>x</b>", "&amp;\\N\\", "a:b;{é}"]


def nested():
    def program(x, c):
        return repeat(3, [x], lambda _, y: cond(c, lambda: y.exp(name="inner").sin(name="next"), lambda: y))

    return trace(program, (N, 3), BOOL, domain={N: (1, 8)})


def odd():
    return trace(lambda x: [(x + i).cumsum(0, name=name) @ x for i, name in enumerate(ODD_NAMES)], (8, 8))


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.text]


def test_dot_has_nested_boxes_and_shapes_and_needs_no_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = nox.visualize_graph(nested(), tmp_path / "new" / "v1.2")
    source = path.read_text()
    assert path == tmp_path / "new" / "v1.2.dot" == nox.visualize_graph(nested(), path)
    assert source.count("\n\tsubgraph cluster") == 1 and source.count("\n\t\tsubgraph cluster") == 2
    assert r"inner: exp\nfloat32[N, 3]" in source
    with pytest.raises(nox.UnsupportedError, match="install graphviz"):
        nox.visualize_graph(nested(), path, format="png")
    with pytest.raises(nox.InputError, match="unknown picture format"):
        nox.visualize_graph(nested(), path, format="doc")


def test_the_ops_of_one_kernel_share_a_colour():
    lines = nox.GraphVisualizer(graph := nested(), nox.compile(graph)).source.splitlines()
    (colour,) = {line.split("fillcolor=")[1].split()[0] for line in lines if "inner:" in line or "next:" in line}
    assert colour != "white"


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_are_only_ever_text(tmp_path):
    found = texts(nox.visualize_graph(odd(), tmp_path / "odd", "svg").read_bytes())
    assert {f"{name}: cumsum" for name in ODD_NAMES} <= set(found)
    assert nox.visualize_graph(nested(), tmp_path / "nested", "png").read_bytes().startswith(b"\x89PNG")


def test_the_picture_of_a_plan_names_every_buffer_and_marks_the_peak():
    plan = nox.plan(odd())
    found = texts(plan.svg())
    assert plan.buffers and all(any(text.startswith(f"{b.name}: ") for text in found) for b in plan.buffers)
    assert any(text.startswith("peak: ") for text in found)
    assert "cpu: 0 buffers in an arena of 0 B" in texts(nox.plan(trace(nox.relu, (3,))).svg())
