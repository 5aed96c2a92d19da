"""What the control flow examples share: the way from a Python function, through ONNX, to a checked module."""

import io
import warnings
from collections.abc import Callable

import torch

import nox

warnings.filterwarnings("ignore", "no signature found")  # what torch says of every scripted function


def compile_and_check(function: Callable[[torch.Tensor], torch.Tensor]) -> nox.Module:
    """Compiles a function of `x[rows, 4]` once, and compares it with torch at several sizes."""
    torch.manual_seed(0)
    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(torch.jit.script(function), (torch.randn(3, 4),), file, dynamo=False, **names)
    module = nox.compile(nox.load_onnx(file.getvalue(), domain={"rows": (1, 16)}))
    for rows in (1, 5, 16):
        x = torch.randn(rows, 4)
        for data in (x, -x):  # so that conditions go both ways
            torch.testing.assert_close(module(data)["y"], function(data))
        print(f"{function.__name__}, {rows} rows: {module.stats.launches} launches, matches torch")
    return module
