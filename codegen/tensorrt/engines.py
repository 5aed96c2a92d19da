"""Runs engines on views of the arena. Loading imports this file, and none of the compiler."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct

from nox.codegen.tensorrt import package
from nox.errors import DeviceError
from nox.runtime import storage
from nox.runtime.cuda.gpu import CudaDevice
from nox.runtime.external import External
from nox.runtime.stored import Count, Kept

INPUT, EXTENT, OUTPUT = "input_{}", "extent_{}", "output_{}"  # only the length of an extent's tensor is read
_ALIGNMENT_BYTES = 256
Shapes = tuple[tuple[Count, ...], ...]


class EngineFile(Struct, frozen=True):
    number: Count
    plan: Kept
    gears: tuple[Shapes, ...]  # the inputs' shapes in each profile after the first, which has the whole domain


class EngineCall(External):
    """It lies in no CUDA graph of nox's: TensorRT chooses its kernels by shape, and may wait for the GPU to do so."""

    name, library = "tensorrt", "TensorRT"

    def __init__(self, gpu: str, number: int) -> None:
        self.gpu, self.number = gpu, number

    def load(self, code: Mapping[str, Any]) -> Callable[..., Any]:
        return partial(code[self.gpu].engines.run, self.number)


class _Loaded:
    """A binary's engines on one GPU, with their weights. Its instances share them."""

    def __init__(self, trt: Any, files: Sequence[EngineFile]) -> None:
        runtime = trt.Runtime(package.logger(trt))
        load = runtime.deserialize_cuda_engine
        self.engines = {each.number: _checked(trt, load(each.plan.content), "load an engine") for each in files}
        self._files, self._runtime = files, runtime  # the former so that their identity stays theirs


_loaded = weakref.WeakValueDictionary[tuple[int, int], _Loaded]()


class Engines:
    """Those of one instance. They run one after another on one stream, so they share a workspace."""

    def __init__(self, trt: Any, device: CudaDevice, files: Sequence[EngineFile]) -> None:
        self._trt, self._index = trt, device.index
        key = (id(files), device.index)
        self._loaded = _loaded[key] = _loaded.get(key) or _Loaded(trt, files)
        self._engines = self._loaded.engines
        self.workspace_bytes = max((each.device_memory_size_v2 for each in self._engines.values()), default=0)
        self.workspace = storage.allocate(max(self.workspace_bytes, 1), device.name, "TensorRT's workspace")
        self._contexts = {
            each.number: {shapes: self._context(each.number, at) for at, shapes in enumerate((None, *each.gears))}
            for each in files
        }
        self._shapes: dict[int, Shapes] = {}  # that each context has, by its identity
        # An engine may still be running when its module is dropped. Its contexts must go first.
        device.queue.resources.add(list.clear, [self._loaded])
        device.queue.resources.add(self._contexts.clear)

    def run(
        self, number: int, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], extents: Sequence[int] = ()
    ) -> None:
        if not any(each.numel() for each in outputs):
            return
        shapes = (*(tuple(each.shape) for each in inputs), *((n,) for n in extents))
        names = [*map(INPUT.format, range(len(inputs))), *map(EXTENT.format, range(len(extents)))]
        context = self._contexts[number].get(shapes) or self._contexts[number][None]
        if self._shapes.pop(id(context), None) != shapes:
            self._resize(context, dict(zip(names, shapes)), outputs)
        self._shapes[id(context)] = shapes
        # The arena's buffers are aligned, but a tensor of the caller's need not be.
        sources, targets = (
            [x.clone() if x.data_ptr() % _ALIGNMENT_BYTES else x for x in each] for each in (inputs, outputs)
        )
        tensors = [*sources, *[self.workspace] * len(extents), *targets]
        for name, tensor in zip([*names, *map(OUTPUT.format, range(len(outputs)))], tensors):
            address = (tensor if tensor.numel() else self.workspace).data_ptr()  # even an empty one needs some address
            _checked(self._trt, context.set_tensor_address(name, address), f"bind {name}")
        with torch.cuda.device(self._index):
            _checked(self._trt, context.execute_async_v3(self._stream()), "run an engine")
        for output, target in zip(outputs, targets):
            if target is not output:
                output.copy_(target)

    def _resize(self, context: Any, shapes: Mapping[str, Sequence[int]], outputs: Sequence[torch.Tensor]) -> None:
        for name, shape in shapes.items():
            _checked(self._trt, context.set_input_shape(name, shape), f"give {name} the shape {shape}")
        for place, output in enumerate(outputs):
            found = tuple(context.get_tensor_shape(OUTPUT.format(place)))
            _checked(
                self._trt, found == output.shape, f"agree on the shape {tuple(output.shape)}, for which it has {found}"
            )

    def _context(self, number: int, profile: int) -> Any:
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = _checked(self._trt, self._engines[number].create_execution_context(strategy), "prepare an engine")
        if profile:
            _checked(
                self._trt, context.set_optimization_profile_async(profile, self._stream()), "choose a gear's profile"
            )
        context.set_device_memory(self.workspace.data_ptr(), self.workspace_bytes)
        return context

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._index).cuda_stream)


def _checked(trt: Any, result: Any, what: str) -> Any:
    if result is None or result is False:
        raise DeviceError(f"TensorRT could not {what}: {package.complaints(trt)}")
    return result
