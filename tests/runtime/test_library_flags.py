"""cuBLAS takes its precision from torch's globals, so a matmul must set them, and then put them back."""

import pytest
import torch

from nox.runtime import libraries

FLAGS = torch.backends.cuda.matmul


def flags():
    reductions = FLAGS.allow_fp16_reduced_precision_reduction, FLAGS.allow_bf16_reduced_precision_reduction
    return FLAGS.fp32_precision, *reductions, FLAGS.allow_fp16_accumulation


@pytest.fixture(autouse=True)
def _default_flags_afterwards():
    yield
    FLAGS.fp32_precision, FLAGS.allow_fp16_accumulation = "none", False


@pytest.mark.parametrize(
    ("dtype", "tf32", "outside", "inside"),
    [
        (torch.float32, False, "tf32", ("ieee", True, True, True)),
        (torch.float32, True, "none", ("tf32", True, True, True)),
        (torch.float16, False, "none", ("none", False, True, False)),
        (torch.bfloat16, False, "none", ("none", True, False, True)),
    ],
)
def test_flags_hold_only_while_the_call_is_enqueued(monkeypatch, dtype, tf32, outside, inside):
    seen = []

    def failing_mm(x, y, *, out):
        seen.append(flags())
        raise torch.OutOfMemoryError

    monkeypatch.setattr(libraries, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch, "mm", failing_mm)
    FLAGS.fp32_precision, FLAGS.allow_fp16_accumulation = outside, True
    with pytest.raises(torch.OutOfMemoryError):
        libraries.matmul(*torch.ones(3, 2, 2, dtype=dtype), tf32=tf32)
    assert seen == [inside] and flags() == (outside, True, True, True)
