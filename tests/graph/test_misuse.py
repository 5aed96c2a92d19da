import os

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import nox
from nox.graph.custom_op import Op
from nox.runtime import cache
from tests.support import N, trace

DOMAIN = {N: (1, 4)}


def with_custom_op(execute, backend="c"):
    class Mine(Op):
        def execute_(self, input_tensors, output_tensors):
            return execute(input_tensors[0], output_tensors)

    with nox.Graph() as graph:
        graph.add_output(graph.add_op(Mine([nox.Tensor("x", (2,)) + 1])).outputs[0] + 1, "y")
    return nox.compile(graph, backend=backend)


@pytest.mark.parametrize(
    "execute", [lambda x, out: out.__setitem__(0, x * 2), lambda x, out: torch.mul(x, 2, out=out[0])]
)
def test_a_custom_op_may_replace_its_output_or_return_it(execute):
    assert with_custom_op(execute)(torch.ones(2))["y"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("execute", "message"),
    [(lambda x, out: x * 2, "returned a tensor of its own"), (lambda x, out: out[0].resize_(1), "but declared")],
)
@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_custom_op_that_leaves_its_output_unfilled_is_refused(execute, message, backend):
    with pytest.raises(nox.ModelError if "returned" in message else nox.ShapeError, match=message):
        with_custom_op(execute, backend)(torch.ones(2))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda graph, x: graph.add_op(Op), "an instance"),
        (lambda graph, x: graph.add_input("x"), "cannot be an input"),
        (lambda graph, x: graph.add_const("w", 1), "takes a Tensor"),
        (lambda graph, x: graph.add_const(nox.Tensor("w", (2,)), [[1], [1, 2]]), "cannot use"),
        (lambda graph, x: graph.add_const(nox.Tensor("w", (1,), "int8"), [300]), "cannot hold"),
        (lambda graph, x: graph.add_const(nox.Tensor("w", (1,), "int8"), [1.5]), "cannot hold"),
        (lambda graph, x: x.__setitem__(0, 1), "in place"),
        (lambda graph, x: nox.Graph("other", DOMAIN), "domain="),
        (lambda graph, x: nox.compile(graph, gears=3), "list of dicts"),
        (lambda graph, x: nox.compile(graph, arch=90), "unknown arch"),
        (lambda graph, x: nox.compile(graph, backend="reference").reset_state(N=2.0), "domain allows"),
        (lambda graph, x: nox.visualize_graph(graph, f"{__file__}/picture"), "cannot write"),
    ],
)
def test_a_wrong_argument_is_named(misuse, message):
    with nox.Graph(domain=DOMAIN) as graph:
        x = nox.Tensor("x", (N,))
        graph.add_output(x + 1)
        with pytest.raises(nox.NoxError, match=message):
            misuse(graph, x)


def test_execute_graph_takes_a_lone_tensor():
    graph = trace(lambda x: x + 1, (N,), domain=DOMAIN)
    assert nox.execute_graph(graph, torch.ones(2), backend="reference")["y0"].tolist() == [2, 2]


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_an_output_too_large_for_memory_is_a_device_error(backend):
    module = nox.compile(trace(lambda x: x.expand(1 << 44, N), (N,), domain=DOMAIN), backend=backend)
    with pytest.raises(nox.DeviceError, match=r"needs 256.0 TiB"):
        module(torch.ones(4))


def test_a_function_in_op_map_may_return_an_array():
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [2])
    model = helper.make_model(helper.make_graph([helper.make_node("Ones", [], ["y"])], "g", [], [output]))
    loader = nox.onnx.ONNXLoader(model)
    loader.op_map["Ones"] = lambda node: np.ones(2, np.float32)
    assert nox.execute_graph(loader.load(), backend="reference")["y"].tolist() == [1, 1]


def test_the_cache_needs_no_home_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path))
    assert cache.folder() == tmp_path
    monkeypatch.delenv("NOX_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.warns(UserWarning, match="builds will not be kept"):
        assert cache.folder().is_dir()


def test_a_memory_manager_takes_inputs_by_name_only():
    graph, manager = trace(lambda x: x + 1, (N,), domain=DOMAIN), nox.MemoryManager()
    manager.initialize(*graph.plan_memory(backend="reference"))
    with pytest.raises(nox.InputError, match="give a dict"):
        nox.execute_graph(graph, torch.ones(2))


def test_len_is_as_in_torch_and_size_is_the_bytes():
    with nox.Graph(domain={"n": (1, 4)}) as graph:
        fixed, varying = nox.Tensor("fixed", (3, 2)), nox.Tensor("varying", ("n", 2)).relu()
        assert (len(fixed), fixed.size) == (3, 24) and varying.size is None
        for unsized in (varying, fixed.sum()):
            with pytest.raises(TypeError, match="no fixed length") as caught:
                len(unsized)
            assert isinstance(caught.value, nox.ShapeError)
        ops = len(graph.ops)
        with pytest.raises(nox.ModelError, match="as a tensor"):
            graph.value_of([fixed, fixed])
        assert len(graph.ops) == ops


def test_an_unknown_name_is_a_key_error_that_lists_the_known_ones():
    with nox.Graph(state_tensors={"known": nox.Tensor("known", ())}) as graph:
        graph.add_output(graph.get_state("known") + 1, "known_next")
    module = nox.compile(graph, backend="reference")
    for mapping in (module.state, module(), module.outputs):
        with pytest.raises(KeyError, match=r"'other'.*\['known") as caught:
            mapping["other"]
        assert isinstance(caught.value, nox.InputError) and "other" not in mapping
    assert module.state.get("other") is None
