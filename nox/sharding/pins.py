"""Reads the option `shard`."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import torch

from nox.errors import InputError, UnknownNameError
from nox.ir.graph import Value
from nox.ops.splits import Split
from nox.sharding.choice import Pin
from nox.sharding.sites import Sites, can_be_dealt


def pins_of(shard: Any, sites: Sites, weights: Mapping[str, torch.Tensor], ranks: int) -> Iterator[Pin]:
    """`weights` are the constants as the user knows them. The function may hold them transposed or reshaped."""
    if not isinstance(shard, Mapping | None):
        raise InputError(f"shard is {shard!r}, but must be a dict from names to axes, such as {{'x': 0}}")
    function = sites.function
    params = dict(zip((*function.input_names, *function.state_names), function.body.params))
    for key, axis in (shard or {}).items():
        name: Any = getattr(key, "name", key)
        if name not in params and name not in weights:
            near = difflib.get_close_matches(str(name), [*params, *weights]) or list(params)[:8]
            raise UnknownNameError(f"shard names {name!r}, which is no input, state or weight; there are {near}")
        rank = params[name].rank if name in params else weights[name].ndim
        if axis is not None and (
            isinstance(axis, bool) or not isinstance(axis, Integral) or not -rank <= int(axis) < rank
        ):
            raise InputError(f"shard gives {name!r} the axis {axis!r}, but it has {rank} axes; give one, or None")
        axis = None if axis is None else int(axis) % rank
        if name in weights and name not in params:
            found = list(_views_of(name, weights[name], axis, sites))
        else:
            if axis and ("input", name) in function.channels_last:
                axis = rank - 1 if axis == 1 else axis - 1
            found = [(params[name], axis)]
        if not found:
            raise InputError(f"shard names {name!r}, but that weight is unused or has been folded into another")
        for value, own in found:
            extent = None if own is None else value.shape[own]
            if extent is not None and not (
                can_be_dealt(extent) and (isinstance(extent, int) or name in function.input_names)
            ):
                raise InputError(
                    f"shard cannot split {name!r} along an extent of {extent}; it must exceed 1, and a state's be fixed"
                )
        splits = [(x, None if own is None else Split.of(own, x.shape[own], ranks)) for x, own in found]
        yield Pin(splits, f"shard= pins {name!r}")


def _views_of(name: str, data: torch.Tensor, axis: int | None, sites: Sites) -> Iterator[tuple[Value, int | None]]:
    """The constants that hold a weight's elements, each with the axis that `axis` has become."""
    for value in list(sites.users):
        held = value.constant
        if held is None or held.numel() != data.numel() or (value.name != name and held.data_ptr() != data.data_ptr()):
            continue
        if axis is None:
            yield value, None
            continue
        rows = data.movedim(axis, 0).reshape(data.shape[axis], -1)
        alike = (i for i, n in enumerate(held.shape) if n == len(rows))
        same = (i for i in alike if torch.equal(held.movedim(i, 0).reshape(rows.shape), rows.to(held.dtype)))
        if (own := next(same, None)) is not None:
            yield value, own
