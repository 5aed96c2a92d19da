"""The calls that nox makes to the CUDA driver, through `cuda-bindings`. Handles are passed on as they come."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from nox.errors import DeviceError

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel that needs more must opt in


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            "launching kernels needs the cuda-bindings package, which CUDA builds of torch bring; "
            "install it with `pip install cuda-bindings`, in the major version of torch.version.cuda"
        ) from error
    return driver


def call(name: str, *arguments: Any) -> list[Any]:
    """The results of a driver function that succeeded."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return list(results)


def failure(what: str, status: Any) -> DeviceError:
    name = getattr(status, "name", status)
    stale = name in ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU")
    way_out = (
        "update the NVIDIA driver" if stale else "it may stem from earlier work, which CUDA_LAUNCH_BLOCKING=1 shows"
    )
    return DeviceError(f"the CUDA driver answered {name} to {what}; {way_out}")


@cache
def context(index: int) -> Any:
    """The GPU's primary context, which torch uses too."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", *call("cuDeviceGet", index))[0]


def shared_limit_bytes(index: int) -> int:
    """The most shared memory that one program can have on the GPU."""
    context(index)
    attribute = api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(call("cuDeviceGetAttribute", attribute, *call("cuDeviceGet", index))[0])


def function(module: Any, name: str, shared_bytes: int) -> Any:
    (loaded,) = call("cuModuleGetFunction", module, name.encode())
    if shared_bytes > DEFAULT_SHARED_BYTES:
        attribute = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", loaded, attribute, shared_bytes)
    return loaded


def stream_handle(stream: int) -> Any:
    """torch's 0 is the legacy default stream, but to the bindings it can be another, so that one is named outright."""
    return api().CUstream(stream or api().CU_STREAM_LEGACY)


def new_stream() -> int:
    """A stream that nobody else has. Those that torch hands out come round again."""
    return int(call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))[0])


def is_capturing(stream: Any) -> bool:
    return bool(call("cuStreamIsCapturing", stream)[0])


@contextlib.contextmanager
def using(context: Any) -> Iterator[None]:
    """Makes a context current in a thread that may have another, or none."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """For loading, building and freeing. Otherwise the driver may refuse these while any thread captures a stream in
    torch's default mode, and break that capture too."""
    (mode,) = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)
