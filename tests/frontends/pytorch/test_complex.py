import pytest
import torch
from torch._dynamo.utils import counters

import nox
from tests.frontends.pytorch.support import imported, model_of

pytestmark = pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:stft with return_complex")


def spectrogram(x):
    spectrum = torch.stft(x, 32, 10, 20, torch.hann_window(20), return_complex=True)
    return torch.ones(5, 17) @ spectrum[..., :-1].abs() ** 2, spectrum.real, torch.stft(x[0], 8, return_complex=False)


def vocoder(x):
    window = torch.hamming_window(16)
    spectrum = torch.stft(x, 16, 6, window=window, normalized=True, return_complex=True)
    changed = torch.polar(spectrum.abs().sqrt(), spectrum.angle()) * torch.exp(1j * spectrum.real)
    return torch.istft(changed, 16, 6, window=window, length=x.shape[1]), torch.istft(changed[0], 16, normalized=True)


def rotary(x):
    angles = torch.outer(torch.arange(x.shape[1]).float(), torch.tensor([1.0, 0.1]))
    pairs = torch.view_as_complex(torch.stack([x, -x, x * x, x + 1], -1).reshape(*x.shape, 2, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles).view(1, -1, 2)).flatten(2)


def filtered(x):
    n = x.shape[1]
    low = torch.fft.irfft(torch.fft.rfft(x, 2 * n) * (torch.fft.rfftfreq(2 * n) < 0.21), 2 * n)[:, :n]
    return low, torch.fft.fftn(x * torch.hann_window(n), norm="ortho").real, torch.fft.fftfreq(n, 0.5)


def arithmetic(x):
    z = torch.complex(x, x.flip(1))
    moved = torch.cat([z.conj(), x, torch.nn.functional.pad(z, (1, 0), value=2)], 1)[:, [3, 0]].T
    mixed = torch.where(x > 0, z / (z + 3 - 1j), 2 - z).masked_fill(x > 1, 1j) + torch.zeros_like(z)
    functions = (z.sqrt(), z.log(), 1 / z, z.sgn(), x.to(torch.complex128))
    results = (moved, mixed, z @ z.mH / x.shape[1], (z**2).mean(1), *functions)
    return [torch.view_as_real(each.resolve_conj()) for each in results], z.conj().imag, z == z.real


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


FUNCTIONS = [spectrogram, vocoder, rotary, filtered, arithmetic]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_model_with_complex_values_takes_every_length(function):
    model = model_of(lambda self, x: function(x))
    module = imported(model, shapes={"x": ("batch", "n")}, domain={"batch": (1, 4), "n": (20, 200)}, fallback=False)
    for x in (torch.randn(1, 20), torch.randn(3, 77)):
        close(list(module(x).values()), torch.utils._pytree.tree_leaves(function(x)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_torch_compile_makes_one_graph_of_it(function):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(function, backend="nox", dynamic=True, options={"backend": "reference", "fallback": False})
    for x in (torch.randn(3, 77), torch.randn(3, 100)):
        close(compiled(x), function(x))
    assert counters["stats"]["unique_graphs"] == 1


def test_istft_refuses_windows_that_leave_a_gap():
    def forward(self, x):
        return torch.istft(torch.view_as_complex(x), 8, 8, window=torch.hann_window(8), center=False)

    with pytest.raises(nox.InputError, match="add up to 0"):
        imported(model_of(forward), torch.ones(5, 3, 2))(torch.ones(5, 3, 2))
