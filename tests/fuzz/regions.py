"""The reference back end, with the regions that TensorRT would get running as ONNX in ONNX Runtime."""

import functools
from unittest import mock

import onnxruntime
import torch

import nox
from nox import symbolic as S
from nox.codegen.target import Options
from nox.codegen.tensorrt import build, onnx_graph, onnx_model, package
from nox.codegen.tensorrt.regions import Engine
from nox.codegen.tensorrt.target import TensorRTTarget
from nox.compiler import passes
from nox.dtypes import DataType
from nox.ir.graph import Function


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def compiler(check):
    Engine.run = _run
    return functools.partial(_compile, check.startswith("built"))


def _compile(builds, graph, **options):
    def partition(function: Function, job, gear):
        target = TensorRTTarget("cpu", Options(), function.domain)
        # ONNX Runtime has few kernels for bfloat16.
        with mock.patch.dict(onnx_graph.TYPES):
            del onnx_graph.TYPES[DataType.BFLOAT16]
            function = target.with_engines(function)
        for part in target.parts if builds else ():
            tools = build.Toolchain.of(package.RTX, "cuda", [80], None, tf32=False)
            build.build_engine(onnx_model.model_of(part.function), [target.profile(part)], tools, "cuda")
        return function

    with mock.patch.object(passes, "PASSES", (*passes.PASSES, passes.Pass("engines", partition, for_reference=True))):
        return nox.compile(graph, **options)


@functools.lru_cache(64)
def _session(part):
    return session_of(onnx_model.model_of(part.function).SerializeToString())


def _run(op, results, inputs):
    results = op.infer_all()  # with the dims of this call
    if not any(S.product(each.shape) for each in results):
        return [torch.empty(each.shape, dtype=each.dtype.torch) for each in results]
    point, session = dict(zip(op.part.symbols, op.dims)), _session(op.part)
    shapes = onnx_model.input_shapes(op.part.function.body)[len(inputs) :]
    tensors = [*inputs, *(torch.zeros(S.evaluate(n, point), dtype=torch.bool) for (n,) in shapes)]
    feeds = {each.name: x.contiguous().numpy() for each, x in zip(session.get_inputs(), tensors, strict=True)}
    return list(map(torch.from_numpy, session.run(None, feeds)))
