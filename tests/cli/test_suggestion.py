"""The command that `noxc inspect` prints must compile the model."""

import shlex
from pathlib import Path

import pytest

from nox.cli import suggestion
from tests.cli.support import write_model

COUNT = """m (float[n] durations) => (y) <int64 zero = {0}, int64 one = {1}> {
    [add_up] total = ReduceSum<keepdims = 0>(durations)  frames = Cast<to = 7>(total)
    [count] r = Range(zero, frames, one)  f = Cast<to = 1>(r)  s = Softmax(f)  y = Softmax(s)
}"""
LOOP = """m (float[2] x, bool go) => (last, y) { [repeat] last, %s = Loop("", go, x) <body = b (i, c, v) => (%s) {
    d = Identity(c)  %s
}> %s }"""
MODELS = {
    "a size from data": (COUNT, "", "--max-data-dim 1024"),
    "a loop that collects": (
        LOOP % ("rows", "d, w, row", "w = Neg(v) row = Abs(v)", "y = Softmax(rows)"),
        "",
        "--max-data-dim",
    ),
    "a carry that grows": (
        LOOP.replace(", %s = Loop", "%s = Loop") % ("", "d, w", "w = Concat<axis = 0>(v, x)", "y = Neg(last)"),
        "",
        "--max-data-dim",
    ),
    "a wide window": ("m (float[1, 1, t] x) => (y) { y = MaxPool<kernel_shape = [400]>(x) }", "", "t=400:"),
    "one valid size": ("m (float[n] x, float[300] k) => (y) { y = MatMul(x, k) }", "", "n=300:"),
    "too much memory": (
        "m (float[a, b, c, d, e, f] x) => (y) { s = Softmax(x)  y = Softmax<axis = 0>(s) }",
        "",
        "a=1:",
    ),
    "a rank that depends on a dim": (
        "m (float[n, 2] x) => (y) { s = Squeeze(x)  r = Shape(s)  t = Add(r, r)  y = ConstantOfShape(t) }",
        "",
        "n=2:128",
    ),
    "odd names": ('m (float["a=b", "-c", "d e"] x) => (y) { y = Neg(x) }', "", "--dim=-c=1:128"),
    "the user's options": (
        "m (float[] x, float[n] h, int64 k) => (y, g) { y = Unsqueeze(x, k)  g = Neg(h)  z = Abs(y) }",
        "--shape x=p,q --constant k=0 --state h=g --keep z --dim p=1:4 --dim q=2,3 --where 'p*q<=6'",
        "--where 'p*q<=6'",
    ),
}


@pytest.mark.parametrize("cause", MODELS)
def test_the_printed_command_compiles(noxc, cause):
    text, options, expected = MODELS[cause]
    write_model("m.onnx", text)
    command = noxc(f"inspect m.onnx {options}").out.splitlines()[-1].strip()
    assert expected in command
    assert "compiled and saved" in noxc(command.removeprefix("noxc ")).out


def test_the_command_avoids_a_folder_that_is_no_artifact(noxc):
    Path("net.nox").mkdir()
    assert shlex.split(noxc("inspect net.onnx --json")["command"])[-2:] == ["--output", "net_1.nox"]


def test_no_command_is_printed_for_a_model_that_fits_no_memory(noxc):
    nodes = "big = Expand(x, shape)  s = Softmax(big)  y = Softmax<axis = 0>(s)"
    write_model("m.onnx", f"m (float[1] x) => (y) <int64[2] shape = {{4000000, 4000000}}> {{ {nodes} }}")
    facts = noxc("inspect m.onnx --json", status=1)
    assert facts["command"] is None and "TiB" in facts["problem"]


def test_ranges_shrink_with_the_memory(noxc, monkeypatch):
    monkeypatch.setattr(suggestion, "host_bytes", lambda: 100_000)
    assert "--dim batch=1:32 --dim seq=1:32" in noxc("inspect net.onnx").out


def test_inspect_and_compile_say_where_an_unbounded_size_comes_from(noxc):
    write_model("m.onnx", COUNT)
    cause = "'count' makes a size from the values in 'durations', by way of"
    shown = noxc("inspect m.onnx").out
    assert cause in shown and "float32[?]" in shown
    refusal = noxc("compile m.onnx --dim n=1:4", status=2).err
    assert cause in refusal and "--max-data-dim N" in refusal
