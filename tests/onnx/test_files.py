import io
import pickle
import re

import numpy as np
import onnx
import pytest
import torch

import nox
from tests.onnx.support import assert_same, compiled, floats, parse, results

WEIGHT = floats(40, 40)


def weighted(as_attribute=False):
    model = parse("g (float[2, 40] x) => (float[2, 40] y) { y = MatMul(x, w) }")
    weight = onnx.numpy_helper.from_array(WEIGHT, "w")
    if as_attribute:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    return model


def save_apart(folder, as_attribute=False, **entries):
    """Saves the model with its weight in a second file, and then overwrites entries of the reference to that."""
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(weighted(as_attribute), path, save_as_external_data=True, location="weights", convert_attribute=True)
    if entries:
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())
    return path


def assert_multiplies(source):
    x = floats(2, 40)
    np.testing.assert_allclose(results(compiled(source), x=x)[0], x @ WEIGHT, atol=1e-5)


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    path = tmp_path / "a 'model' \N{SNOWMAN} #1.json"
    path.write_bytes(weighted().SerializeToString())
    for source in (path, str(path), path.read_bytes(), weighted()):
        assert_multiplies(source)


@pytest.mark.parametrize("as_attribute", [False, True])
def test_external_data_is_found_beside_the_model(tmp_path, as_attribute):
    assert_multiplies(save_apart(tmp_path / "a folder", as_attribute))


def test_external_data_is_mapped_and_not_copied(tmp_path):
    weight = nox.load_onnx(save_apart(tmp_path)).tensors["w"].value.constant
    with (tmp_path / "weights").open("r+b") as file:
        file.write(np.float32(7).tobytes())
    assert weight[0, 0] == 7


def test_external_data_may_lie_past_4_gb_and_be_unaligned(tmp_path):
    offset = 2**32 + 1
    path = save_apart(tmp_path, offset=offset)
    with (tmp_path / "weights").open("wb") as file:  # a sparse file, which takes no room
        file.seek(offset)
        file.write(WEIGHT.tobytes())
    assert_multiplies(path)


def test_a_download_cache_may_link_the_model_and_its_data_into_one_store(tmp_path):
    save_apart(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert_multiplies(tmp_path / "snapshot" / "model.onnx")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    outside = tmp_path / "elsewhere"
    outside.write_bytes(WEIGHT.tobytes())
    path = save_apart(tmp_path / "model", location={"relative": "../elsewhere", "absolute": outside, "link": "l"}[way])
    (tmp_path / "model" / "l").symlink_to(outside)
    with pytest.raises(nox.ModelError, match=r"'w' keeps its data in .* outside the model's folder"):
        nox.load_onnx(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is missing"), (b"", "is empty"), (b"12345678", "truncated"), (b"version https://git-lfs", "git lfs pull")],
)
def test_missing_or_damaged_external_data_is_refused(tmp_path, content, message):
    path = save_apart(tmp_path)
    (tmp_path / "weights").unlink()
    if content is not None:
        (tmp_path / "weights").write_bytes(content)
    with pytest.raises(nox.ModelError, match=f"'w' keeps its data in 'weights'.*{message}"):
        nox.load_onnx(path)


def test_external_data_needs_the_path_of_the_model(tmp_path):
    with pytest.raises(nox.ModelError, match="must be loaded by its path"):
        nox.load_onnx(save_apart(tmp_path).read_bytes())


def checkpoint():
    torch.save({"w": torch.zeros(2)}, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (weighted().SerializeToString()[:3000], "truncated"),
        (weighted().SerializeToString()[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><title>Not found</title></html>", "HTML"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b'\x40\0\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "TensorFlow graph"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model_is_called_what_it_is(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(nox.ModelError, match=rf"model\.onnx.*{message}"):
        nox.load_onnx(tmp_path / "model.onnx")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(nox.ModelError, match=re.escape(f"cannot read {str(path)!r}")):
            nox.load_onnx(path)


def test_every_truncation_of_a_model_is_a_clear_error():
    data = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }").SerializeToString()
    for length in range(len(data)):
        with pytest.raises(nox.NoxError):
            nox.load_onnx(data[:length])


def test_damaged_bytes_give_a_graph_or_a_clear_error():
    text = """g (float[n, 2] x, bool c) => (float[] y) <float[2] w = {1, 2}> { s = Softmax<axis=1>(x)
        y = If(c) <then_branch = t () => (float[] a) { a = Add(s, w) },
                   else_branch = e () => (float[] b) { b = Neg(x) }> }"""
    data, rng, refused = parse(text).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            nox.load_onnx(damaged)
        except nox.NoxError:
            refused += 1
    assert 0 < refused < 1500


def test_unknown_versions_are_refused():
    with pytest.raises(nox.UnsupportedError, match="opset 99"):
        nox.load_onnx(parse("g (float x) => (float y) { y = Neg(x) }", 99))
    with pytest.raises(nox.UnsupportedError, match=r"cannot bring .*Pad.* from opset 1"):
        nox.load_onnx(parse("g (float[2] x) => (float[4] y) { y = Pad <paddings = [1, 1]> (x) }", 1))
    model = weighted()
    model.ir_version = 99
    with pytest.raises(nox.UnsupportedError, match="IR version 99"):
        nox.load_onnx(model)


def test_a_tensor_whose_data_does_not_fit_its_shape_is_refused():
    model = weighted()
    model.graph.initializer[0].raw_data = bytes(12)
    with pytest.raises(nox.ModelError, match=r"'w' does not fit its type, float32\[40, 40\]"):
        nox.load_onnx(model)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers_are_made_dense(indices):
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([5, 6]), "w"), onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 2]))
    assert_same(results(compiled(model), x=np.zeros((2, 2), np.float32)), [[[0, 5], [6, 0]]])


def test_names_need_not_be_utf8():
    data = parse("g (float[2] QQ) => (float[2] y) { y = Neg(QQ) }").SerializeToString().replace(b"QQ", b"\xca\xe4")
    assert_same([compiled(data).run({r"\xca\xe4": floats(2)})["y"].numpy()], [-floats(2)])
