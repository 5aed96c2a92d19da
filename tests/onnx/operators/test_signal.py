import numpy as np
import pytest

import nox
from tests.onnx.operators.one_node import check, f32, fed, floats, i64, load, model_of, weights


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0].astype(np.complex128)


def as_pairs(z):
    return [np.stack([z.real, z.imag], -1).astype(np.float32)]


def lengths(*ns):
    return [{"n": n} for n in ns]


@pytest.mark.parametrize(
    "points", [lengths(1, 5, 16), lengths(4096), lengths(1000), lengths(1031), lengths(1, 600, 1021, 2048)], ids=str
)
@pytest.mark.parametrize("parts", [1, 2])
def test_short_long_prime_and_symbolic_lengths(points, parts):
    check("DFT", [floats(2, "n", parts)], points, oracle=lambda x: as_pairs(np.fft.fft(as_complex(x))), atol=1e-4)


def test_whether_a_signal_is_complex_may_be_symbolic():
    points = [{"parts": 1}, {"parts": 2}]
    check("DFT", [floats(2, 5, "parts")], points)
    module = nox.compile(load(model_of("DFT", [floats(2, 5, "parts")]), [*points, {"parts": 3}]), backend="reference")
    with pytest.raises(nox.ShapeError, match="1 or 2 parts, not 3"):
        module(weights(2, 5, 3))


def test_a_long_transform_needs_no_square_table():
    graph = load(model_of("DFT", [floats(1, 2**16, 2)]))
    tables = [value.constant for node in graph.builder.nodes for value in node.inputs if value.constant is not None]
    assert max(table.numel() for table in tables) <= 2**16


def test_the_inverse_along_an_inner_axis_of_opset_17():
    def oracle(x):
        return as_pairs(np.fft.ifft(as_complex(x), 6, axis=1))

    check("DFT", [floats(2, "n", 3, 2), i64(6)], lengths(3, 9), oracle=oracle, opset=17, inverse=1)


@pytest.mark.parametrize("length", [None, 7, 8])
def test_the_onesided_inverse_is_real(length):
    def oracle(x):
        return [np.fft.irfft(as_complex(x), length)[..., None].astype(np.float32)]

    check("DFT", [floats(2, "n", 2), length and i64(length)], lengths(2, 5, 9), oracle=oracle, inverse=1, onesided=1)


@pytest.mark.parametrize("step", [i64(5), fed(5, np.int64)], ids=["known", "from data"])
def test_stft_of_signals_of_any_length(step):
    check("STFT", [floats(2, "n", 1), step, weights(16)], lengths(16, 20, 61), opset=17, atol=1e-4)


def test_stft_refuses_a_signal_shorter_than_a_frame():
    module = nox.compile(load(model_of("STFT", [floats(1, "n", 1), i64(4), None, i64(8)]), lengths(1, 20)))
    with pytest.raises(nox.ShapeError, match="frames of 8 points"):
        module(np.zeros((1, 7, 1), np.float32))


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows_whose_size_is_data(op):
    check(op, [fed(11, np.int64)], opset=17, periodic=int(op == "HannWindow"), max_data_dim=16)


def test_mel_filters_of_a_speech_model():
    check("MelWeightMatrix", [i64(40), i64(400), i64(16000), fed(20.0), f32(7600)], opset=17)
