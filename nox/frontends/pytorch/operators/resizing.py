"""The operators behind `interpolate`. Each has a `vec` overload, which takes sizes or factors, and one with both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from nox.frontends.pytorch.operators.table import aten, keep_whole, with_node
from nox.frontends.pytorch.sizes import formula
from nox.functional.interpolation import blended, nearest, stretches_of
from nox.functional.resampling import Stretch, scale_of
from nox.graph.tensor import Tensor

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "_upsample_bilinear2d_aa": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bicubic2d_aa": "cubic",
}


def _stretches(x: Tensor, size: Any, factors: Sequence[Any], is_vec: bool) -> list[Stretch]:
    if is_vec:
        return stretches_of(x, size, *factors)
    stretches = stretches_of(x, size, None)
    for place, factor in enumerate(factors):
        if isinstance(factor, Tensor) or (factor is not None and factor > 0):
            stretch = stretches[place]
            stretches[place] = replace(stretch, scale=scale_of(x, stretch.axis, factor, "float64"))
    return stretches


def _resize(name: str, is_vec: bool, node: fx.Node, x: Tensor, size: Any, *rest: Any) -> Tensor:
    mode = _MODES[name]
    if mode.startswith("nearest"):
        is_channels_last = x.ndim > 3 and formula(node.all_input_nodes[0].meta["val"].stride(1)) == 1
        return nearest(x, _stretches(x, size, rest, is_vec), mode, is_channels_last)
    align_corners, *factors = rest
    return blended(x, _stretches(x, size, factors, is_vec), mode, align_corners, antialias=name.endswith("_aa"))


for _name in _MODES:
    keep_whole(_name, "vec", "default")  # torch's decompositions take other pixels than its kernels
    aten(f"{_name}.vec")(with_node(functools.partial(_resize, _name, True)))
    aten(f"{_name}.default")(with_node(functools.partial(_resize, _name, False)))
