"""Real engines are built. A stand-in for TensorRT's runtime then runs each one's ONNX in ONNX Runtime."""

import ctypes
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tensorrt_rtx as trt

from nox.codegen.tensorrt import build
from tests.fuzz.regions import session_of
from tests.runtime.stand_in_torch import stand_in

WORKSPACE_BYTES = 4096  # that the first engine asks for; each later one asks for as much more
ALIGNMENT_BYTES = 64  # of torch's memory on the CPU, which stands in for the GPU's
_ACCEPTED = {"str": str, "typing.SupportsInt": int, "tuple": tuple, "typing_extensions.Buffer": bytes}


def like(real):
    """Lets each method be called only as one of the signatures in the real one's documentation allows."""

    def checked(name, method):
        lists = re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", getattr(real, name).__doc__)
        signatures = [re.findall(r", \w+: ([\w.]+)", each) for each in lists]

        def call(self, *arguments):
            def fits(kind, argument):
                return isinstance(argument, _ACCEPTED.get(kind) or getattr(trt, kind.rpartition(".")[2], ()))

            assert any(len(kinds) == len(arguments) and all(map(fits, kinds, arguments)) for kinds in signatures), name
            return method(self, *arguments)

        return call

    def decorate(fake):
        for name, member in list(vars(fake).items()):
            if not name.startswith("_"):
                assert hasattr(real, name), name
                setattr(fake, name, checked(name, member) if callable(member) else member)
        return fake

    return decorate


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """Two GPUs of sm_89 behind the stand-in driver. `built` has what TensorRT was given, and `runs` each execution."""
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path / "cache"))
    built, runs, loads = {}, [], []

    def building(trt, path, model, profiles, tools, real=build._built):
        plan = real(trt, path, model, profiles, tools)
        size = WORKSPACE_BYTES * (len(built) + 1)
        built[plan] = SimpleNamespace(
            model=onnx.load(path), session=session_of(path), profiles=profiles, tools=tools, workspace_bytes=size
        )
        return plan

    @like(trt.IExecutionContext)
    class Context:
        def __init__(self, engine):
            self._engine, self._profile, self._addresses = engine, 0, {}
            self._shapes = {each.name: None for each in engine.model.graph.input}

        def set_optimization_profile_async(self, profile, stream):
            self._profile = profile
            return profile < len(self._engine.profiles)

        def set_device_memory(self, address, size):
            assert size >= self._engine.workspace_bytes
            self._workspace = address

        def set_input_shape(self, name, shape):
            low, _, high = (each[list(self._shapes).index(name)] for each in self._engine.profiles[self._profile])
            self._shapes[name] = shape
            return all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))

        def get_tensor_shape(self, name):
            return trt.Dims(self._engine.session.run([name], self._feeds(np.zeros))[0].shape)

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return address != 0 and address % ALIGNMENT_BYTES == 0

        def execute_async_v3(self, stream):
            assert stream not in driver.captures
            addresses, session = iter([self._addresses[name] for name in self._shapes]), self._engine.session
            feeds = self._feeds(lambda shape, dtype: _array_at(next(addresses), shape, dtype).copy())
            for each, result in zip(session.get_outputs(), session.run(None, feeds)):
                _array_at(self._addresses[each.name], result.shape, result.dtype)[...] = result
            runs.append(
                SimpleNamespace(stream=stream, profile=self._profile, workspace=self._workspace, at={**self._addresses})
            )
            return True

        def _feeds(self, make):
            inputs = self._engine.model.graph.input
            types = [onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in inputs]
            return {name: make(shape, dtype) for (name, shape), dtype in zip(self._shapes.items(), types)}

    @like(trt.ICudaEngine)
    class Engine:
        def __init__(self, engine):
            self._engine = engine

        @property
        def device_memory_size_v2(self):
            return self._engine.workspace_bytes

        def create_execution_context(self, strategy):
            assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
            return Context(self._engine)

    @like(trt.Runtime)
    class Runtime:
        def __init__(self, logger):
            assert isinstance(logger, trt.ILogger)

        def deserialize_cuda_engine(self, plan):
            loads.append(plan)
            return Engine(built[plan]) if plan in built else None

    monkeypatch.setattr(build, "_built", building)
    monkeypatch.setattr("nox.codegen.tensorrt.engines._ALIGNMENT_BYTES", ALIGNMENT_BYTES)
    monkeypatch.setattr(trt, "Runtime", Runtime)
    with stand_in(monkeypatch, (8, 9), 99 * 1024) as driver:
        yield SimpleNamespace(built=built, runs=runs, loads=loads, driver=driver)


def _array_at(address, shape, dtype):
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype).reshape(shape)
