"""Checks thirty `transformers` architectures, tiny and with random weights, against eager torch by both routes.

Usage: python -m bench.architectures [--models swin whisper] [--routes from_torch compile] [--backend reference]
"""

import argparse
import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import nox

TOLERANCE = 1e-4  # of the largest magnitude in each result
VOCABULARY = 96


@dataclass(frozen=True)
class Feed:
    """A model's inputs, and two values of their dims."""

    shapes: dict[str, tuple[Any, ...]]
    domain: dict[str, tuple[int, int]]
    points: tuple[dict[str, int], dict[str, int]]

    def __add__(self, other: "Feed") -> "Feed":
        first, second = (mine | theirs for mine, theirs in zip(self.points, other.points))
        return Feed(self.shapes | other.shapes, self.domain | other.domain, (first, second))

    def inputs(self, point: dict[str, int]) -> dict[str, torch.Tensor]:
        return {name: _example(name, [point.get(n, n) for n in shape]) for name, shape in self.shapes.items()}


def _example(name: str, shape: list[int]) -> torch.Tensor:
    if name.endswith("_ids"):
        return torch.randint(3, VOCABULARY, shape)
    if name == "attention_mask":
        mask = torch.ones(shape, dtype=torch.int64)
        mask[-1, shape[1] * 2 // 3 :] = 0
        return mask
    return torch.randn(shape)


def _feed(shapes: dict[str, tuple[Any, ...]], **dims: tuple[int, int, int, int]) -> Feed:
    """Each dim is given as its least value, its two tested values, and its greatest."""
    dims = {"batch": (1, 2, 3, 4), **dims}
    first, second = ({name: values[i] for name, values in dims.items()} for i in (1, 2))
    return Feed(shapes, {name: (values[0], values[3]) for name, values in dims.items()}, (first, second))


TEXT = _feed(dict.fromkeys(("input_ids", "attention_mask"), ("batch", "seq")), seq=(1, 7, 19, 32))
TARGET = _feed({"decoder_input_ids": ("batch", "target")}, target=(1, 5, 11, 16))
SQUARES = _feed({"pixel_values": ("batch", 3, 32, 32)})
IMAGES = _feed({"pixel_values": ("batch", 3, "height", "width")}, height=(32, 48, 72, 96), width=(32, 64, 40, 96))
MELS = _feed({"input_features": ("batch", 8, 40)})
WAVES = _feed(dict.fromkeys(("input_values", "attention_mask"), ("batch", "samples")), samples=(200, 400, 731, 1000))

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = LAYERS | WORDS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
BOTH = {"d_model": 32} | {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
SPEECH = ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}

# fmt: off
MODELS: dict[str, tuple[str, Feed, dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", TEXT, ENCODER),
    "deberta_v2": ("DebertaV2Model", TEXT, ENCODER | {
        "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}),
    "modernbert": ("ModernBertModel", TEXT, ENCODER | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "mpnet": ("MPNetModel", TEXT, ENCODER),
    "xlnet": ("XLNetModel", TEXT, WORDS | {
        "d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48, "use_mems_eval": False}),
    "gpt2": ("GPT2LMHeadModel", TEXT, WORDS | {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": ("LlamaForCausalLM", TEXT, DECODER),
    "gemma2": ("Gemma2ForCausalLM", TEXT, DECODER | {"sliding_window": 8}),
    "bloom": ("BloomForCausalLM", TEXT, WORDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mixtral": ("MixtralForCausalLM", TEXT, DECODER | {"num_local_experts": 4}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", TEXT, DECODER | {
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16}),
    "gpt_oss": ("GptOssForCausalLM", TEXT, DECODER | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}),
    "t5": ("T5ForConditionalGeneration", TEXT + TARGET, WORDS | {
        "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "bart": ("BartForConditionalGeneration", TEXT + TARGET, WORDS | BOTH),
    "vit": ("ViTForImageClassification", SQUARES, PATCHES),
    "beit": ("BeitModel", SQUARES, PATCHES | {"use_relative_position_bias": True}),
    "dinov2": ("Dinov2Model", IMAGES, PATCHES),
    "swin": ("SwinModel", SQUARES, {
        "image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}),
    "resnet": ("ResNetForImageClassification", IMAGES, RESNET),
    "convnext": ("ConvNextModel", IMAGES, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    # Its Python code takes `int(height)` and branches on the parity at every stride, so each size needs its own trace.
    "mobilenet_v2": ("MobileNetV2Model", SQUARES, {"depth_multiplier": 0.25}),
    "segformer": ("SegformerForSemanticSegmentation", IMAGES, {
        "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [4, 2], "hidden_sizes": [8, 16], "patch_sizes": [7, 3],
        "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 16}),
    "detr": ("DetrForObjectDetection", IMAGES, BOTH | {
        "num_queries": 5, "backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage2"]}}),
    "dpt": ("DPTForDepthEstimation", SQUARES, PATCHES | {
        "backbone_out_indices": [0, 1], "neck_hidden_sizes": [8, 16], "reassemble_factors": [2, 0.5],
        "fusion_hidden_size": 16}),
    "clip": ("CLIPModel", TEXT + SQUARES, {"text_config": ENCODER, "vision_config": PATCHES, "projection_dim": 16}),
    "wav2vec2": ("Wav2Vec2ForCTC", WAVES, SPEECH),
    "wavlm": ("WavLMModel", WAVES, SPEECH),
    "wav2vec2_conformer": ("Wav2Vec2ConformerModel", WAVES, SPEECH | {"conv_depthwise_kernel_size": 5}),
    "whisper": ("WhisperForConditionalGeneration", MELS + TARGET, WORDS | BOTH | {
        "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1}),
    "ast": ("ASTModel", _feed({"input_values": ("batch", 36, 26)}), LAYERS | {"max_length": 36, "num_mel_bins": 26}),
}
# fmt: on


def build(name: str, settings: dict[str, Any]) -> nn.Module:
    """The usual initial weights are so small, or so regular, that they would hide a wrong branch."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings, use_cache=False)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
    return model


def through_from_torch(model: nn.Module, feed: Feed, backend: dict[str, str]) -> Callable[..., Any]:
    examples = feed.inputs(feed.points[0])
    return nox.compile(nox.from_torch(model, examples, shapes=feed.shapes, domain=feed.domain), **backend)


def through_compile(model: nn.Module, feed: Feed, backend: dict[str, str]) -> Callable[..., Any]:
    torch.compiler.reset()
    compiled = torch.compile(model, backend="nox", options=backend)

    def call(**inputs: torch.Tensor) -> Any:
        for name, shape in feed.shapes.items():
            for axis, dim in enumerate(shape):
                if dim in feed.domain:
                    torch._dynamo.maybe_mark_dynamic(inputs[name], axis)
        return compiled(**inputs)

    return call


ROUTES = {"from_torch": through_from_torch, "compile": through_compile}


@contextlib.contextmanager
def compiled_modules() -> Iterator[list[nox.Module]]:
    """Collects what `nox.compile` makes, since `torch.compile` does not hand it out."""
    modules, compile_graph = list[nox.Module](), nox.compile

    def collect(*args: Any, **kwargs: Any) -> nox.Module:
        modules.append(compile_graph(*args, **kwargs))
        return modules[-1]

    with mock.patch.object(nox, "compile", mock.create_autospec(compile_graph, side_effect=collect)):
        yield modules


def error_of(found: Any, expected: Any) -> float:
    """The worst over all results. NaN if their shapes differ."""
    results = [[x for x in pytree.tree_leaves(each) if isinstance(x, torch.Tensor)] for each in ({**found}, expected)]
    if [x.shape for x in results[0]] != [x.shape for x in results[1]]:
        return float("nan")
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(*results)]).max())


@torch.no_grad()
def check(name: str, route: str, backend: dict[str, str]) -> tuple[bool, bool]:
    """Whether the model matches at both shapes, and whether it does so with no operator in torch."""
    (kind, feed, settings), start = MODELS[name], time.process_time()
    model = build(kind, settings)
    try:
        with compiled_modules() as modules, warnings.catch_warnings(record=True) as notes:
            compiled = ROUTES[route](model, feed, backend)
            errors = [error_of(compiled(**inputs), model(**inputs)) for inputs in map(feed.inputs, feed.points)]
    except Exception:
        print(f"{name:20}{route:12}FAILED\n{traceback.format_exc(-4)}", flush=True)
        return False, False
    matches = bool(modules) and all(error <= TOLERANCE for error in errors)
    in_torch = sorted({call.name for module in modules for call in module.library_calls})
    print(
        f"{name:20}{route:12}{errors[0]:.1e} {errors[1]:.1e} {'ok' if matches else 'WRONG':6}"
        f"{len(modules):2} modules {time.process_time() - start:4.0f} s  {' '.join(in_torch)}",
        *(f"    {note.message}" for note in notes if "will be refused" in str(note.message)),
        sep="\n",
        flush=True,
    )
    return matches, matches and not in_torch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--backend")
    arguments = parser.parse_args()
    backend = {"backend": arguments.backend} if arguments.backend else {}
    transformers.logging.set_verbosity_error()
    results = [[check(name, route, backend) for route in arguments.routes] for name in arguments.models]
    matching, native = (sum(all(each[i] for each in routes) for routes in results) for i in (0, 1))
    print(f"{matching} of {len(results)} match, {native} of them with no operator in torch")
    return int(matching < len(results))


if __name__ == "__main__":
    sys.exit(main())
