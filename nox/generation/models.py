"""Finds a `transformers` model, and says what its configuration allows."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicCache

from nox.errors import ModelError, UnsupportedError

_KINDS = {True: ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"), False: ("CAUSAL_LM",)}
"""transformers' own tables of the classes that generate, with an encoder and without."""


def resolve(model: Any) -> PreTrainedModel:
    """The model itself, or the one with this name or in this folder, in its checkpoint's own element type."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        kind, _ = identify(name)
        with reading(name):
            model, report = kind.from_pretrained(name, dtype="auto", output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{name!r} lacks weights that a {kind.__name__} needs to generate, such as {missing[0]}")
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel):
        way_out = "; call merge_and_unload() first" if hasattr(model, "merge_and_unload") else ""
        raise ModelError(
            f"expected a transformers model, its name or its folder, not a {type(model).__name__}{way_out}"
        )
    if not isinstance(model, GenerationMixin) or not _is_causal(model.config):
        raise _no_decoder(f"this {type(model).__name__}")
    return model


def identify(name: str) -> tuple[Any, Any]:
    """The class that generates and its configuration, found without reading any weights."""
    with reading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return _class_of(config, name), config


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ModelError(
            f"cannot load the model {name!r} ({cause}); give a name on Hugging Face, or a folder from save_pretrained"
        ) from error


def companions(name: str, reads_tokens: bool) -> dict[str, Any]:
    """The tokenizer and the feature extractor that come with a model, where it has them."""
    loaders = {"tokenizer": (AutoTokenizer, ("tokenizer_config.json", "tokenizer.json"))}
    if not reads_tokens:
        loaders["feature_extractor"] = (AutoFeatureExtractor, ("preprocessor_config.json", "processor_config.json"))

    def has(file: str) -> bool:
        try:
            return bool(name) and bool(transformers.utils.cached_file(name, file))
        except OSError:
            return False

    with reading(name):
        return {key: auto.from_pretrained(name) for key, (auto, files) in loaders.items() if any(map(has, files))}


def position_limit(config: Any) -> int | None:
    """The most positions that the decoder has. None for one whose positions are relative."""
    decoder = config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    limits = (getattr(decoder, name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def counts_padding(model: PreTrainedModel, context: int) -> bool:
    """Whether a masked token may still take up a place between two others: in a window, or as a position."""
    layers = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    has_window = any(getattr(layer, "sliding_window", context) < context for layer in layers)
    has_window = has_window or hasattr(model.config, "window_size")  # of local attention, which the cache does not know
    return has_window or "position_ids" not in inspect.signature(model.forward).parameters


def _class_of(config: Any, name: str) -> Any:
    tables = (getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _KINDS[bool(config.is_encoder_decoder)])
    kind = next((table[type(config)] for table in tables if type(config) in table), None)
    if kind is None or not _is_causal(config):
        raise _no_decoder(f"{name!r}, a {config.model_type} model,")
    return kind


def _is_causal(config: Any) -> bool:
    """BERT and its kin have a class that generates, but are decoders only if their configuration says so."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return bool(config.is_encoder_decoder or not is_masked or getattr(config, "is_decoder", False))


def _no_decoder(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} has no decoder with a language-model head, so it cannot generate; "
        "load a causal or a sequence-to-sequence model, or compile this one with nox.from_torch"
    )
