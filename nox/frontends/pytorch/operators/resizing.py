"""The operators behind `interpolate`. Each has a `vec` overload, which takes sizes or factors, and one with both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from nox.frontends.pytorch.operators.table import aten, keep_whole, op_map, with_node
from nox.frontends.pytorch.sizes import formula
from nox.frontends.pytorch.stand_ins import define, stands_in_for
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


def _in_torch(name: str, x: torch.Tensor, size: Any, align_corners: bool, factors: Any) -> torch.Tensor:
    corners = [] if _MODES[name].startswith("nearest") else [align_corners]
    return getattr(torch.ops.aten, name).default(x, size, *corners, *map(float, factors))  # type: ignore[no-any-return]


def _result(name: str, x: torch.Tensor, size: Any, *_: Any) -> torch.Tensor:
    layout = torch._prims_common.suggest_memory_format(x)
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=layout)


_upsample = define(
    "upsample(str name, Tensor input, SymInt[] size, bool align_corners, Tensor[] factors) -> Tensor",
    _in_torch,
    _result,
)


@with_node
def _by_computed_factors(node: fx.Node, name: str, x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
    corners = [] if _MODES[name].startswith("nearest") else [align_corners]
    return _resize(name, False, node, x, size, *corners, *factors)


op_map["nox.upsample"] = _by_computed_factors


@stands_in_for(torch.nn.functional.interpolate, has_gradient=True)
def _traced_interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """For a factor that is computed from sizes, which torch's operators take only as a plain float."""
    rank = input.ndim - 2
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * rank
    symbols = [s for f in factors if isinstance(f, torch.SymInt | torch.SymFloat) for s in f.node.expr.free_symbols]
    if size is not None or len(factors) != rank or not symbols or not all(s.is_integer for s in symbols):
        return NotImplemented
    size = [torch.sym_int(torch.sym_float(n) * factor) for n, factor in zip(input.shape[2:], factors)]  # type: ignore[no-untyped-call]
    if recompute_scale_factor or mode == "area":
        return torch.nn.functional.interpolate(input, size, None, mode, align_corners, None, antialias)
    stem = f"upsample_{mode.replace('-', '_')}{rank}d"
    name = f"_{stem}_aa" if antialias else f"_{stem}" if mode == "nearest-exact" else stem
    if name not in _MODES or (align_corners is not None and mode.startswith("nearest")):
        return NotImplemented  # torch says why
    scalars = [input.new_full((), factor, dtype=torch.float64) for factor in factors]
    return _upsample(name, input, size, bool(align_corners), scalars)
