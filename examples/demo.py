"""Compiles a small conv net once, for any batch and image size in a range, and runs it at three shapes."""

from pathlib import Path

import sympy
import torch
import torch.nn.functional as F

import nox

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
stem, stem_bias = torch.randn(16, 3, 3, 3) / 5, torch.randn(16)
block = torch.randn(16, 16, 3, 3) / 12
head = torch.randn(10, 16, 1, 1) / 4


def in_torch(image: torch.Tensor) -> torch.Tensor:
    x = F.relu(F.conv2d(image, stem, stem_bias, stride=2, padding=1))
    x = F.relu(x + F.conv2d(x, block, padding=1))
    return F.conv2d(x, head)


batch, height, width = sympy.symbols("batch height width")
with nox.Graph("demo", domain={batch: (1, 8), height: (16, 128), width: (16, 128)}) as graph:
    image = nox.Tensor("image", shape=(batch, 3, height, width), device=device)
    x = nox.relu(nox.conv2d(image, stem, stem_bias, stride=2, padding=1, name="stem"))
    x = nox.relu(x + nox.conv2d(x, block, padding=1, name="block"))
    graph.add_output(nox.conv2d(x, head, name="head"))

module = nox.compile(graph)
print(module.plan, end="\n\n")

for shape in [(1, 3, 16, 16), (3, 3, 45, 77), (8, 3, 128, 128)]:
    pixels = torch.randn(shape)
    found, expected = module(image=pixels)["head_out"].cpu(), in_torch(pixels)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    difference = (found - expected).abs().max()
    print(f"{shape} -> {tuple(found.shape)}: {module.stats.launches} launches, within {difference:.1e} of torch")

folder = Path("out/demo")
folder.mkdir(parents=True, exist_ok=True)
(folder / "module.py").write_text(module.source)
(folder / "kernels.txt").write_text("\n\n".join(kernel.source for kernel in module.kernels))
print(f"\nThe generated module is in {folder / 'module.py'}, and its kernels are in {folder / 'kernels.txt'}")
