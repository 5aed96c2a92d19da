"""Trains a small conv net on scikit-learn's digits, quantises it, and exports it for main.c. `make run` calls this.

`python export.py OUT` writes the export to OUT/digits, and to OUT/images.inc some images that training has not seen.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import nox

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.to(torch.uint8).view(-1, 1, 8, 8)  # from 0 to 16
training, held_out = torch.randperm(len(pixels)).split(1500)
first, second, head = layers = torch.nn.ModuleList(
    [torch.nn.Conv2d(1, 8, 3), torch.nn.Conv2d(8, 16, 3), torch.nn.Linear(64, 10)]
)


def logits(ops, x):
    """`ops` is torch.nn.functional or nox, whose functions have the same names."""
    x = ops.relu(ops.conv2d(x / 16, first.weight, first.bias))
    x = ops.relu(ops.conv2d(x, second.weight, second.bias))
    return ops.linear(ops.max_pool2d(x, 2).flatten(1), head.weight, head.bias)


optimiser = torch.optim.Adam(layers.parameters(), lr=0.01)
for _ in range(10):
    for batch in training[torch.randperm(len(training))].split(50):
        optimiser.zero_grad()
        F.cross_entropy(logits(F, pixels[batch]), labels[batch]).backward()
        optimiser.step()
layers.requires_grad_(False)

with nox.Graph("digits") as graph:
    image = nox.Tensor("image", (1, 1, 8, 8), "uint8")
    graph.add_output(logits(nox, image.cast("float32")).softmax(1), "probabilities")
module = nox.compile(nox.quantize(graph, "static-int8", calibration=pixels[training[:64]].split(1)), arch="portable")
module.export_c(folder / "digits", name="digits")

right = sum(int(module(pixels[i, None])["probabilities"].argmax() == labels[i]) for i in held_out)
print(f"{right} of {len(held_out)} held-out digits are right")
shown = held_out[:20]
rows = (f"{{{labels[i]}, {{{', '.join(map(str, pixels[i].flatten().tolist()))}}}}},\n" for i in shown)
(folder / "images.inc").write_text("".join(rows))
