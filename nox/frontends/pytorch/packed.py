"""Traces a `PackedSequence` whose lengths are data. torch's own operators need their values.

The `batch_sizes` of a sequence that the model packs carries its `Packing`, so that later calls can pad it again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from nox.errors import UnsupportedError
from nox.frontends.pytorch.stand_ins import check, is_exporting, stands_in_for


@dataclass(frozen=True)
class Packing:
    lengths: torch.Tensor
    places: tuple[torch.Tensor, ...]  # the step and the sample of each packed row

    def packed(self, padded: torch.Tensor) -> torch.Tensor:
        return padded[self.places]

    def padded(self, data: torch.Tensor, steps: Any, value: float = 0.0) -> torch.Tensor:
        return data.new_full((steps, self.lengths.shape[0], *data.shape[1:]), value).index_put(self.places, data)


def packing_of(batch_sizes: torch.Tensor) -> Packing | None:
    """None under `torch.compile`, where Dynamo ends its graph at a packed sequence."""
    packing: Packing | None = getattr(batch_sizes, "nox_packing", None)
    if packing is None and is_exporting():
        raise UnsupportedError(
            "a PackedSequence must be made inside the model; "
            "pass the padded batch and its lengths, and call pack_padded_sequence in forward"
        )
    return packing


def _pack(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    if not is_exporting():
        return NotImplemented
    x, lengths = x.transpose(0, 1) if batch_first else x, lengths.to(x.device)
    check(lengths.shape[0] == x.shape[1], lambda: "there must be one length for each sample")
    is_sorted = (lengths == lengths.sort(descending=True).values) & (lengths > 0) & (lengths <= x.shape[0])
    problem = "packing needs lengths from 1 to the padded one, the longest first unless enforce_sorted=False"
    torch._assert_async(is_sorted.all(), problem)
    is_running = torch.arange(x.shape[0], device=x.device).unsqueeze(1) < lengths
    counts = is_running.sum(1)
    batch_sizes = counts[counts > 0].cpu()
    check(batch_sizes.shape[0] <= x.shape[0])
    packing = vars(batch_sizes)["nox_packing"] = Packing(lengths, is_running.nonzero().unbind(1))
    return packing.packed(x), batch_sizes


def _pad(data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, value: float, steps: Any) -> Any:
    packing = packing_of(batch_sizes)
    if packing is None:
        return NotImplemented
    padded = packing.padded(data, steps, value)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths.cpu()


def _batch_size(x: torch.Tensor, index: Any) -> Any:
    """The recurrent modules read it as `batch_sizes[0]`."""
    packing = getattr(x, "nox_packing", None)
    return packing.lengths.shape[0] if packing and type(index) is int and index == 0 else NotImplemented


stands_in_for(torch._pack_padded_sequence)(_pack)
stands_in_for(torch._pad_packed_sequence)(_pad)
stands_in_for(torch.Tensor.__getitem__)(_batch_size)
