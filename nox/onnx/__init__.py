"""The ONNX importer."""

from nox.onnx import backend
from nox.onnx.loader import ONNXLoader, load_onnx
from nox.onnx.validation import Validation, validate_control_flow

__all__ = ["ONNXLoader", "Validation", "backend", "load_onnx", "validate_control_flow"]
