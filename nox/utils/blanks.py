"""Constants that have a shape and a type but no data, with which a model can be planned and nothing more.

Passes transpose, cut and pack weights, and store equal ones once. So a blank remembers how it was computed, and two are
equal if they were computed alike from the same meta tensors. All others are taken to differ, as trained weights do.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from nox.errors import ModelError

WAY_OUT = "only nox.plan takes a model whose weights are meta tensors; load the weights for anything else"

_READERS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_serials = itertools.count()


class _Recipe(NamedTuple):
    digest: bytes
    sources: frozenset[int]  # the serials of the user's tensors that went into it


class Blank(torch.Tensor):
    """A meta tensor whose storage has a recipe. What torch computes from one is blank too."""

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in _READERS or (writes and not is_blank(args[0])):
            raise ModelError(f"the values of a tensor are needed here, but it has none; {WAY_OUT}")
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("equal", "is_set_to"):
                return all(map(is_blank, args)) and identity(args[0]) == identity(args[1])
            if name == "data_ptr":  # an address of its own, by which passes find the views of one matrix
                return int.from_bytes(_recipe(args[0]).digest) + args[0].storage_offset() * args[0].itemsize
            if name == "__get__":
                result = function(*args)
            else:
                moved, options = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
                result = function(*moved, **options)
            if writes:
                _note(args[0], name, (args, kwargs))
            return pytree.tree_map_only(torch.Tensor, lambda x: _made(x, name, (args, kwargs)), result)


def is_blank(data: Any) -> bool:
    return isinstance(data, Blank)


def blank_if_meta(data: torch.Tensor) -> torch.Tensor:
    """A meta tensor as a blank. Views of one tensor, such as tied weights, stay views of one."""
    if not data.is_meta:
        return data
    if not hasattr(storage := data.untyped_storage(), "nox_recipe"):
        serial = next(_serials)
        vars(storage)["nox_recipe"] = _Recipe(_digest(serial), frozenset([serial]))
    return data.detach().as_subclass(Blank)


def own_copy(data: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy on the CPU, or for a meta tensor a blank."""
    return blank_if_meta(data).to(dtype or data.dtype) if data.is_meta else data.to("cpu", dtype, copy=True)


def computed(how: Any, operands: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """What `how` would make of operands of which one is blank."""
    return _made(torch.empty(shape, dtype=dtype, device="meta"), (how, shape, dtype), list(operands))


def identity(data: torch.Tensor) -> bytes:
    """What stands for a blank's elements, in row-major order."""
    axes = data.numel() if data.is_contiguous() else [x for x in zip(data.shape, data.stride()) if x[0] != 1]
    return _digest((_recipe(data).digest, data.storage_offset(), data.itemsize, axes))


def have_same_sources(first: torch.Tensor, second: torch.Tensor) -> bool:
    return is_blank(first) and is_blank(second) and _recipe(first).sources == _recipe(second).sources


def _made(result: torch.Tensor, how: Any, arguments: Any) -> torch.Tensor:
    """A view keeps the recipe of its storage."""
    if not hasattr(result.untyped_storage(), "nox_recipe"):
        _note(result, how, arguments)
    return result.as_subclass(Blank)


def _note(result: torch.Tensor, how: Any, arguments: Any) -> None:
    def spelt(x: torch.Tensor) -> Any:
        return x.shape, x.dtype, identity(x) if is_blank(x) else _digest(x.double().numpy().tobytes())

    sources = (_recipe(x).sources for x in pytree.tree_leaves(arguments) if is_blank(x))
    digest = _digest((how, pytree.tree_map_only(torch.Tensor, spelt, arguments)))
    vars(result.untyped_storage())["nox_recipe"] = _Recipe(digest, frozenset[int]().union(*sources))


def _recipe(data: torch.Tensor) -> _Recipe:
    return vars(data.untyped_storage())["nox_recipe"]  # type: ignore[no-any-return]


def _digest(x: Any) -> bytes:
    return hashlib.blake2b(repr(x).encode(), digest_size=16).digest()
