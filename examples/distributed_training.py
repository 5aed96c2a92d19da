"""Trains a conv net on several processes, which divide each batch and the optimiser's moments among them.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py --save stripes.pt

The task is to tell in which of four directions the stripes of a noisy picture run.
"""

import argparse
import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from tqdm import trange

import nox.training

SIDE, BATCH = 24, 64


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        )
        self.head = nn.Linear(32, 4)

    def scores(self, pictures):
        return self.head(self.features(pictures).mean((2, 3)))

    def forward(self, pictures, labels):
        return nn.functional.cross_entropy(self.scores(pictures), labels)


def stripes(count):
    labels, line = torch.randint(4, (count,)), torch.arange(SIDE)
    angles = (labels * torch.pi / 4).view(-1, 1, 1, 1)
    waves = (line[:, None] * angles.sin() + line * angles.cos() + 6 * torch.rand_like(angles)).sin()
    return waves + torch.randn_like(waves), labels


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with cuda, each process takes one GPU")
parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
args = parser.parse_args()
if "WORLD_SIZE" not in os.environ:
    parser.error("start it with torchrun")

mesh = init_device_mesh(args.device, (int(os.environ["WORLD_SIZE"]),))
is_first = mesh.get_rank() == 0
torch.manual_seed(0)  # every rank draws the same whole batches, and nox gives each its part
model = Net()
step = nox.training.compile(
    model,
    torch.optim.AdamW(model.parameters(), lr=5e-3),
    stripes(8),
    shapes={"pictures": ["batch", 1, SIDE, SIDE], "labels": ["batch"]},
    domain={"batch": (1, BATCH)},
    mesh=mesh,
)
for i in (bar := trange(args.steps, unit="step", disable=not is_first)):
    loss = step(*stripes(BATCH - i % 8))["loss"]  # the parts need not be equal
    bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

step.write_back()  # on every rank, because it gathers the moments
pictures, labels = stripes(1000)
accuracy = (model.eval().scores(pictures).argmax(1) == labels).float().mean().item()
if is_first:
    print(f"{step.plan}\n\n{accuracy:.1%} of new pictures are right")
    if args.save:
        torch.save(model.state_dict(), args.save)
torch.distributed.destroy_process_group()
