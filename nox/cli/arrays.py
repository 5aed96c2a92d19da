"""Reads and writes `.npy` and `.npz` files."""

from __future__ import annotations

import contextlib
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nox.cli import notation
from nox.dtypes import DataType
from nox.errors import InputError, NoxError
from nox.runtime.signature import Signature, TensorSpec

Array = np.ndarray[Any, Any]


def read(path: str) -> Array | dict[str, Array]:
    """The array of an `.npy` file, or those of an `.npz` file. Pickled objects are refused."""
    try:
        loaded = np.load(os.path.expanduser(path), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _widened(loaded)
        with loaded:
            arrays = dict(loaded)
        if all(isinstance(each, np.ndarray) for each in arrays.values()):
            return {name: _widened(each) for name, each in arrays.items()}
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror or error}; give an .npy or .npz file") from None
    except (ValueError, EOFError, SyntaxError, MemoryError, zipfile.BadZipFile, zlib.error):
        pass
    raise InputError(f"{path!r} is not a whole .npy or .npz file of numbers; write it with numpy.save or numpy.savez")


def value(name: str, text: str) -> Any:
    """A number, numbers between commas, or the array in a file."""
    numbers = [notation.number(part) for part in text.split(",")]
    if None not in numbers:
        return numbers[0] if len(numbers) == 1 else numbers
    found = read(text)
    if isinstance(found, dict) and name not in found:
        raise InputError(f"{text!r} holds the arrays {list(found)}, but none is named {name!r}; give an .npy file")
    return found[name] if isinstance(found, dict) else found


def inputs(arguments: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """The arguments of `run`, by input. An `.npy` file with no name goes to the first input that is left."""
    names, vectors = [spec.name for spec in specs], {spec.name for spec in specs if len(spec.dims) == 1}
    named: list[tuple[str, Any]] = []
    unnamed: list[Any] = []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if equals and (name in names or not os.path.exists(argument)):
            data = value(name, text)
            named.append((name, [data] if name in vectors and isinstance(data, int | float) else data))
        elif isinstance(found := read(argument), dict):
            if list(found) == [f"arr_{i}" for i in range(len(found))] and "arr_0" not in names:  # saved by position
                unnamed += found.values()
            else:
                named += found.items()
        elif Path(argument).stem in names:
            named.append((Path(argument).stem, found))
        else:
            unnamed.append(found)
    given = dict(named)
    if len(given) < len(named):
        twice = next(name for name in given if sum(name == other for other, _ in named) > 1)
        raise InputError(f"the input {twice!r} is given twice; give it once")
    left = [name for name in names if name not in given]
    if len(unnamed) > len(left):
        raise InputError(f"{len(given) + len(unnamed)} arrays were given, but the model takes {names}")
    given |= dict(zip(left, unnamed))
    narrow = (spec.name for spec in specs if spec.dtype is DataType.BFLOAT16 and spec.name in given)
    return given | {name: _as_bfloat16(name, given[name]) for name in narrow}


def _as_bfloat16(name: str, data: Any) -> Any:
    """NumPy has no such type, so an array of any floats is rounded."""
    if not isinstance(data, np.ndarray):
        return data
    if data.dtype.kind != "f":
        raise InputError(f"the input {name!r} is bfloat16, but its array is {data.dtype}; save it as float32")
    return torch.from_numpy(data.astype(np.float32)).bfloat16()


def _widened(array: Array) -> Array:
    """`numpy.save` writes the bfloat16 of ml_dtypes, JAX and TensorFlow as two bytes of no type."""
    if array.dtype != np.dtype("V2"):
        return array
    return np.asarray(array.view("<u2").astype(np.uint32) << 16).view(np.float32)


def samples(path: str, signature: Signature) -> list[dict[str, Any]]:
    """The calls in a file. It holds one, or else several along the first axis of all its arrays.

    That axis is a further one, or the batch where the domain does not allow a batch of that size.
    """
    given = inputs([path], signature.inputs)
    specs = [spec for spec in signature.inputs if spec.name in given]
    counts = {np.shape(x)[:1] for x in given.values()}
    if len(specs) != len(given) or len(counts) != 1 or counts <= {(), (0,)}:
        return [given]
    ((count,),) = counts
    if all(np.ndim(given[spec.name]) == len(spec.dims) + 1 for spec in specs):
        return [{name: x[i] for name, x in given.items()} for i in range(count)]
    for size in (n for n in range(count, 0, -1) if count % n == 0):
        with contextlib.suppress(NoxError):
            signature.bind([(spec, (size, *np.shape(given[spec.name])[1:])) for spec in specs], {})
            return [{name: x[i : i + size] for name, x in given.items()} for i in range(0, count, size)]
    return [given]


def as_numpy(tensor: torch.Tensor) -> Array:
    """NumPy has no bfloat16, so that is widened to float32."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        (only,) = arrays.values()
        np.save(path, only, allow_pickle=False)
        return
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an output named "file" for its own argument
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
