"""Each op matches TensorFlow, on an NHWC image whose batch and height are symbolic."""

import numpy as np
import pytest
import tensorflow as tf

import nox
from nox.frontends.tensorflow.operators.arithmetic import _FACTORIES

raw = tf.raw_ops


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def whole(x):
    return tf.cast(x * 9, tf.int32)


def transposed(x, padding, extra):
    shape = [tf.shape(x)[0], tf.shape(x)[1] * 2 + extra, 12 + extra, 5]
    return tf.nn.conv2d_transpose(x, random(3, 3, 5, 4), shape, 2, padding)


def batch_norm(x, **options):
    return tf.compat.v1.nn.fused_batch_norm(x, random(4), random(4) * 2, **options)[0]


def resized(x):
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
    return [op(images=x, size=[13, 4], **mode) for op in ops for mode in modes]


CASES = {
    "conv": lambda x: [
        tf.nn.conv2d(x, random(3, 2, 4, 5), 2, "SAME"),
        tf.nn.conv2d(x, random(2, 2, 4, 5), 1, "SAME", dilations=2),
        tf.nn.conv2d(x, random(3, 3, 2, 6), 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        tf.nn.conv3d(x[:, None], random(1, 3, 3, 4, 2), [1, 1, 2, 1, 1], "VALID"),
    ],
    "depthwise": lambda x: tf.nn.bias_add(tf.nn.depthwise_conv2d(x, random(3, 3, 4, 2), [1] * 4, "SAME"), random(8)),
    "atrous": lambda x: tf.nn.atrous_conv2d(x, random(3, 3, 4, 2), 2, "SAME"),
    "transposed": lambda x: [transposed(x, "SAME", 0), transposed(x, "SAME", -1), transposed(x, "VALID", 2)],
    "pool": lambda x: [
        f(x, 3, 2, padding) for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for padding in ("SAME", "VALID")
    ],
    "batch norm": lambda x: [batch_norm(x, mean=random(4), variance=random(4) ** 2, is_training=False), batch_norm(x)],
    "blocks": lambda x: [
        tf.nn.depth_to_space(tf.tile(x, [1, 1, 1, 2]) + random(8), 2),
        tf.nn.space_to_depth(x[:, :4], 2),
    ],
    "resize": resized,
    "ranges": lambda x: [
        tf.range(0.0, 1.0, 0.01),
        tf.floor(tf.range(0.1, 3.0, 0.1) * 10),
        tf.range(0.0, tf.cast(tf.shape(x)[1], tf.float32) * 0.3, 0.3),
        tf.range(*(tf.constant(n, tf.float64) for n in (0.1, 3.0, 0.1))),
    ],
    "rounded quotients": lambda x: [
        function(tf.cast(tf.round(x * 9), dtype), tf.cast(tf.ones_like(x) * 0.1, dtype))
        for function in (tf.math.floordiv, tf.math.floormod)
        for dtype in (tf.float32, tf.float64, tf.float16)
    ],
    "remainders and powers": lambda x: [
        tf.truncatemod(x, 0.3),
        whole(x) ** 3,
        tf.abs(x) ** x,
        tf.math.log(tf.math.erfc(x * 2)),
    ],
    "clips": lambda x: [raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=0.5) for low in (-0.5, 1.0)],
    "integers": lambda x: [whole(x) // -4, whole(x) % -4, tf.truncatediv(whole(x), 4), tf.reduce_mean(whole(x), 1)],
    "activations": lambda x: [tf.nn.gelu(x), tf.nn.silu(x), tf.nn.leaky_relu(x), tf.nn.relu6(x * 9), tf.nn.softmax(x)],
    "guarded": lambda x: [tf.math.divide_no_nan(x, tf.nn.relu(x)), tf.clip_by_value(x, -1, 1), tf.add_n([x, x, x])],
    "select": lambda x: [raw.Select(condition=x[:, 0, 0, 0] > 0, x=x, y=-x), tf.where(x[0, 0] > 0)],
    "reductions": lambda x: [
        tf.reduce_sum(x, []),
        tf.reduce_max(x, [1, -1], True),
        tf.reduce_any(x > 2),
        tf.argmin(x, 1),
    ],
    "scans": lambda x: [tf.cumsum(x, 1, exclusive=True, reverse=True), tf.math.cumprod(x, -1, exclusive=True)],
    "matmuls": lambda x: [tf.matmul(x, x, transpose_b=True), tf.einsum("bhwc,cd->bhd", x, random(4, 2))],
    "slices": lambda x: [
        x[:, ::-2, None, ..., -1],
        x[..., 1:-1, None, :],
        x[0, -2:],
        tf.slice(x, [0, 1, 2, 0], [-1, -1, 2, 3]),
    ],
    "joins": lambda x: [
        *tf.split(x, [1, -1], 1),
        *tf.split(x, 2, -1),
        tf.stack(tf.unstack(x, axis=3), 1),
        tf.concat([x, x], 1),
    ],
    "shapes": lambda x: [tf.reshape(x, [tf.shape(x)[0], -1]), tf.range(tf.size(x)), tf.fill(tf.shape(x)[:2], 2.0)],
    "pads": lambda x: [
        tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
    ],
    "gathers": lambda x: [
        tf.gather(x, [[3, 0]], axis=2),
        tf.gather(x, abs(whole(x[:, :2, :3, 0])) % 4, axis=3, batch_dims=1),
        tf.gather_nd(x, [[0, 1], [0, 3]]),
    ],
    "scatters": lambda x: [
        tf.tensor_scatter_nd_update(x, [[0, 1]], x[:1, 0]),
        tf.scatter_nd([[1], [1]], x[0, :2], [3, 6, 4]),
    ],
    "picks": lambda x: [*tf.math.top_k(x, 2), tf.one_hot(whole(x), 5, axis=1), tf.linalg.band_part(x, 1, -1)],
    "case": lambda x: tf.switch_case(tf.shape(x)[0], [lambda: x, lambda: x * 2, lambda: -x]),
    "growing loop": lambda x: tf.while_loop(
        lambda y: tf.shape(y)[0] < 4, lambda y: [tf.concat([y, x], 0)], [x], [tf.TensorShape([None, None, 6, 4])]
    ),
}


def assert_matches(function, folder):
    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 6, 4], name="x"))
    path = tf.io.write_graph(concrete.graph.as_graph_def(), str(folder), "model.pb", as_text=False)
    outputs = [each.name for each in concrete.outputs]
    graph = nox.load_tensorflow(path, domain={"x_dim0": (1, 3), "x_dim1": (4, 9)}, outputs=outputs, max_data_dim=128)
    module = nox.compile(graph, backend="reference")
    for x in (random(1, 5, 6, 4), random(3, 8, 6, 4)):
        for found, expected in zip(module(x).values(), tf.nest.flatten(concrete(x)), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_family_of_ops_matches_tensorflow(name, tmp_path):
    assert_matches(CASES[name], tmp_path)


def test_the_ops_that_are_one_factory_match_tensorflow(tmp_path):
    def applied(op, x):
        x = x[0, 0]
        special = {"SelectV2": (x > 0, x, 1.0)}
        x = x > 0 if op.startswith("Logical") else whole(x) if op.startswith(("Bitwise", "Invert")) else x
        count = len(tf.compat.v1.get_default_graph().op_def_for_type(op).input_arg)
        return getattr(raw, op).__wrapped__(*special.get(op, (x, x[::-1])[:count]))

    assert_matches(lambda x: [applied(op, x) for op in _FACTORIES], tmp_path)


def imported(function, folder, specs, **options):
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    path = tf.io.write_graph(concrete.graph.as_graph_def(), str(folder), "model.pb", as_text=False)
    return nox.compile(nox.load_tensorflow(path, outputs=[each.name for each in concrete.outputs], **options))


def test_every_pair_of_sizes_gives_the_pixels_of_tensorflow(tmp_path):
    def function(a, b):
        modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
        return [op(images=a, size=[tf.shape(b)[0], 3], **mode) for op in ops for mode in modes]

    specs = [tf.TensorSpec([1, None, 2, 1], name="a"), tf.TensorSpec([None], name="b")]
    module = imported(function, tmp_path, specs, domain={"a_dim1": (1, 600), "b_dim0": (1, 600)})
    for source, target in [(480, 224), (1, 5), (5, 1), *np.random.default_rng(0).integers(1, 600, (300, 2)).tolist()]:
        a, b = random(1, source, 2, 1), random(target)
        for found, expected in zip(module(a=a, b=b).values(), function(a, b), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=0, atol=2e-6, strict=True)


REFUSED = {
    "gather": lambda i: tf.gather(random(4), i),
    "gather_nd": lambda i: tf.gather_nd(random(4), [[i]]),
    "scatter": lambda i: tf.scatter_nd([[i]], [1.0], [3]),
    "slice": lambda i: tf.slice(random(4), [i], [1]),
    "list": lambda i: tf.TensorArray(tf.float32, 4).unstack(random(4)).write(i, 1.0).stack(),
    "division": lambda i: 7 // (i + 1),
    "modulo": lambda i: 7 % (i + 1),
    "power": lambda i: tf.pow(2, i),
    "range": lambda i: tf.range(0, i),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_tensorflow_refuses_is_refused(name, tmp_path):
    function = tf.function(REFUSED[name], autograph=False)
    module = imported(REFUSED[name], tmp_path, [tf.TensorSpec([], tf.int32, name="i")], max_data_dim=8)
    np.testing.assert_array_equal(*module(np.array(2, np.int32)).values(), function(tf.constant(2)))
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.constant(-1))
    with pytest.raises(nox.InputError):
        module(np.array(-1, np.int32))
