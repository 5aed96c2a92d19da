"""The registry of models. A new model is one entry of `MODELS`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from bench import conv_nets, networks, synthetic
from bench.model import HELD_OUT, Fill, Input, Model, Point
from bench.networks import Positional, configured, pretrained, untrained
from bench.sources import Exported, Generated, InWheel, Published


def _integers(end: int) -> Fill:
    return lambda rng, shape, point: rng.integers(end, size=shape, dtype=np.int64)


def _padding_mask(rng: np.random.Generator, shape: tuple[int, ...], point: Point) -> np.ndarray:
    """As a tokenizer pads a batch: one row is full, and the others end early."""
    batch, length = shape
    lengths = np.array([length, *rng.integers(1, length, size=batch - 1, endpoint=True)])
    return (np.arange(length) < lengths[:, None]).astype(np.int64)


def _tokens(vocabulary: int, shape: tuple[str, str] = ("batch", "seq")) -> dict[str, Input]:
    return {"input_ids": Input(shape, _integers(vocabulary)), "attention_mask": Input(shape, _padding_mask)}


def _vowel(rng: np.random.Generator, shape: tuple[int, ...], point: Point) -> np.ndarray:
    """36 ms of a voiced sound. Noise would get a speech probability near 0, where a relative error means little."""
    batch, samples = shape
    seconds = np.linspace(0, 0.036, samples, endpoint=False)
    pitch_hz = rng.uniform(120, 220, size=(batch, 1))
    return sum(0.2 / k * np.sin(2 * np.pi * k * pitch_hz * seconds) for k in range(1, 13)).astype(np.float32)


def _distinct_logits(rng: np.random.Generator, shape: tuple[int, ...], point: Point) -> np.ndarray:
    """Evenly spaced, so that rounding cannot change the order in which NMS takes the boxes."""
    return rng.permutation(np.linspace(-16, 3, *shape, dtype=np.float32))


def _priors(rng: np.random.Generator, shape: tuple[int, ...], point: Point) -> np.ndarray:
    return rng.uniform([0, 0, 0.1, 0.1], [1, 1, 0.4, 0.4], size=shape).astype(np.float32)


def _exported(
    name: str, load: Callable[[], torch.nn.Module], inputs: Mapping[str, Input], outputs: tuple[str, ...], **rest: Any
) -> Model:
    return Model(name, Exported(outputs), inputs, network=lambda: Positional(load(), list(inputs), outputs), **rest)


def _image_model(
    name: str,
    load: Callable[[], torch.nn.Module],
    side: int = 224,
    outputs: tuple[str, ...] = ("logits",),
    bound_by: str | None = "arithmetic",
) -> Model:
    """Timed on one image."""
    inputs = {"pixel_values": Input(("batch", 3, side, side))}
    return _exported(
        name, load, inputs, outputs, domain={"batch": (1, 4)}, bound_by=bound_by, timed=[(1,)], checked=[(2,)]
    )


_IMAGES = {"pixel_values": Input(("batch", 3, 224, 224))}
_MINILM_SHAPE = ("batch_size", "sequence_length")
_MINILM_INPUTS = {**_tokens(30522, _MINILM_SHAPE), "token_type_ids": Input(_MINILM_SHAPE, _integers(2))}

_ENTRIES = [
    _exported(
        "resnet50",
        partial(pretrained, "ResNetForImageClassification", "microsoft/resnet-50"),
        _IMAGES,
        ("logits",),
        domain={"batch": (1, 8)},
        bound_by="arithmetic",
        timed=[(1,), (8,)],
        checked=[(3,)],
    ),
    Model(
        "minilm",
        Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        _MINILM_INPUTS,
        domain={"batch_size": (1, 8), "sequence_length": (1, 256)},
        bound_by="arithmetic",
        timed=[(1, 16), (1, 128), (8, 128)],
        checked=[(1, 1), (3, 37), (8, 256)],
        network=lambda: Positional(
            pretrained("BertModel", "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False),
            list(_MINILM_INPUTS),
            ["last_hidden_state"],
        ),
    ),
    Model(
        "silero",
        InWheel("silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx"),
        {
            "input": Input(("batch", "samples"), _vowel),
            "state": Input((2, "batch", 128), lambda rng, shape, _: rng.uniform(-0.1, 0.1, shape).astype(np.float32)),
            "sr": Input((), lambda rng, shape, point: np.array({288: 8000, 576: 16000}[point["samples"]], np.int64)),
        },
        domain={"batch": (1, 8), "samples": [288, 576]},
        bound_by="overhead",
        timed=[(1, 576)],
        checked=[(1, 288), (3, 576), (8, 288)],
        load_options={"shapes": {"input": ("batch", "samples"), "state": (2, "batch", 128)}},
    ),
    Model(
        "recurrent_loop",
        Generated(synthetic.recurrent_loop),
        {"x": Input(("steps", "batch", synthetic.CELL_WIDTH)), "h0": Input(("batch", synthetic.CELL_WIDTH))},
        domain={"steps": (1, 256), "batch": (1, 8)},
        bound_by="overhead",
        timed=[(200, 1)],
        checked=[(1, 1), (37, 3), (256, 8)],
        network=synthetic.RecurrentLoop,
    ),
    Model(
        "elementwise_chain",
        Generated(synthetic.elementwise_chain),
        dict.fromkeys(("x", "residual"), Input(("rows", synthetic.CHAIN_WIDTH))),
        domain={"rows": (1, 4096)},
        bound_by="overhead",
        timed=[(2048,)],
        checked=[(1,), (37,), (4096,)],
        network=synthetic.ElementwiseChain,
    ),
    Model(
        "tanh_pooling",
        Generated(synthetic.tanh_pooling),
        {"x": Input(("rows", synthetic.CHAIN_WIDTH))},
        domain={"rows": (1, 4096)},
        bound_by="overhead",
        timed=[(1024,)],
        checked=[(1,), (37,), (4096,)],
        network=synthetic.TanhPooling,
    ),
    Model(
        "gated_softmax",
        Generated(synthetic.gated_softmax),
        dict.fromkeys(("x", "gate"), Input(("rows", synthetic.CLASSES))),
        domain={"rows": (1, 1024)},
        bound_by="overhead",
        timed=[(256,)],
        checked=[(1,), (37,), (1024,)],
        network=synthetic.GatedSoftmax,
    ),
    Model(
        "box_decoding",
        Generated(synthetic.box_decoding),
        {
            "deltas": Input(("anchors", 4)),
            "logits": Input(("anchors",), _distinct_logits),
            "priors": Input(("anchors", 4), _priors),
        },
        domain={"anchors": (1, 16384)},
        bound_by="overhead",
        timed=[(8732,)],
        checked=[(1,), (301,), (16384,)],
    ),
    _exported(
        "distilgpt2",
        partial(pretrained, "GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False),
        _tokens(50257),
        ("logits",),
        domain={"batch": (1, 4), "seq": (1, 256)},
        bound_by="arithmetic",
        timed=[(1, 64)],
        checked=[(1, 1), (3, 37), (2, 256)],
    ),
    _exported(
        "t5_encoder",
        partial(pretrained, "T5EncoderModel", "google-t5/t5-small"),
        _tokens(32100),
        ("last_hidden_state",),
        domain={"batch": (1, 8), "seq": (1, 256)},
        timed=[(1, 128)],
        checked=[(1, 1), (3, 37), (2, 256)],
    ),
    _exported(
        "vit",
        partial(pretrained, "ViTForImageClassification", "google/vit-base-patch16-224"),
        _IMAGES,
        ("logits",),
        domain={"batch": (1, 8)},
        bound_by="arithmetic",
        timed=[(1,)],
        checked=[(2,), (5,)],
    ),
    _exported(
        "mobilenetv2",
        partial(configured, "MobileNetV2ForImageClassification", num_labels=1001),
        _IMAGES,
        ("logits",),
        domain={"batch": (1, 8)},
        bound_by="arithmetic",
        timed=[(1,)],
        checked=[(3,), (8,)],
    ),
    _exported(
        "detr",
        networks.detr,
        {"pixel_values": Input((1, 3, "height", "width"))},
        ("logits", "pred_boxes"),
        domain={"height": (128, 800), "width": (128, 800)},
        timed=[(480, 640)],
        checked=[(225, 301), (128, 128), (800, 333)],
    ),
    _exported(
        "wav2vec2",
        partial(pretrained, "Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
        {"input_values": Input(("batch", "samples"))},
        ("logits",),
        domain={"batch": (1, 2), "samples": (400, 160_000)},
        bound_by="arithmetic",
        timed=[(1, 48_000)],
        checked=[(1, 400), (2, 12_345)],
    ),
    _exported(
        "whisper_encoder",
        networks.whisper_encoder,
        {"input_features": Input(("batch", 80, 3000))},
        ("last_hidden_state",),
        domain={"batch": (1, 2)},
        bound_by="arithmetic",
        timed=[(1,)],
        checked=[(2,)],
    ),
    _image_model(
        "convnext", partial(configured, "ConvNextForImageClassification", num_labels=1000, layer_scale_init_value=0.5)
    ),
    _image_model("unet", partial(untrained, conv_nets.UNet), 256),
    _image_model("detector", partial(untrained, conv_nets.Detector), 640, ("boxes", "scores")),
    _exported(
        "distilbert",
        partial(pretrained, "DistilBertModel", "distilbert/distilbert-base-uncased"),
        _tokens(30522),
        ("last_hidden_state",),
        domain={"batch": (1, 8), "seq": (1, 512)},
        bound_by=HELD_OUT,
        timed=[(1, 384)],
        checked=[(1, 1), (3, 37)],
    ),
    _image_model("swin", partial(configured, "SwinForImageClassification", num_labels=1000), bound_by=HELD_OUT),
    _image_model(
        "efficientnet",
        partial(
            configured,
            "EfficientNetForImageClassification",
            width_coefficient=1.0,
            depth_coefficient=1.0,
            hidden_dim=1280,
            num_labels=1000,
        ),
        bound_by=None,
    ),
    _image_model(
        "segformer", partial(configured, "SegformerForSemanticSegmentation", num_labels=150), 512, bound_by=HELD_OUT
    ),
    _image_model("pvt", partial(configured, "PvtForImageClassification", num_labels=1000), bound_by=HELD_OUT),
    _image_model(
        "mobilenetv1", partial(configured, "MobileNetV1ForImageClassification", num_labels=1001), bound_by=HELD_OUT
    ),
    Model(
        "piper",
        Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {
            "input": Input(("batch_size", "phonemes"), _integers(157)),
            "input_lengths": Input(("batch_size",), lambda rng, shape, at: np.full(shape, at["phonemes"], np.int64)),
            # Noise, length and duration noise: with no noise the result is deterministic.
            "scales": Input((3,), lambda rng, shape, point: np.array([0, 1, 0], np.float32)),
        },
        domain={"batch_size": (1, 2), "phonemes": (1, 128)},
        timed=[(1, 64)],
        checked=[(1, 3), (2, 21), (1, 128)],
        load_options={"max_data_dim": 1024},
    ),
]

MODELS = {model.name: model for model in _ENTRIES}
