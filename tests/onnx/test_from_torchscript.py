"""Control flow as torch's TorchScript exporter really writes it."""

import io

import pytest
import torch

from tests.onnx.support import assert_same, compiled, floats, results


def branch(x):
    if x.sum() > 0:
        return x * 2
    return x - 1


def branch_on_shape(x):
    if x.size(0) > 2:
        x = x[:2]
    return x + 1


def conditional_sum(x):
    total = torch.zeros(3)
    for i in range(x.size(0)):
        if x[i, 0] > 0:
            total = total + x[i]
    return total


def nested(x):
    total = torch.zeros(())
    for i in range(x.size(0)):
        for j in range(i):
            if x[i, 0] > x[j, 1]:
                total = total + (x[j, 2] if x[j, 2] > 0 else x[i, 2])
    return total


def break_and_continue(x):
    total = x[0]
    for i in range(x.size(0)):
        if x[i, 0] > 1:
            break
        if x[i, 1] < 0:
            continue
        total = total + x[i]
    return total


def until_small(x):
    steps = 0
    while x.abs().max() > 0.1:
        x = x / 2
        steps += 1
    return x + steps


def stacked_steps(x):
    h, steps = x[0], []
    for i in range(x.size(0)):
        h = torch.tanh(h + x[i])
        steps.append(h)
    return torch.stack(steps)


def written_in_place(x):
    y = torch.zeros_like(x)
    for i in range(x.size(0)):
        y[i] = x[i] * i
    return y


def grown(x):
    y = x[:1]
    for _ in range(x.size(0)):
        y = torch.cat([y, y[-1:] * 2])
    return y


def prefixes(x):
    parts = []
    for i in range(x.size(0)):
        parts.append(x[: i + 1])
    return torch.cat(parts)


def positives_of_each_row(x):
    parts = []
    for row in x:
        parts.append(row[row > 0])
    return torch.cat(parts)


def squeezed(x):
    return x.squeeze(0).reshape(-1)


def halves(x):
    return torch.cat([part.sum(0) for part in x.split(2)])


def unbound(x):
    return torch.stack([row.exp() for row in x.unbind(0)], 1)


def repeated(x):
    return x.repeat_interleave((x[:, 0] > 0).long() + 1, dim=0)


PROGRAMS = [
    branch, branch_on_shape, conditional_sum, nested, break_and_continue, until_small, stacked_steps, written_in_place,
    grown, prefixes, positives_of_each_row, squeezed, halves, unbound, repeated,
]  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", PROGRAMS)
def test_scripted_programs_match_torch_from_one_compilation(program, target):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(torch.jit.script(program), (torch.ones(4, 3),), file := io.BytesIO(), dynamo=False, **names)
    module = compiled(file.getvalue(), target, domain={"n": (1, 7)}, max_data_dim=2 if program is repeated else None)
    for n in (1, 2, 5, 7):
        assert_same(results(module, x=floats(n, 3)), [program(torch.from_numpy(floats(n, 3)))])
