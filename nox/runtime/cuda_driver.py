"""The calls that nox makes to the CUDA driver, through `cuda-bindings`. Handles are passed on as they come."""

from __future__ import annotations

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
    """The card's primary context, which torch uses too."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", *call("cuDeviceGet", index))[0]


def shared_limit_bytes(index: int) -> int:
    """The most shared memory that one program can have on the card."""
    context(index)
    attribute = api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(call("cuDeviceGetAttribute", attribute, *call("cuDeviceGet", index))[0])


@cache
def function(index: int, cubin: bytes, name: str, shared_bytes: int) -> Any:
    """Loads a kernel into the context of this card, which must be current.

    It stays for the life of the process: instances share it, and launches may be in flight when the last one goes.
    """
    (module,) = call("cuModuleLoadData", cubin)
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


def last_captured_node(stream: Any) -> Any:
    """The graph node of the launch that has just been captured: the one on which the next would depend."""
    _status, _id, _graph, dependencies, *_ = call("cuStreamGetCaptureInfo", stream)
    (node,) = dependencies
    return node
