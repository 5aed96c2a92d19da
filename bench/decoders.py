"""Decoders as ONNX files with `past_key_values` inputs, and the Python loop that drives one."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

Feeds = dict[str, Any]


class WithPast(torch.nn.Module):
    """One step of a causal model of `transformers`, with a flat cache. Only the last position gets logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values  # or the export keeps an idle concat
        step = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return step.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def state_of(config: Any) -> dict[str, str]:
    """Each past input, with the output that is its next value."""
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    return {f"past_key_values.{part}": f"present.{part}" for part in parts}


def past_shape(config: Any, batch: int, length: int) -> tuple[int, ...]:
    heads = config.num_attention_heads
    return batch, getattr(config, "num_key_value_heads", heads), length, config.hidden_size // heads


def export(model: Any, path: Path) -> None:
    """The inputs and dims have the names that Hugging Face's exporter gives them."""
    state, new = state_of(model.config), {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": new, "attention_mask": {0: "batch_size", 1: "total_sequence_length"}, "position_ids": new}
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in state}
    example = [torch.zeros(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1)]
    example += [torch.zeros(past_shape(model.config, 2, 5)) for _ in state]
    names = {"input_names": list(axes), "output_names": ["logits", *state.values()]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(WithPast(model), tuple(example), path, dynamo=False, dynamic_axes=axes, **names)


def domain(batch: int, prompt: int, context: int) -> dict[str, tuple[int, int]]:
    ranges = {"batch_size": (1, batch), "sequence_length": (1, prompt), "past_sequence_length": (0, context)}
    return ranges | {"total_sequence_length": (1, context)}


def greedy(run: Callable[[Feeds], Any], prompt: np.ndarray, count: int, past: Feeds) -> np.ndarray:
    """`count` tokens for each row. `run` gives the logits, and then the next value of each entry of `past`."""
    (batch, seen), ids, tokens = prompt.shape, prompt, []
    for total in range(seen, seen + count):
        positions = np.tile(np.arange(total - ids.shape[1], total), (batch, 1))
        mask = np.ones((batch, total), np.int64)
        logits, *present = run({"input_ids": ids, "attention_mask": mask, "position_ids": positions, **past})
        ids, past = np.asarray(logits).argmax(-1), dict(zip(past, present))
        tokens.append(ids)
    return np.concatenate(tokens, 1)
