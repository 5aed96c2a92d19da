"""Splits a language model among processes, each of which holds a part of the weights and of the cache.

    torchrun --standalone --nproc-per-node 2 examples/distributed_inference.py "The capital of France is"

It needs `transformers` (the extra `generation`), and downloads the model (270 MB) on first use.
"""

import argparse
import os

import torch
from torch.distributed.device_mesh import init_device_mesh

import nox.generation

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with cuda, each process takes one GPU")
args = parser.parse_args()
if "WORLD_SIZE" not in os.environ:
    parser.error("start it with torchrun")

mesh = init_device_mesh(args.device, (int(os.environ["WORLD_SIZE"]),))
generator = nox.generation.compile(args.model, context=512, mesh=mesh)

# Every rank makes the same call with the whole prompt, and gets the whole answer.
tokens = generator.generate(**generator.tokenizer(args.prompt, return_tensors="pt"), max_new_tokens=args.tokens)
if mesh.get_rank() == 0:
    print(generator.modules["decoder"].plan, generator.tokenizer.decode(tokens[0]), sep="\n\n")
torch.distributed.destroy_process_group()
