"""Reads a model file, and says what it is instead when it is not one."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from nox.errors import ModelError, UnsupportedError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_EXPORT = "export the model to ONNX"
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "an HTML or XML page; download the raw file instead",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint or a Keras model; unpack it, or {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model; {_EXPORT}",
    rb"GGUF": f"a GGUF file; {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array, which holds no graph",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which holds weights but no graph; {_EXPORT}",
    rb'\s*\{\s*"': "JSON text; give the binary .onnx file",
    rb"(\x08\x01\x12|\n).*(Placeholder|VarHandleOp)": f"a TensorFlow graph; {_EXPORT}",
}


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its path if it came from a file."""
    if isinstance(source, onnx.ModelProto):
        return _checked(source, "the model"), None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(memoryview(source), "the model"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    try:
        with path.open("rb") as file:
            is_mappable = path.is_file() and path.stat().st_size
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mappable else file.read())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {str(path)!r}: {reason}; give the path of an .onnx file") from None
    return _parse(data, repr(str(path))), path.absolute()


def _parse(data: memoryview, what: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{what} is empty; download or export it again")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = None
    if model is not None and model.HasField("graph"):
        _repair_text(model)
        return _checked(model, what)
    for signature, description in _IMPOSTORS.items():
        if re.match(signature, data[: 1 << 16], re.DOTALL):
            raise ModelError(f"{what} is not an ONNX model: it is {description}")
    if len(data) >= 2**31:
        raise ModelError(f"{what} has {len(data)} bytes, but protobuf reads at most 2 GB; save it with external data")
    raise ModelError(f"{what} ({len(data)} bytes) is truncated, damaged or not ONNX; download or export it again")


def _repair_text(message: Message) -> None:
    """Escapes the text that is not UTF-8, which protobuf hands out as bytes. Old exporters write it in any encoding."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        fields = [
            (message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in ("name", "external_data")
        ]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                _repair_text(part)
        elif field.type == field.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, value.decode(errors="backslashreplace"))
        elif field.type == field.TYPE_STRING and not isinstance(value, str) and bytes in map(type, value):
            value[:] = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in value]


def _checked(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    newer = f"the installed onnx {onnx.__version__} knows up to"
    if not model.HasField("graph"):
        raise ModelError(f"{what} has no graph; export it again")
    if model.ir_version > onnx.IR_VERSION:
        raise UnsupportedError(f"{what} has IR version {model.ir_version}, but {newer} {onnx.IR_VERSION}; upgrade onnx")
    if not model.opset_import:
        raise ModelError(f"{what} names no opset, so it is truncated or older than IR version 3; export it again")
    latest = onnx.defs.onnx_opset_version()
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and not 1 <= opset.version <= latest:
            way_out = "upgrade onnx, or export with an older opset"
            raise UnsupportedError(f"{what} uses opset {opset.version}, but {newer} {latest}; {way_out}")
    return model
