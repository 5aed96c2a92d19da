"""Checks pretrained models through `nox.from_torch` and `torch.compile`, against eager torch.

Usage: python -m bench.frontends [--models resnet18 distilbert gpt2] [--routes from_torch compile]
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

import nox
from bench.networks import pretrained
from bench.sources import hub_folder

TOLERANCE = 1e-4  # of the largest magnitude in the result
Inputs = dict[str, torch.Tensor]


class Block(nn.Module):
    """A basic residual block, with the names of timm's checkpoints."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet18() -> nn.Module:
    try:
        import timm
    except (ImportError, RuntimeError):  # the latter from a torchvision that was built for another torch
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        print("timm cannot be imported, so its weights go into a plain torch definition of ResNet-18")
        model = ResNet18()
        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", cache_dir=hub_folder())
        model.load_state_dict(load_file(path))
        return model
    return timm.create_model("resnet18.a1_in1k", pretrained=True, cache_dir=hub_folder())


def images(batch: int, height: int, width: int) -> Inputs:
    return {"x": torch.randn(batch, 3, height, width)}


def tokens(batch: int, seq: int) -> Inputs:
    """The last of several rows is padded."""
    mask = torch.ones(batch, seq, dtype=torch.int64)
    mask[1:][-1:, seq // 2 + 1 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, seq)), "attention_mask": mask}


@dataclass(frozen=True)
class Case:
    network: Callable[[], nn.Module]
    inputs: Callable[..., Inputs]
    options: dict[str, Any]
    points: tuple[tuple[int, ...], ...]  # `torch.compile` makes a graph of its own for a dim of 1, so that comes last


_IMAGES = {
    "shapes": {"x": ("batch", 3, "height", "width")},
    "domain": {"batch": (1, 8), "height": (64, 320), "width": (64, 320)},
}
_TEXT = {
    "shapes": dict.fromkeys(("input_ids", "attention_mask"), ("batch", "seq")),
    "domain": {"batch": (1, 4), "seq": (1, 128)},
}
_TEXT_POINTS = ((2, 17), (4, 33), (3, 128), (1, 1))
CASES = {
    "resnet18": Case(resnet18, images, _IMAGES, ((2, 224, 192), (4, 97, 131), (1, 224, 224))),
    "distilbert": Case(
        partial(pretrained, "DistilBertModel", "distilbert/distilbert-base-uncased"), tokens, _TEXT, _TEXT_POINTS
    ),
    "gpt2": Case(
        partial(pretrained, "GPT2LMHeadModel", "openai-community/gpt2", use_cache=False), tokens, _TEXT, _TEXT_POINTS
    ),
}
ROUTES: dict[str, Callable[[nn.Module, Case], Callable[..., Any]]] = {
    "from_torch": lambda model, case: nox.compile(nox.from_torch(model, **case.options)),
    "compile": lambda model, case: torch.compile(model, backend="nox", dynamic=True, options=case.options),
}


def first_output(results: Any) -> torch.Tensor:
    return results if isinstance(results, torch.Tensor) else next(iter(results.values()))


@torch.no_grad()
def check(name: str, routes: list[str]) -> bool:
    case, passed = CASES[name], True
    model = case.network().eval()
    for route in routes:
        torch.manual_seed(0)
        start, compiled = time.perf_counter(), ROUTES[route](model, case)
        for point in case.points:
            inputs = case.inputs(*point)
            expected, found = (first_output(each(**inputs)) for each in (model, compiled))
            error = float((found - expected).abs().max() / expected.abs().max())
            matches = found.shape == expected.shape and error <= TOLERANCE
            passed &= matches
            verdict = "ok" if matches else "WRONG"
            print(f"{name:11}{route:11}{point!s:15} {error:.1e} {verdict} after {time.perf_counter() - start:.0f} s")
            sys.stdout.flush()
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    arguments = parser.parse_args()
    results = [check(name, arguments.routes) for name in arguments.models]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
