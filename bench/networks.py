"""The torch side of the models that come from `transformers`: what is exported, and what torch's runtimes run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.sources import hub_folder


class Positional(torch.nn.Module):
    """Gives a `transformers` model the signature of its ONNX file: inputs in order, and a tuple of outputs."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, tuple(inputs), tuple(outputs)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


def pretrained(class_name: str, repository: str, **options: Any) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, info = getattr(transformers, class_name).from_pretrained(
        repository, cache_dir=hub_folder(), output_loading_info=True, **options
    )
    # A missing weight would be left random. `masked_spec_embed` is read in training only.
    if missing := sorted(key for key in info["missing_keys"] if not key.endswith("masked_spec_embed")):
        raise ValueError(f"{repository} lacks {len(missing)} weights of {class_name}, such as {missing[0]}")
    return model


def detr() -> torch.nn.Module:
    """The published weights on transformers' own ResNet, since timm's, which they name, needs torchvision."""
    from transformers import DetrConfig, ResNetConfig

    repository = "facebook/detr-resnet-50"
    settings, _ = DetrConfig.get_config_dict(repository, cache_dir=hub_folder())
    del settings["backbone"]
    config = DetrConfig(**settings, backbone_config=ResNetConfig(out_indices=[1, 2, 3, 4]))
    renames = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        r"downsample\.0\.": "shortcut.convolution.",
        r"downsample\.1\.": "shortcut.normalization.",
        **{rf"model\.layer{i + 1}\.": f"model.encoder.stages.{i}.layers." for i in range(4)},
        **{rf"\.conv{i + 1}\.": f".layer.{i}.convolution." for i in range(3)},
        **{rf"\.bn{i + 1}\.": f".layer.{i}.normalization." for i in range(3)},
    }
    return pretrained("DetrForObjectDetection", repository, config=config, key_mapping=renames)


def whisper_encoder() -> torch.nn.Module:
    return pretrained("WhisperModel", "openai/whisper-tiny").encoder


def untrained(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """A model of images with seeded random weights, and batch norm statistics taken from one random batch.

    With the default statistics the activations shrink to denormals, which would spoil both the check and the timing.
    """
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = make()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(1.0)
                # A positive shift keeps most units active, so that rounding errors do not grow from layer to layer.
                layer.bias.fill_(1.0)
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def configured(class_name: str, **settings: Any) -> torch.nn.Module:
    """An architecture of `transformers`, untrained."""
    import transformers

    kind = getattr(transformers, class_name)
    return untrained(lambda: kind(kind.config_class(**settings)))
