"""`noxc export`."""

import os
from pathlib import Path

import numpy as np
import pytest

import nox
import nox.generation
from tests.cli.support import DIMS
from tests.export.support import make, python_side
from tests.generation.support import generator_of, prompt, tiny


def built(folder, name="model"):
    return python_side(make(Path(folder), cflags="-O0"), name)["Model"]()


def test_an_onnx_file_and_its_artifact_are_exported(noxc):
    facts = noxc(f"export net.onnx {DIMS} -o first --name net --json")
    assert facts["files"] == sorted(os.listdir("first")) and not facts["is_generator"]
    noxc(f"compile net.onnx {DIMS}")
    assert "make -C second" in noxc("export net.nox -o second").out
    x = np.load("x.npy")
    for model in (built("first", "net"), built("second")):
        np.testing.assert_allclose(model(x, 2.0)["y"], np.tanh(2 * x) + x, rtol=1e-5)


@pytest.mark.slow
def test_a_transformers_model_and_a_saved_generator_are_exported(noxc):
    tiny("llama").save_pretrained("checkpoint")
    generator_of("llama").save("saved")
    assert noxc("export checkpoint --context 40 -o first --set max_new_tokens=5 --json")["is_generator"]
    noxc("export saved -o second --set max_new_tokens=5")
    expected = generator_of("llama").generate(prompt(4), max_new_tokens=5).tolist()
    for folder in ("first", "second"):
        assert built(folder)(prompt(4))["sequences"].tolist() == expected
    assert "already compiled" in noxc("export saved -o third --context 8", status=2).err


def test_mistakes_are_found_before_compiling(noxc, monkeypatch):
    for owner in (nox, nox.generation):
        monkeypatch.setattr(owner, "compile", lambda *args, **options: pytest.fail("it compiled"))
    tiny("llama").config.save_pretrained("checkpoint")
    Path("taken").mkdir()
    Path("taken/Makefile").write_text("mine")
    for line, message in [
        (f"net.onnx {DIMS} -o out --name 3d", "cannot start C symbols"),
        (f"net.onnx {DIMS} -o taken", "would overwrite"),
        (f"net.onnx {DIMS} -o x.npy/out", "is no folder"),
        (f"net.onnx {DIMS} -o out --backend reference", "leave out --backend"),
        (f"net.onnx {DIMS} -o out --context 8", "only to a generator"),
        ("net.onnx -o out", "have no bound"),
        ("missing.onnx -o out", "missing.onnx"),
        ("./missing -o out", "does not exist"),
        ("checkpoint -o taken", "would overwrite"),
        ("checkpoint -o out --dim batch=1:2", "only to an .onnx file"),
        ("checkpoint -o out --quantize static-int8", "needs calibration"),
        ("checkpoint -o out --set num_beams=3", "num_beams=3"),
        ("checkpoint -o out --set top_k=many", "whole number"),
        ("checkpoint -o out --set beams=3", "no entry"),
    ]:
        assert message in noxc(f"export {line} --json", status=2)["error"]
    assert not os.path.exists("out")
