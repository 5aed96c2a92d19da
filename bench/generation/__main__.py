"""Measures nox.generation: its start-up, its tokens beside transformers', its speed beside llama.cpp and CTranslate2.

`make bench-generation` installs those two first.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import cli
from bench.generation import decoder_speed, encoder_decoder_speed, startup, tokens
from bench.generation.models import REPOSITORIES, Generators

# Start-up comes first, so that the others can use the generator that it compiles.
PARTS = {"startup": startup, "tokens": tokens, "llama.cpp": decoder_speed, "ctranslate2": encoder_decoder_speed}
SCHEMES = ("float32", "int8", "int4")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.parser("python -m bench.generation", __doc__, list(REPOSITORIES), with_peers=False, exports=False)
    add, positive = parser.add_argument, cli.at_least(1)
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES, help="the rows beside peers; default: all")
    add("--startup-scheme", choices=SCHEMES, default="float32", help="default: %(default)s")
    add("--rounds", type=positive, default=5, metavar="N", help="default: %(default)s")
    add("--tokens", type=positive, default=64, metavar="N", help="of each answer, up to 224; default: %(default)s")
    add("--text", metavar="PATH", help="a UTF-8 file for prompts and perplexity; default: pydoc_data.topics")
    add("--windows", type=cli.at_least(0), default=8, metavar="N", help="for the perplexity; default: %(default)s")
    add("--saved", metavar="FOLDER", help="keeps the generators, and reuses those in it; empty it after changing nox")
    options = parser.parse_args(arguments)
    if options.tokens > encoder_decoder_speed.MOST_TOKENS:
        parser.error(f"--tokens is {options.tokens}, expected at most {encoder_decoder_speed.MOST_TOKENS}")

    torch.set_num_threads(options.threads)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        generators = Generators(Path(options.saved or scratch), options.threads)
        for name, part in PARTS.items():
            if name not in options.parts:
                continue
            rows, start = [], time.perf_counter()
            for model in (model for model in part.MODELS if model in options.models):
                print(f"{name}, {model} ...", file=sys.stderr, flush=True)
                results.append(result := {"part": name, "model": model, "failures": {}})
                with cli.recording_failure(result, name, options):
                    rows += part.measure(model, generators, options, result)
            cli.print_table(part.TITLE.format_map(vars(options)), rows)
            print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return cli.finish(options, results)


if __name__ == "__main__":
    sys.exit(main())
