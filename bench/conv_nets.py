"""A U-Net and a one-stage detector, in plain torch."""

from itertools import pairwise

import torch
from torch import nn


def _unit(inputs: int, outputs: int, size: int, stride: int = 1, activation: type[nn.Module] = nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Four levels of two 3 by 3 convs, with max pooling on the way down and transposed convs on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 4) -> None:
        super().__init__()

        def level(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*(_unit(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))

        self.down = nn.ModuleList(level(*pair) for pair in pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(level(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        x, skipped = pixel_values, []
        for level in self.down[:-1]:
            skipped.append(level(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for enlarge, level in zip(self.enlarge, self.up):
            x = level(torch.cat([skipped.pop(), enlarge(x)], 1))
        return {"logits": self.head(x)}


class _PartialStage(nn.Module):
    """Half of the channels pass through residual blocks, and all intermediate results are joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs, 1), _unit((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        half = self.first[0].out_channels // 2
        parts = list(self.first(x).split([half, half], 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of the small YOLO models: a backbone, a feature pyramid in both directions, and three heads."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stem = _unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(width // 2, width, 3, 2), _PartialStage(width, width, depth))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.before_pools, self.after_pools = _unit(256, 128, 1), _unit(512, 256, 1)
        self.top_down = nn.ModuleList([_PartialStage(384, 128), _PartialStage(192, 64)])
        self.shrink = nn.ModuleList([_unit(64, 64, 3, 2), _unit(128, 128, 3, 2)])
        self.bottom_up = nn.ModuleList([_PartialStage(192, 128), _PartialStage(384, 256)])
        self.box_heads, self.class_heads = (
            nn.ModuleList(
                nn.Sequential(_unit(width, hidden, 3), _unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))
                for width in (64, 128, 256)
            )
            for hidden, outputs in ((64, 4), (classes, classes))
        )

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        levels = [self.stem(pixel_values)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [self.before_pools(levels.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = [self.after_pools(torch.cat(pooled, 1))]
        for stage in self.top_down:
            coarse.append(stage(torch.cat([nn.functional.interpolate(coarse[-1], scale_factor=2), levels.pop()], 1)))
        fine = [coarse.pop()]
        for shrink, stage in zip(self.shrink, self.bottom_up):
            fine.append(stage(torch.cat([shrink(fine[-1]), coarse.pop()], 1)))
        boxes, scores = (
            torch.cat([head(level).flatten(2) for head, level in zip(heads, fine)], 2)
            for heads in (self.box_heads, self.class_heads)
        )
        return {"boxes": boxes, "scores": scores.sigmoid()}
