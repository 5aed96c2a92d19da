"""The library calls of the Triton back end: cuDNN and cuBLAS through torch, and torch's own kernels on the CPU.

Each writes into the tensor that it is given. Precision is an argument, and never what torch's globals happen to say.
They run in inference mode, the only one in which torch writes into any tensor, whichever mode that was made in.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

POOLS = {"conv": "conv", "conv_input_gradient": "conv", "conv_weight_gradient": "conv", "matmul": "matmul"}
"""The functions that a device offers, and the pool from which each takes its workspace in a CUDA graph."""

_flags_lock = threading.Lock()
_STRICT_FLAGS = {
    torch.float16: ("fp16_reduced_precision_reduction", "fp16_accumulation"),
    torch.bfloat16: ("bf16_reduced_precision_reduction",),
}


@torch.inference_mode()
def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    *,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
    tf32: bool = False,
) -> None:
    """A conv in 2 or 3 dims. The three tensors have the channels on axis 1, and are dense in one memory format."""
    if not x.numel() or not weight.numel() or not out.numel():  # cuDNN refuses these
        out.zero_()
    elif on_gpu(out):
        benchmark, deterministic = False, torch.are_deterministic_algorithms_enabled()
        torch.ops.aten.cudnn_convolution.out(
            x, weight, padding, stride, dilation, groups, benchmark, deterministic, tf32, out=out
        )
    else:
        convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
        with torch.autocast("cpu", enabled=False):
            out.copy_(convolve(_widened(x), _widened(weight), None, stride, padding, dilation, groups))


def conv_input_gradient(grad: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, **options: Any) -> None:
    """The gradient of the input of `conv`, with the same options, from that of its result."""
    _conv_gradient(grad, out, weight, 0, **options)


def conv_weight_gradient(x: torch.Tensor, grad: torch.Tensor, out: torch.Tensor, **options: Any) -> None:
    """The gradient of the weight of `conv`, with the same options, from that of its result."""
    _conv_gradient(grad, x, out, 1, **options)


@torch.inference_mode()
def _conv_gradient(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    operand: int,
    *,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
    tf32: bool = False,
) -> None:
    """Overwrites `x` or `weight` with its gradient. torch has no way to let cuDNN write there, so it is copied."""
    tensors, out = (grad, x, weight), (x, weight)[operand]
    mask = operand == 0, operand == 1, False
    settings = None, stride, padding, dilation, False, (0,) * len(stride), groups, mask
    if not all(each.numel() for each in tensors):
        out.zero_()
    elif on_gpu(out):
        with _flags_lock, _cudnn_flags(tf32):
            out.copy_(torch.ops.aten.convolution_backward(*tensors, *settings)[operand])
    else:
        with torch.autocast("cpu", enabled=False):
            out.copy_(torch.ops.aten.convolution_backward(*map(_widened, tensors), *settings)[operand])


@contextlib.contextmanager
def _cudnn_flags(tf32: bool) -> Iterator[None]:
    """The gradients take their precision, and whether to search for an algorithm, from flags of the whole process."""
    getter, setter = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    old, searches = getter("cuda", "conv"), torch._C._get_cudnn_benchmark()
    differs = (old == "tf32") != tf32
    try:
        torch._C._set_cudnn_benchmark(False)
        if differs:
            setter("cuda", "conv", "tf32" if tf32 else "ieee")
        yield
    finally:
        torch._C._set_cudnn_benchmark(searches)
        if differs:
            setter("cuda", "conv", "none" if old == getter("cuda", "all") else old)


@torch.inference_mode()
def matmul(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor, *, tf32: bool = False) -> None:
    """The product of two matrices, or of two stacks of them. 16-bit floats are accumulated in float32 throughout."""
    multiply = torch.mm if out.ndim == 2 else torch.bmm
    if not x.numel() or not y.numel():
        out.zero_()
    elif on_gpu(out):
        # cuBLAS takes its precision from flags of the whole process, which it reads while the call is enqueued.
        with _flags_lock:
            changed = _set_flags(out.dtype, tf32)
            try:
                multiply(x, y, out=out)
            finally:
                for setter, arguments in changed:
                    setter(*arguments)
    else:
        with torch.autocast("cpu", enabled=False):
            out.copy_(multiply(_widened(x), _widened(y)))


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _set_flags(dtype: torch.dtype, tf32: bool) -> list[tuple[Any, tuple[Any, ...]]]:
    """Sets the flags that are not as a matmul of this type needs them, and returns the calls that put them back."""
    changed: list[tuple[Any, tuple[Any, ...]]] = []
    if dtype is torch.float32:
        getter, setter = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        old = getter("cuda", "matmul")
        if (old == "tf32") != tf32:
            changed.append((setter, ("cuda", "matmul", "none" if old == getter("cuda", "all") else old)))
            setter("cuda", "matmul", "tf32" if tf32 else "ieee")
    for flag in _STRICT_FLAGS.get(dtype, ()):
        found = getattr(torch._C, f"_get_cublas_allow_{flag}")()
        allowed, *others = found if isinstance(found, tuple) else (found,)
        if allowed:
            setter = getattr(torch._C, f"_set_cublas_allow_{flag}")
            changed.append((setter, (allowed, *others)))
            setter(False, *others)
    return changed


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.itemsize == 2 else tensor
