"""Small models in ONNX's text syntax, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import nox


def parse(text, opset=18, domains=""):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]>\n{text}')


def floats(*shape):
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(np.float32)


def compiled(model, target=None, **options):
    return nox.compile(nox.load_onnx(model, **options), **(target or {"backend": "reference"}))


def results(module, **feeds):
    return [tensor.cpu().numpy() for tensor in module(**feeds).values()]


def assert_same(found, expected):
    for got, wanted in zip(found, map(np.asarray, expected), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def onnx_runtime(model):
    """The model as a function of its feeds, run as it is written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: session.run(None, feeds)


def assert_matches_onnxruntime(model, module, **feeds):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    assert_same(results(module, **feeds), onnx_runtime(model)(feeds))
