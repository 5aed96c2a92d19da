"""Text generation with any language model of `transformers`. It downloads the checkpoint.

python examples/generate.py "The compiler said" --tokens 40 --top-k 40 --seed 1
"""

import argparse

import transformers

import nox.generation

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
parser.add_argument("--top-k", type=int, default=1, help="sample among so many tokens; 1 is greedy")
parser.add_argument("--temperature", type=float, default=1.0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quantize", metavar="SCHEME", help="a scheme of nox.quantize, such as int8 or int4")
args = parser.parse_args()
if min(args.tokens, args.top_k, args.temperature) <= 0:
    parser.error("--tokens, --top-k and --temperature must be positive")

generator = nox.generation.compile(args.model, quantize=args.quantize)
ids = generator.tokenizer(args.prompt or generator.tokenizer.bos_token, return_tensors="pt")
sampling = {"do_sample": True, "top_k": args.top_k, "temperature": args.temperature, "seed": args.seed}
streamer = transformers.TextStreamer(generator.tokenizer, skip_special_tokens=True)
generator.generate(ids.input_ids, ids.attention_mask, max_new_tokens=args.tokens, streamer=streamer, **sampling)
