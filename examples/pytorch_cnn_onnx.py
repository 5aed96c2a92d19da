"""Exports a torch CNN to ONNX, compiles it once, and runs it at several batch and image sizes."""

import io

import torch
from torch import nn

import nox

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
).eval()

file, axes = io.BytesIO(), {"image": {0: "batch", 2: "height", 3: "width"}}
names = {"input_names": ["image"], "output_names": ["logits"]}
torch.onnx.export(model, (torch.randn(2, 3, 32, 32),), file, dynamic_axes=axes, dynamo=False, **names)

graph = nox.load_onnx(file.getvalue(), domain={"batch": (1, 8), "height": (8, 64), "width": (8, 64)})
module = nox.compile(graph)
print(module.plan, end="\n\n")
for shape in [(1, 3, 8, 8), (3, 3, 21, 47), (8, 3, 64, 64)]:
    image = torch.randn(shape)
    torch.testing.assert_close(module(image=image)["logits"], model(image))
    print(f"{shape}: {module.stats.launches} launches, matches torch")
