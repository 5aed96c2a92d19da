import pytest
import torch
from torch import nn

import nox
from tests.frontends.pytorch.support import assert_matches, imported

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))

    def forward(self, x, unused, step: float = 0.5):
        y = self.layer(x) if x.sum() > 0 else -x
        for i in range(x.size(0)):
            y = y + i * step
        return y, y.sum()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total[:1].add_(1)
        return x + self.total


def test_a_script_file_keeps_its_branches_and_loops(tmp_path):
    model = Looping().eval()
    torch.jit.save(torch.jit.script(model), tmp_path / "model.pt")
    module = imported(tmp_path / "model.pt", shapes={"x": ("n", 3), "unused": (1,)}, domain={"n": (1, 6)})
    assert module.outputs.keys() == ["output_0", "output_1"]
    for x in (torch.rand(1, 3), torch.rand(6, 3), -torch.rand(4, 3)):
        assert_matches(module, model, x, torch.ones(1))


def test_a_traced_function_is_imported():
    traced = torch.jit.trace(lambda x: x.view(x.size(0), -1).softmax(1), torch.ones(2, 2, 2))
    module = imported(traced, torch.ones(2, 2, 2), shapes={"x": ("n", 2, 2)}, domain={"n": (1, 4)})
    assert_matches(module, traced, torch.randn(3, 2, 2))


@pytest.mark.parametrize(
    ("model", "message"),
    [(Counting(), "attribute 'total'"), (nn.ReLU(inplace=True), "writes to its input"), (nn.Dropout(), "training")],
)
def test_what_the_exporter_would_drop_is_refused(model, message):
    with pytest.raises(nox.UnsupportedError, match=message):
        nox.from_torch(torch.jit.script(model), torch.ones(2))


def floored(a, b):
    return a // b


def truncated(a, b):
    return torch.div(a, b, rounding_mode="trunc")


def remainder(a, b):
    return a % b


def c_remainder(a, b):
    return a.fmod(b)


def by_size(a, b):
    return a.view(a.size(0) // (b.size(0) - 1), -1)


@pytest.mark.parametrize("function", [floored, truncated, remainder, c_remainder])
def test_an_integer_division_by_zero_fails_the_call(function):
    a, b = torch.tensor([7, -7, 0]), torch.tensor([-2, 2, 3])
    module = imported(torch.jit.script(function), (a, b))
    assert_matches(module, function, a, b)
    with pytest.raises(nox.InputError, match="divided by 0"):
        module(a, torch.tensor([1, 0, 1]))


def test_a_size_that_is_divided_by_zero_fails_the_call():
    a, b = torch.arange(6), torch.ones(3)
    module = imported(torch.jit.script(by_size), (a, b), shapes={"a": (6,), "b": ("n",)}, domain={"n": (1, 4)})
    assert_matches(module, by_size, a, b)
    with pytest.raises(nox.InputError, match="divided by 0"):
        module(a, torch.ones(1))


def divisions(x):
    whole, size = (x * 9).int(), x.size(0)
    heads = x.view(size, x.size(1) // 2, 2).unbind(1)
    by_floats = x // 0.1, x % 0.1, torch.div(x, 0.1, rounding_mode="floor"), whole // 0.7
    return by_floats, whole // -2, whole.long() // 4, whole.abs().to(torch.uint8) // 3, x + -size // 2, heads[1]


@pytest.mark.parametrize("is_traced", [False, True])
def test_floor_division_rounds_down(is_traced):
    x = torch.tensor([[1.0, -1.0, 0.35, -0.35], [0.5, -2.5, 7.0, 0.3], [-0.7, 0.7, 3.0, -3.0]])
    script = torch.jit.trace(divisions, x) if is_traced else torch.jit.script(divisions)
    assert_matches(imported(script, x), divisions, x)
