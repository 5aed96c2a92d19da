"""Draws a graph with a Loop, an If and state: as it was written, coloured by kernel, and its arena over time."""

import shutil
from pathlib import Path

import torch
import torch.nn.functional as F

import nox

torch.manual_seed(0)
stem, mix = torch.randn(8, 3, 3, 3) / 5, torch.randn(8, 8) / 3

calls = nox.Tensor("calls", shape=(), dtype=nox.DataType.INT64)
with nox.Graph("refiner", domain={"N": (1, 8), "H": (8, 64)}, state_tensors={"calls": calls}) as graph:
    image = nox.Tensor("image", shape=("N", 3, "H", "H"))
    weight = graph.add_const(nox.Tensor("weight", shape=stem.shape), stem)
    features = nox.conv2d(image, weight, stride=2, padding=1, name="stem").relu().mean((2, 3))
    loop = nox.Loop(max_iter=3, name="refine")
    loop.init_inputs = [features]
    with loop, loop.body() as body:
        mixed = body.inputs[0] @ mix
        with nox.If(mixed.amax() > 0.5, name="too_large") as branch:
            with branch.then() as g:
                g.add_output(mixed.tanh())
            with branch.else_() as g:
                g.add_output(mixed + features)
        body.add_output(branch.output)
    graph.set_state("calls", graph.get_state("calls") + 1)
    graph.add_output(loop.output.softmax(-1), "classes")

module = nox.compile(graph)
pixels = torch.randn(2, 3, 16, 16)
expected = start = F.conv2d(pixels, stem, stride=2, padding=1).relu().mean((2, 3))
for _ in range(3):
    expected = expected @ mix
    expected = expected.tanh() if expected.max() > 0.5 else expected + start
torch.testing.assert_close(module(pixels)["classes"], expected.softmax(-1))

folder = Path("out/pictures")
picture_format = "svg" if shutil.which("dot") else "dot"
print(nox.visualize_graph(graph, folder / "graph", picture_format))
print(nox.visualize_graph(graph, folder / "kernels", picture_format, module=module))
(folder / "arena.svg").write_text(module.plan.svg())
print(folder / "arena.svg")
