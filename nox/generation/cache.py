"""The cache that a model is traced with. Appending to it is one operator, which becomes an append to a state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from nox import functional as F
from nox.errors import ShapeError, UnsupportedError
from nox.frontends.pytorch import op_map
from nox.frontends.pytorch.nodes import calls
from nox.frontends.pytorch.operators import ModelRefused
from nox.frontends.pytorch.programs import Trace
from nox.functional.support import as_dim, emit
from nox.graph.graph import get_state, set_state
from nox.graph.tensor import Tensor
from nox.ops import views

LENGTH_AXIS = -2


@torch.library.custom_op("nox::append_to_cache", mutates_args=())
def append_to_cache(rows: torch.Tensor, key: str, past: int, is_windowed: bool) -> torch.Tensor:
    """Gives `past` old rows and the new ones. Unless `is_windowed`, that is all rows."""
    raise UnsupportedError("nox's cache holds no data; it can only be traced")


@append_to_cache.register_fake
def _(rows: torch.Tensor, key: str, past: int, is_windowed: bool) -> torch.Tensor:
    return rows.new_empty((*rows.shape[:LENGTH_AXIS], past + rows.shape[LENGTH_AXIS], rows.shape[-1]))


def _append(rows: Tensor, key: str, past: Any, is_windowed: bool) -> Tensor:
    old = get_state(key)
    try:
        set_state(key, joined := F.cat([old, narrowed(rows, old.dtype.torch)], LENGTH_AXIS))
    except ShapeError as error:
        raise ModelRefused(f"the model appends rows of several shapes to {key}: {error}") from error
    if not is_windowed:
        return joined
    count = as_dim(past) + rows.dims[LENGTH_AXIS]
    return emit(views.narrow, joined, joined.ndim + LENGTH_AXIS, joined.dims[LENGTH_AXIS] - count, count)


op_map["nox.append_to_cache"] = _append


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates, since one infinite key would make all later attention NaN."""
    most = torch.finfo(dtype).max
    return x if x.dtype.torch is dtype else x.clamp(-most, most).cast(dtype)


class _TracedLayer(DynamicLayer):  # type: ignore[misc]
    """Holds all rows. With a sliding window, attention gets only those that the first new token can still see."""

    def __init__(self, name: str, length: Any, window: int | None = None) -> None:
        super().__init__()
        self._name, self._length, self.is_initialized = name, length, True
        self._window, self.is_sliding = window, window is not None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys = append_to_cache(keys, f"{self._name}.keys", self._seen, self.is_sliding)
        self.values = append_to_cache(values, f"{self._name}.values", self._seen, self.is_sliding)
        self._length = self._length + keys.shape[LENGTH_AXIS]
        return self.keys, self.values

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self._seen + query_length, self._length - self._seen

    @property
    def _seen(self) -> Any:
        if self._window is None:
            return self._length
        return torch.sym_min(self._length, self._window - 1)  # type: ignore[no-untyped-call]

    def get_seq_length(self) -> Any:
        return self._length


def windows(config: Any) -> list[int | None]:
    """The sliding window of each layer. Refuses a model that keeps anything but keys and values."""
    layers = DynamicCache(config=config.get_text_config(decoder=True)).layers
    if others := {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise UnsupportedError(
            f"the model's cache has layers of the kind {min(kind.__name__ for kind in others)}, but nox.generation "
            "keeps only attention's keys and values; import one step with nox.from_torch(state=...)"
        )
    return [getattr(layer, "sliding_window", None) for layer in layers]


def traced_cache(windows: Sequence[int | None], past: Any) -> Cache:
    return Cache(layers=[_TracedLayer(f"cache.{i}", past, window) for i, window in enumerate(windows)])


def filled_cache(tensors: Sequence[torch.Tensor]) -> Cache:
    """Holds each layer's keys and values as they are."""
    layers = [_TracedLayer("", keys.shape[LENGTH_AXIS]) for keys in tensors[::2]]
    for layer, keys, values in zip(layers, tensors[::2], tensors[1::2]):
        layer.keys, layer.values = keys, values
    return Cache(layers=layers)


def row_shapes(trace: Trace) -> dict[str, tuple[int, ...]]:
    """The axes of each state that the trace appends to, without the batch and the length."""
    nodes = (node for node in calls(trace.program.graph_module) if node.target is torch.ops.nox.append_to_cache.default)
    shapes = {str(node.args[1]): node.meta["val"].shape for node in nodes}
    return {key: tuple(map(int, (*shape[1:LENGTH_AXIS], shape[-1]))) for key, shape in shapes.items()}
