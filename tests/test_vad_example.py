"""examples/silero_vad, on a small recurrent model with Silero's interface, against the Python module."""

import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from tests.export.support import STRICT, make, run

EXAMPLE = Path(__file__).parents[1] / "examples/silero_vad"
# It follows the loudness, context included, and needs some frames to forget it.
MODEL = """<ir_version: 9, opset_import: ["" : 18]>
vad (float[?, ?] input, float[2, ?, 128] state, int64 sr) => (float[?, 1] output, float[2, ?, 128] stateN)
<int64[1] last = {1}, int64[2] outer = {0, 2}, float half = {0.5}, float gain = {2000}> {
    rate = Cast <to = 1> (sr)
    factor = Div(gain, rate)
    energy = ReduceL2(input, last)
    added = Mul(energy, factor)
    kept = Mul(state, half)
    stateN = Add(kept, added)
    mean = ReduceMean <keepdims = 0> (stateN, outer)
    column = Unsqueeze(mean, last)
    output = Tanh(column)
}"""
LOUDNESS = np.repeat([0, 0.2, 0, 0.3, 0, 0.075, 0, 0.25, 0.075, 0, 0.3], [3, 6, 3, 4, 9, 8, 4, 4, 8, 9, 3])
NOISE = np.random.default_rng(0).standard_normal((len(LOUDNESS), 512)) * LOUDNESS[:, None]
SAMPLES = (NOISE.clip(-1, 1) * 32767).astype("<i2").ravel()[:-100]


def chunk(name, content, size=None):
    return name + struct.pack("<I", len(content) if size is None else size) + content + bytes(len(content) % 2)


def fmt(kind=1, channels=1, rate=16000, bits=16, extensible=False):
    frame = channels * bits // 8
    plain = struct.pack("<HHIIHH", 0xFFFE if extensible else kind, channels, rate, rate * frame, frame, bits)
    extension = struct.pack("<HHIH", 22, bits, 4, kind) + bytes.fromhex("000000001000800000aa00389b71")
    return chunk(b"fmt ", plain + extension if extensible else plain)


def riff(*chunks):
    return chunk(b"RIFF", b"".join([b"WAVE", *chunks]))


DATA = chunk(b"data", SAMPLES.tobytes())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vad")
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", str(folder / "model.onnx"), str(folder)])
        module = runpy.run_path(str(EXAMPLE / "export.py"), run_name="__main__")["module"]
    library = make(folder, "libsilero.a") / "libsilero.a"
    run("cc", "-O2", *STRICT.split(), f"-I{folder}", EXAMPLE / "vad.c", library, "-lm", "-o", folder / "vad")

    def vad(path, content=None, weights=folder / "weights.bin"):
        done = subprocess.run([folder / "vad", weights, path], input=content, capture_output=True, check=False)
        rows = [list(map(float, re.findall(r"\d+\.\d+", line))) for line in done.stdout.decode().splitlines()]
        return done.returncode, rows, done.stderr.decode()

    return SimpleNamespace(vad=vad, segments=segments(module, SAMPLES))


def segments(module, samples):
    """The start, the end and the highest probability of each."""
    windows = torch.from_numpy(np.pad(samples / 32768, (64, -len(samples) % 512))).float().unfold(0, 576, 512)
    probabilities = np.array([float(module(window[None])["output"]) for window in windows])
    marks = "".join("S" if p >= 0.5 else "s" if p >= 0.35 else "." for p in probabilities)
    spans = (each.span() for each in re.finditer(r"S(\.{0,3}[Ss])*", marks))
    return [[a * 512 / 16000, min(b * 512, len(samples)) / 16000, probabilities[a:b].max()] for a, b in spans]


def assert_segments(found, expected):
    np.testing.assert_allclose(np.array(found)[:, :2], np.array(expected)[:, :2], rtol=0, atol=5.01e-4)
    np.testing.assert_allclose(np.array(found)[:, 2], np.array(expected)[:, 2], rtol=0, atol=1e-6)


def test_it_prints_the_segments_of_the_modules_probabilities(example, tmp_path):
    assert len(example.segments) == 3
    for content in (
        riff(fmt(), DATA),
        riff(chunk(b"JUNK", bytes(28)), fmt(), chunk(b"LIST", b"INFO data fmt"), DATA, chunk(b"id3 ", b"\x7f" * 4000)),
        riff(fmt(extensible=True), chunk(b"fact", bytes(4)), DATA),
        *(riff(fmt(), chunk(b"data", SAMPLES.tobytes(), size)) for size in (0, 0x7FFFF000, 0xFFFFFFFF)),
    ):
        (tmp_path / "speech.wav").write_bytes(content)
        for status, found, error in (example.vad(tmp_path / "speech.wav"), example.vad("-", content)):
            assert (status, error) == (0, "")
            assert_segments(found, example.segments)
    assert example.vad("-", riff(fmt(), chunk(b"data", b""))) == (0, [], "")


def test_it_names_what_is_wrong_with_a_file(example, tmp_path):
    for content, cause in (
        (riff(fmt(channels=2), DATA), "has 2 channels"),
        (riff(fmt(rate=44100), DATA), "44100 Hz"),
        (riff(fmt(bits=24, extensible=True), DATA), "24-bit samples"),
        (riff(fmt(kind=3, bits=32), DATA), "floats"),
        (riff(fmt(kind=3, extensible=True), DATA), "floats"),
        (b"RF64" + riff(fmt(), DATA)[4:], "kind RF64"),
        (b"OggS" + bytes(100), "not a WAV file"),
        (b"", "not a WAV file"),
        (riff(DATA), "no format"),
        (riff(fmt(), chunk(b"LIST", b"", 0xFFFFFFFF)), "ends before its samples"),
        (riff(fmt(), DATA)[:-2000], "cut short by 1000 samples"),
    ):
        status, _, error = example.vad("-", content)
        assert status == 2 and cause in error
    assert "No such file" in example.vad(tmp_path / "missing.wav")[2]
    assert "Is a directory" in example.vad(tmp_path)[2]
    assert "the weights are not those" in example.vad("-", b"", weights=EXAMPLE / "vad.c")[2]
