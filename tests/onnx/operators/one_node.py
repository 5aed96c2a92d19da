"""Compiles a model of one node once, with dynamic dims, and compares it with ONNX Runtime at several sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

import nox
from tests.onnx.support import onnx_runtime

BACKENDS = ("reference", "c")


@dataclass
class Feed:
    """An input of the model. A dim is a number or a name, and `make(rng, shape, sizes)` gives the elements."""

    shape: tuple
    dtype: type
    make: Callable

    def draw(self, rng, sizes):
        return np.asarray(self.make(rng, [sizes.get(n, n) for n in self.shape], sizes), self.dtype)


def floats(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return Feed(shape, dtype, lambda rng, shape, sizes: rng.uniform(low, high, shape))


def ints(*shape, low=0, high, dtype=np.int64):
    """`high` is included, and may be the name of a dim."""
    return Feed(shape, dtype, lambda rng, shape, sizes: rng.integers(low, sizes.get(high, high) + 1, shape))


def fed(values, dtype=np.float32):
    """Fixed elements that the compiler does not get to see."""
    return Feed(np.shape(values), dtype, lambda *_: values)


def weights(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def model_of(op, inputs, outputs=1, opset=22, domain="", ml_opset=3, **attributes):
    """An input is a `Feed`, an array for an initializer, or None. `outputs` is a count, or a flag for each."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    flags = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if wanted else "" for i, wanted in enumerate(flags)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
        for name, x in zip(names, inputs)
        if isinstance(x, Feed)
    ]
    constants = [numpy_helper.from_array(x, name) for name, x in zip(names, inputs) if isinstance(x, np.ndarray)]
    node = helper.make_node(op, names, results, "node", domain=domain, **attributes)
    returned = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    opsets.append(helper.make_opsetid("ai.onnx.ml", ml_opset))
    graph = helper.make_graph([node], op, declared, returned, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def load(model, points=({},), **options):
    """The graph for the smallest domain that holds the points."""
    used = {dim.dim_param for each in model.graph.input for dim in each.type.tensor_type.shape.dim}
    domain = {name: (min(p[name] for p in points), max(p[name] for p in points)) for name in used if name}
    return nox.load_onnx(model, domain=domain, **options)


def check(op, inputs, points=({},), *, oracle=None, atol=1e-5, max_data_dim=None, **options):
    """`oracle` takes the inputs in order and returns the outputs, for what ONNX Runtime does not have."""
    model, rng = model_of(op, inputs, **options), np.random.default_rng(0)
    graph = load(model, points, max_data_dim=max_data_dim)
    modules = [nox.compile(graph, backend=backend) for backend in BACKENDS]
    for sizes in points:
        feeds = {f"x{i}": x.draw(rng, sizes) for i, x in enumerate(inputs) if isinstance(x, Feed)}
        expected = oracle(*feeds.values()) if oracle else onnx_runtime(model)(feeds)
        for backend, module in zip(BACKENDS, modules):
            for (name, got), wanted in zip(module.run(feeds).items(), expected, strict=True):
                tolerance = {"rtol": 1e-4, "atol": atol} if wanted.dtype.kind == "f" else {"rtol": 0}
                where = f"{name} on {backend} at {sizes}"
                np.testing.assert_allclose(got.numpy(), wanted, **tolerance, err_msg=where, strict=True)
