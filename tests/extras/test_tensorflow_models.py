"""Whole models, control flow, files and options of `load_tensorflow`, against TensorFlow itself."""

import pickle
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import nox

tf1 = tf.compat.v1
ROWS = tf.TensorSpec([None, 3], name="x")


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_same(found, expected):
    for ours, theirs in zip(found.values(), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours.numpy(), np.asarray(theirs), rtol=1e-4, atol=1e-5, strict=True)


def written(graph_def, folder, name="model.pb"):
    return tf.io.write_graph(graph_def, str(folder), name, as_text=name.endswith("txt"))


@pytest.fixture(params=["saved", "functional", "switch and merge"])
def export(request, tmp_path):
    def write(function, *specs):
        concrete = tf.function(function).get_concrete_function(*specs)
        if request.param == "saved":
            tf.saved_model.save(tf.Module(), tmp_path, signatures=concrete)
            return tmp_path
        is_lowered = request.param == "switch and merge"
        graph_def = convert_variables_to_constants_v2(concrete, lower_control_flow=is_lowered).graph.as_graph_def()
        assert any(node.op == "Merge" for node in graph_def.node) == is_lowered
        return written(graph_def, tmp_path)

    return write


def test_mobilenet_v2_matches_tensorflow_at_every_batch_size(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classifier_activation=None)
    for layer in model.layers:  # with the initial statistics the signal dies out, and every result is 0
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(random(8, 96, 96, 3), training=True)
    model.export(tmp_path, verbose=False)
    name = model.inputs[0].name
    module = nox.compile(nox.load_tensorflow(tmp_path, domain={f"{name}_dim0": (1, 4)}))
    for batch in (1, 4):
        images = random(batch, 96, 96, 3)
        expected = model(images).numpy()
        assert expected.std() > 0.1
        np.testing.assert_allclose(module(images)["output_0"].numpy(), expected, atol=1e-3 * expected.std())


def test_an_lstm_takes_any_length(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 3), name="x"), keras.layers.LSTM(4, return_sequences=True)])
    model.export(tmp_path, verbose=False)
    graph = nox.load_tensorflow(tmp_path, domain={"batch": (1, 4), "time": (1, 9)}, shapes={"x": ("batch", "time", 3)})
    module = nox.compile(graph)
    for x in (random(1, 1, 3), random(3, 7, 3)):
        assert_same(module(x), model(x))


def loop_with_a_branch(x, n):
    total = tf.zeros_like(x)
    for i in tf.range(n):
        if tf.reduce_sum(x) > 0:
            x, total = x - 1.5, total + x
        else:
            x = x * 0.5 + tf.cast(i, tf.float32)
    return x, total


def test_a_loop_with_a_branch_matches_tensorflow(export):
    path = export(loop_with_a_branch, ROWS, tf.TensorSpec([], tf.int32, "n"))
    module = pickle.loads(pickle.dumps(nox.compile(nox.load_tensorflow(path, domain={"x_dim0": (1, 8)}))))
    for rows, iterations in ((1, 0), (2, 1), (8, 6)):
        assert_same(
            module(x=random(rows, 3), n=iterations), loop_with_a_branch(tf.constant(random(rows, 3)), iterations)
        )


def test_a_tensor_array_is_written_in_any_order(export):
    def backwards(x):
        count = tf.shape(x)[0]
        rows = tf.TensorArray(tf.float32, count)
        for i in tf.range(count):
            rows = rows.write(count - 1 - i, x[i] * 2)
        return rows.stack()

    module = nox.compile(nox.load_tensorflow(export(backwards, ROWS), domain={"x_dim0": (1, 8)}))
    assert_same(module(random(5, 3)), random(5, 3)[::-1] * 2)


def test_nested_control_flow_of_tensorflow_1(tmp_path):
    def twice(i, y):
        return i + 1, tf1.while_loop(lambda z: tf.reduce_max(z) < 9, lambda z: tf.abs(z) * 2 + x[0] ** 2, [y - 7])

    tf1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf1.Session() as session:
            x = tf1.placeholder(tf.float32, [3], "input")
            flag = x[0] > 0
            y = tf1.cond(flag, lambda: tf1.while_loop(lambda i, y: i < 2, twice, [0, x])[1], lambda: tf.ones(3))
            y = tf1.cond(flag, lambda: tf1.cond(x[1] > 0, lambda: y + x, lambda: y * x), lambda: -y)
            y = tf.identity(y, "result")
            module = nox.compile(nox.load_tensorflow(written(session.graph_def, tmp_path, "model.pbtxt")))
            for given in np.float32([[1, 2, 3], [1, -2, 3], [-1, 2, 3]]):
                assert_same(module(input=given), session.run(y, {x: given}))
    finally:
        tf1.enable_control_flow_v2()


def test_a_saved_model_of_tensorflow_1_brings_its_variables(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        x = -tf1.placeholder(tf.float32, [2, 3], "input")  # the signature feeds what follows the placeholder
        y = x @ tf1.Variable(random(3, 4), use_resource=False) + tf1.Variable(random(4), use_resource=True)
        session.run(tf1.global_variables_initializer())
        tf1.saved_model.simple_save(session, str(tmp_path / "saved"), {"rows": x}, {"scores": y})
        unfrozen = written(session.graph_def, tmp_path)
    module = nox.compile(nox.load_tensorflow(tmp_path / "saved"))
    assert_same(module(rows=random(2, 3)), random(2, 3) @ random(3, 4) + random(4))
    with pytest.raises(nox.ModelError, match="not frozen"):
        nox.load_tensorflow(unfrozen, outputs=[y.name])
    with pytest.raises(nox.InputError, match="serving_default"):
        nox.load_tensorflow(tmp_path / "saved", signature="train")
    next((tmp_path / "saved" / "variables").glob("*.data-*")).write_bytes(b"short")
    with pytest.raises(nox.ModelError, match="cannot read the weights"):
        nox.load_tensorflow(tmp_path / "saved")


def test_an_assertion_is_checked_at_each_call(export):
    def checked(x):
        tf.debugging.assert_positive(x)
        return tf.sqrt(x)

    module = nox.compile(nox.load_tensorflow(export(checked, ROWS), domain={"x_dim0": (1, 8)}))
    assert_same(module(abs(random(2, 3))), np.sqrt(abs(random(2, 3))))
    with pytest.raises(nox.InputError, match="assertion"):
        module(random(2, 3))


def test_an_assertion_in_a_loop_is_checked_on_each_iteration(export):
    def countdown(x):
        for _ in tf.range(3):
            x -= 1
            tf.debugging.assert_positive(x)
        return x

    module = nox.compile(nox.load_tensorflow(export(countdown, tf.TensorSpec([], name="x"))))
    assert_same(module(3.5), np.float32(0.5))
    with pytest.raises(nox.InputError, match="assertion"):
        module(2.5)


def test_an_embedding_and_attention_take_any_length(tmp_path):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = keras.layers.LayerNormalization()(keras.layers.Embedding(10, 8)(ids))
    x = keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = keras.layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="gelu")(x)
    model = keras.Model(ids, keras.layers.GRU(4, go_backwards=True)(x))
    model.export(tmp_path, verbose=False)
    module = nox.compile(nox.load_tensorflow(tmp_path, domain={"ids_dim0": (1, 4), "ids_dim1": (1, 9)}))
    for given in (np.int32([[3]]), np.int32([[1, 9, 0, 4, 4], [2, 7, 5, 8, 6]])):
        assert_same(module(given), model(given))


@pytest.fixture
def unknown_rank(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.nn.relu(tf.negative(tf1.placeholder(tf.float32, None, "input"), "inner"), "output")
    return written(graph.as_graph_def(), tmp_path)


@pytest.mark.parametrize("port", ["", ":0"])
def test_a_name_means_the_same_with_its_port(unknown_rank, port):
    options = {"shapes": {f"input{port}": ("n", 3)}, "outputs": [f"inner{port}"]}
    module = nox.compile(nox.load_tensorflow(unknown_rank, domain={"n": (1, 4)}, **options))
    np.testing.assert_array_equal(module.run({f"input{port}": random(2, 3)})[f"inner{port}"], -random(2, 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, nox.ShapeError, "'input' has no declared rank"),
        ({"shapes": {"image": (1,)}}, nox.InputError, r"inputs are \['input'\]"),
        ({"shapes": {"input": (None,)}, "domain": {"batch": (1, 2)}}, nox.DomainError, "input_dim0"),
        ({"outputs": ["logits"]}, nox.InputError, r"outputs are \['output'\]"),
    ],
)
def test_a_wrong_option_is_explained(unknown_rank, options, error, message):
    with pytest.raises(error, match=message):
        nox.load_tensorflow(unknown_rank, **options)


def test_unsupported_ops_are_listed_at_once_and_can_be_defined(export):
    def model(x):
        return tf.cond(x[0, 0] > 0, lambda: tf.math.lgamma(x), lambda: tf.math.xlogy(x, x * x)) + tf.math.xdivy(x, x)

    path = export(model, tf.TensorSpec([2, 3], name="x"))
    with pytest.raises(nox.UnsupportedError, match=r"(?s)Lgamma: 1 node.*Xdivy: 1 node.*Xlogy: 1 node.*op_map"):
        nox.load_tensorflow(path)
    op_map = {"Lgamma": lambda node, x: x, "Xdivy": lambda node, a, b: a / b, "Xlogy": lambda node, a, b: a * b.log()}
    x = -abs(random(2, 3))
    assert_same(nox.compile(nox.load_tensorflow(path, op_map=op_map))(x), model(x))


def test_an_op_that_tensorflow_does_not_know_can_be_defined(tmp_path):
    with tf.Graph().as_default() as graph:
        tf1.placeholder(tf.float32, [3], "x")
    graph_def = graph.as_graph_def()
    graph_def.node.add(name="y", op="Scale", input=["x"]).attr["by"].f = 3
    graph = nox.load_tensorflow(written(graph_def, tmp_path), op_map={"Scale": lambda node, x: x * node["by"]})
    assert_same(nox.compile(graph)(random(3)), random(3) * 3)


def test_a_write_to_a_variable_is_refused_not_dropped(tmp_path):
    model = tf.Module()
    model.calls = tf.Variable(0.0)

    @tf.function(input_signature=[ROWS])
    def counted(x):
        model.calls.assign_add(1.0)
        return x * model.calls

    tf.saved_model.save(model, tmp_path, signatures=counted)
    with pytest.raises(nox.UnsupportedError, match="AssignAddVariableOp"):
        nox.load_tensorflow(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\n\x7f\n\x05input", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"PK\x03\x04", "model.export"),
        (b"\x08\x0a\x12\x07pytorch", "load_onnx"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, data, message):
    (tmp_path / "model.pb").write_bytes(data)
    with pytest.raises(nox.ModelError, match=message):
        nox.load_tensorflow(tmp_path / "model.pb")


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(nox.ModelError, match=r"holds no saved_model\.pb"):
        nox.load_tensorflow(tmp_path)
    with pytest.raises(nox.ModelError, match="cannot read"):
        nox.load_tensorflow(tmp_path / "absent.pb")


def test_a_missing_tensorflow_names_the_extra(unknown_rank, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(nox.UnsupportedError, match=r"nox-compiler\[tensorflow\]"):
        nox.load_tensorflow(unknown_rank)
