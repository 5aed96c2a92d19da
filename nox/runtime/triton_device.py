"""Launches kernels through Triton itself: in its interpreter on the CPU, and through its JIT under `debug` on a GPU.

`Device` is also the interface that the generated host code sees, so that code is the same text wherever it runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct

from nox.errors import CompileError, DeviceError
from nox.runtime import libraries
from nox.runtime.arguments import torch_device
from nox.runtime.stored import Count

Launcher = Callable[..., None]
"""Takes the grid, and then the kernel's arguments: a tensor for each pointer and an int for each integer."""
Steps = Callable[..., None]

ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Triton's defaults differ between releases. A fused `x * scale - peak` is not 0 where `x * scale` is the peak, which
turns a masked row of a softmax into NaN. So the printers spell out each `fma` that is safe. Denormals are kept."""

_triton_lock = threading.RLock()  # the interpreter keeps the running program in globals
_NUMPY_TOO_NEW = "this Triton's interpreter cannot run loops under NumPy 2.4 or later; upgrade triton, or use numpy<2.4"
_BYTE_TYPES = {"*u8": torch.uint8, "*i8": torch.int8}


class Entry(Struct, frozen=True):
    """How a kernel is called."""

    types: tuple[str, ...]  # as in a Triton signature
    num_warps: Count
    num_stages: Count


def require_interpreter() -> None:
    """Triton decides while it is imported whether its own functions are interpreted, and later for each kernel."""
    try:
        import triton
    except ImportError as error:
        raise DeviceError("backend='triton' needs the triton package; install it, or use backend='c'") from error
    if not triton.knobs.runtime.interpret or isinstance(triton.language.sum, triton.JITFunction):
        raise DeviceError(
            "on the CPU, backend='triton' runs in Triton's interpreter, which is off; set the environment variable "
            "TRITON_INTERPRET=1 before Triton is first imported, or use backend='c', which is the fast one on a CPU"
        )


def with_fixed_types(kernel: Any, types: Sequence[str]) -> Any:
    """Left alone, Triton's JIT would take an integer's width from its value, and make a constant of a 1."""
    import triton

    if not isinstance(kernel, triton.JITFunction):
        return kernel
    integers = {name: kind for name, kind in zip(kernel.arg_names, types) if kind[0] != "*"}
    kernel.fn.__annotations__ = integers
    return triton.JITFunction(kernel.fn, do_not_specialize=list(integers))


class Device:
    """What a generated module calls `code[device]`."""

    def __init__(self, name: str, entries: Mapping[str, Entry]) -> None:
        self.name, self.entries = name, entries
        self.conv: Callable[..., None] = libraries.conv
        self.conv_input_gradient: Callable[..., None] = libraries.conv_input_gradient
        self.conv_weight_gradient: Callable[..., None] = libraries.conv_weight_gradient
        self.matmul: Callable[..., None] = libraries.matmul

    def using(self, arenas: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]) -> Self:
        """Tells the device which memory its kernels will use."""
        return self

    def launcher(self, kernel: Any) -> Launcher:
        entry = self.entries[kernel.fn.__name__]
        options = {"num_warps": entry.num_warps, "num_stages": entry.num_stages, **ARITHMETIC}
        kernel = with_fixed_types(kernel, entry.types)

        def launch(grid: tuple[int, ...], *arguments: Any) -> None:
            if min(grid) > 0:
                # Triton takes a pointer's type from the tensor, and kernels read bools as bytes.
                typed = [x.view(_BYTE_TYPES[t]) if t in _BYTE_TYPES else x for x, t in zip(arguments, entry.types)]
                with _triton_lock, np.errstate(all="ignore"):
                    try:
                        kernel[grid](*typed, **options)
                    except Exception as error:
                        if "only 0-dimensional arrays" in str(error):
                            raise DeviceError(_NUMPY_TOO_NEW) from error
                        raise

        return launch

    def run(self, steps: Callable[..., None], dims: tuple[int, ...], *tensors: torch.Tensor) -> None:
        """Carries out a straight run. Its steps depend only on these dims and on the addresses of these tensors."""
        steps(*tensors)

    def replayed(self, programs: Callable[..., Sequence[int]], *values: Sequence[int]) -> Callable[[Steps], Steps]:
        """Decorates a run that one CUDA graph can serve at many dims. `Buckets` explains the arguments."""
        return lambda steps: steps

    def make_current(self) -> None:
        """Comes before each of the device's steps, where a module uses several GPUs."""

    @cached_property
    def violation(self) -> torch.Tensor:
        """Where a kernel that was printed for `debug` notes an access outside its buffer."""
        with torch.inference_mode(False):
            return torch.zeros(2, dtype=torch.int64, device=torch_device(self.name))

    def check_accesses(self, kernel: str, buffers: Sequence[str]) -> None:
        slot, offset = self.violation.tolist()
        if slot:
            self.violation.zero_()
            raise CompileError(
                f"the kernel {kernel} tried to reach element {offset} of {buffers[slot - 1]!r}, outside its planned "
                "storage; this is a fault in nox, so please report it with the model"
            )
