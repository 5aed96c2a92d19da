"""The commands and their options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

import nox

_EPILOG = """\
from an ONNX file to a checked and timed artifact:
  noxc inspect model.onnx
  noxc compile model.onnx --dim batch=1:32 --dim seq=1:512 -o model.nox
  noxc verify model.onnx model.nox
  noxc bench model.nox --at batch=1,seq=128

from a Hugging Face model to text:
  noxc generate HuggingFaceTB/SmolLM2-135M-Instruct "What is a compiler?"

exit status: 0 success; 1 the model is unsupported (inspect) or differs (verify); 2 an error"""
_EITHER = "an .onnx file, or the folder of an artifact"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="noxc",
        description="Compiles a neural network once for a whole range of shapes.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nox {nox.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def command(name: str, function: str, summary: str, model: str, compiles: bool = True) -> Callable[..., Any]:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(command=function)
        sub.add_argument("model", metavar="MODEL", help=model)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        _add_import_options(sub.add_argument_group("importing an ONNX model").add_argument)
        if compiles:
            _add_compile_options(sub.add_argument_group("compiling and loading").add_argument)
            _add_quantising_options(sub.add_argument_group("quantising").add_argument)
        return sub.add_argument

    command("inspect", "inspect:inspect", "show inputs, dims, ops and what is unsupported", _EITHER, compiles=False)

    add = command("compile", "commands:compile", "compile a model, and save the artifact", _EITHER)
    add("-o", "--output", metavar="FOLDER", help="default: the model's name with .nox, in the current folder")

    add = command("run", "commands:run", "run a model on arrays from .npy and .npz files", _EITHER)
    add("inputs", nargs="*", metavar="INPUT", help="FILE.npz, NAME=FILE.npy, NAME=NUMBER, or FILE.npy in order")
    add("-o", "--output", metavar="FILE", help="an .npz file for all results, or an .npy file for the only one")

    add = command("bench", "commands:bench", "time a model", _EITHER)
    _add_sampling_options(add, "the least and the greatest shapes")
    add("--seconds", type=_number(float, 0), default=1.0, metavar="S", help="to spend at each point (default: 1)")
    add("--profile", action="store_true", help="also time each kernel")

    add = command("verify", "verify:verify", "compare with ONNX Runtime across the domain", "an .onnx file")
    add("artifact", nargs="?", metavar="ARTIFACT", help="what to check; by default MODEL is compiled now")
    _add_sampling_options(add, "the domain's corners and random points")
    add("--points", type=_number(int, 0), default=4, metavar="N", help="how many random points (default: 4)")
    add("--tolerance", type=_number(float, 0), metavar="T", help="on the relative L2 error (default: 1e-4 for float32)")

    add = command("draw", "commands:draw", "draw the graph or the memory plan, or write the HTML report", _EITHER)
    add("-o", "--output", metavar="FILE", help=".svg, .png, .pdf or .dot for a picture, .html for the report")
    add("--memory", action="store_true", help="draw the memory plan, as .svg, instead of the graph")
    _add_sampling_options(add, "the report has no times")

    anything = "an .onnx file, an artifact, a saved generator, or a transformers model's name or folder"
    add = command("export", "export:export", "write a C library that needs no Python", anything)
    add("-o", "--output", required=True, metavar="FOLDER", help="where to write it; an earlier export is replaced")
    add("--name", default="model", help="of the files, and the prefix of the C symbols (default: model)")
    add("--context", type=_number(int, 1), metavar="N", help="a generator's most tokens (default: 2048)")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="change its generation config: num_beams=1")

    summary = "answer a prompt, chat or transcribe with a transformers model"
    sub = commands.add_parser("generate", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    sub.set_defaults(command="generate.command:generate", json=False)
    _add_generation_options(sub)
    return parser


class _Command(argparse.ArgumentParser):
    """Takes options and arguments in any order, which argparse by itself does not do for a subcommand."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def _add_import_options(add: Callable[..., Any]) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--dim", **many, metavar="NAME=VALUES", help="bound a dim: batch=1:32, size=224,256 or heads=8")
    add("--where", **many, metavar="CONDITION", help='tie dims together: "batch*seq<=4096"')
    add("--shape", **many, metavar="INPUT=DIMS", help="replace an input's declared shape: x=batch,576")
    add("--constant", **many, metavar="INPUT=VALUE", help="pin an input: rate=16000, size=1,3 or table=FILE.npy")
    add("--state", **many, metavar="INPUT=OUTPUT", help="keep an output as the input of the next call")
    add("--keep", **many, metavar="VALUE", help="return this value of the model instead of its outputs")
    add("--max-data-dim", type=_number(int, 0), metavar="N", help="bound each extent that only data decides")


def _add_compile_options(add: Callable[..., Any]) -> None:
    add(
        "--backend",
        choices=["auto", "c", "triton", "tensorrt", "reference"],
        help="default: C on the CPU, Triton on CUDA",
    )
    add("--device", help="cpu (the default), cuda or cuda:1")
    add("--arch", action="append", default=[], help="hardware that need not be present: sm_90, x86-64-v3; or several")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="run a float32 model in this type")
    add("--gear", action="append", default=[], metavar="POINT", help="a fully static version: batch=1,seq=128")
    add("--tf32", action="store_true", help="let float32 matmuls and convs on CUDA use tensor cores")
    add("--threads", type=_number(int, 1), metavar="N", help="CPU threads (default: torch's)")
    add("--rebuild", action="store_true", help="build an artifact's kernels from its sources, edited or not")


def _add_quantising_options(add: Callable[..., Any]) -> None:
    many: dict[str, Any] = {"action": "extend", "default": []}
    add("--quantize", metavar="SCHEME", help="int8 or int4 for the weights alone, dynamic-int8, or static-int8")
    add("--calibration", **many, nargs="+", metavar="FILE", help=".npz or .npy files with a call's inputs, or a stack")
    add("--group-size", type=_number(int, 2), metavar="N", help="weights that share a scale under int4 (default: 32)")
    add("--skip", **many, nargs=1, metavar="NODE", help="leave this node in float")


def _add_sampling_options(add: Callable[..., Any], default: str) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--at", **many, metavar="POINT", help=f"such as batch=1,seq=128 (default: {default})")
    add("--fill", **many, metavar="INPUT=VALUES", help="an input's random range or value: ids=0:30521, rate=16000")
    add("--seed", type=_number(int, 0), default=0, metavar="N", help="of the random inputs and points")


def _add_generation_options(parser: argparse.ArgumentParser) -> None:
    add: Callable[..., Any] = parser.add_argument
    add("model", metavar="MODEL", help="a name on Hugging Face, a folder from save_pretrained, or a saved generator")
    add("prompt", nargs="?", metavar="PROMPT", help="without one, it chats on a terminal, or reads standard input")
    add("--system", metavar="TEXT", help="the chat's system message")
    add("--raw", action="store_true", help="send the prompt as it is, without the chat template")
    add("--max-new-tokens", type=_number(int, 1), metavar="N", help="of an answer, or of a window of sound")

    add = parser.add_argument_group("sampling", "The defaults are the model's own.").add_argument
    add("--temperature", type=_number(float, 0), metavar="T", help="0 is greedy")
    add("--top-k", type=_number(int, 0), metavar="K", help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", type=_number(float, 0, 1), metavar="P", help="among the likeliest ones that add up to P")
    add("--min-p", type=_number(float, 0, 1), metavar="P", help="among those at least P times as likely as the best")
    add("--repetition-penalty", type=_number(float, 0), metavar="R", help="above 1, makes earlier tokens less likely")
    add("--seed", type=_number(int, 0, 2**64 - 1), metavar="N", help="repeats a sample (default: a random one)")

    add = parser.add_argument_group("speech").add_argument
    add("--audio", metavar="FILE", help="transcribe this WAV, FLAC, MP3 or Ogg file")
    add("--language", help="that is spoken, such as de or german (default: the model finds out)")
    add("--task", choices=["transcribe", "translate"], help="translate gives English text")

    add = parser.add_argument_group("compiling and loading").add_argument
    add("--context", type=_number(int, 1), metavar="N", help="the most tokens of prompt and answer (default: 2048)")
    add("--quantize", metavar="SCHEME", help="int8 or int4 for the weights alone, or dynamic-int8")
    add("--device", help="cpu (the default), cuda or cuda:1")
    add("--threads", type=_number(int, 1), metavar="N", help="CPU threads (default: torch's)")
    add("-o", "--save", metavar="FOLDER", help="save the generator, so that later runs need not compile")


def _number(kind: type[int] | type[float], least: int, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most and value < math.inf:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {bounds}")

    return parse
