"""Symbolic shapes, an If, a Loop and state in one graph, run at several batch sizes through the manual memory API."""

import sympy
import torch

import nox

torch.manual_seed(0)
weight = torch.randn(8, 8) / 2


def in_torch(x: torch.Tensor, steps: int, average: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    for _ in range(steps):
        x = (x @ weight).tanh() if x.mean() > 0 else x + 0.25
    average = 0.9 * average + 0.1 * x.mean(0)
    return x - average, average


batch = sympy.Symbol("batch")
average = nox.Tensor("average", shape=(8,))
with nox.Graph("everything", domain={batch: (1, 64)}, state_tensors={"average": average}) as graph:
    x = nox.Tensor("x", shape=(batch, 8))
    steps = nox.Tensor("steps", shape=(), dtype=nox.DataType.INT64)
    loop = nox.Loop(max_iter=steps, name="refine")
    loop.init_inputs = [x]
    with loop, loop.body() as body:
        (h,) = body.inputs
        with nox.If(h.mean() > 0, name="positive") as branch:
            with branch.then() as g:
                g.add_output((h @ weight).tanh())
            with branch.else_() as g:
                g.add_output(h + 0.25)
        body.add_output(branch.output)
    graph.set_state("average", 0.9 * graph.get_state("average") + 0.1 * loop.output.mean(0))
    centred = graph.add_output(loop.output - graph.get_state("average"), "centred")

buffers, offsets = graph.plan_memory()
memory = nox.GlobalMemoryManager
memory.initialize(buffers, offsets)
print(f"One buffer of {len(buffers['cpu'])} bytes serves every batch size. Offsets: {offsets}")

expected_average = torch.zeros(8)
for size, count in [(1, 3), (64, 5), (7, 0)]:
    data = torch.randn(size, 8)
    memory.set_tensor(x, data)
    memory.set_tensor(steps, count)
    nox.execute_graph(graph)
    expected, expected_average = in_torch(data, count, expected_average)
    torch.testing.assert_close(memory.get_tensor(centred), expected)
    torch.testing.assert_close(memory.get_tensor(average), expected_average)
    print(f"{graph.symbol_map}, {count} steps: {centred.concrete_shape} matches torch")
