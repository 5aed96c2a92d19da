"""The models that generate: their checkpoints, their inputs, and their generators."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import nox.generation
from bench import real_inputs
from bench.cli import Result
from bench.networks import pretrained
from bench.sources import hub_folder

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}
_PROMPTS = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith",
    "Why is ice slippery?",
)
_PASSAGES = [" ".join(real_inputs.SENTENCES[i] for i in picks) for picks in ((14, 9, 2), (15, 11, 4))]


@functools.cache
def checkpoint(model: str) -> Path:
    files = {"allow_patterns": ["*.json", "*.txt", "*.model", "*.safetensors"], "ignore_patterns": "*/*"}
    return Path(snapshot_download(REPOSITORIES[model], cache_dir=hub_folder(), **files))


@functools.cache
def tokenizer(model: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(checkpoint(model))


@functools.cache
def eager(model: str) -> Any:
    return pretrained(_CLASSES.get(model, "AutoModelForCausalLM"), str(checkpoint(model)), dtype=torch.float32)


@functools.cache
def inputs(model: str) -> list[torch.Tensor]:
    """Two, each a batch of one. A generator that takes them in turn can reuse no encoder's result."""
    if model == "whisper":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoint(model))
        sounds = [real_inputs.speech(passage, extractor.sampling_rate) for passage in _PASSAGES]
        return list(
            extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features.split(1)
        )
    coder, texts = tokenizer(model), list(_PROMPTS)
    if model == "t5":
        texts = [f"translate English to German: {passage}" for passage in _PASSAGES]
    elif coder.chat_template:
        chat = [{"role": "user", "content": texts[1]}]
        texts[1] = coder.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return [coder(text, return_tensors="pt").input_ids for text in texts]


def greedy(runner: Any, source: torch.Tensor, count: int, *, may_end: bool = False) -> list[int]:
    """The new tokens from a model of transformers, or from a generator."""
    settings: dict[str, Any] = {"max_new_tokens": count, "do_sample": False, "num_beams": 1}
    if not may_end:
        settings["min_new_tokens"] = count
    if source.is_floating_point():  # Whisper leaves its prompt out
        return runner.generate(source, language="en", task="transcribe", **settings)[0].tolist()
    sequence = runner.generate(source, attention_mask=torch.ones_like(source), **settings)[0].tolist()
    return sequence[1 if runner.config.is_encoder_decoder else source.shape[1] :]


def common_start(found: Sequence[int], expected: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(found, expected)) if a != b), min(len(found), len(expected)))


def is_installed(packages: Sequence[str], result: Result) -> bool:
    """A missing peer is a failure of the run, which still measures nox."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        result["failures"]["peer"] = f"{' and '.join(missing)} not installed; run make bench-generation"
    return not missing


@dataclass(frozen=True)
class Generators:
    """Compiles each generator once, and keeps it in a folder."""

    folder: Path
    threads: int

    def path(self, model: str, scheme: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder.absolute() / f"{model}.{scheme}"

    def get(self, model: str, scheme: str) -> nox.generation.Generator:
        path = self.path(model, scheme)
        if path.exists():
            print(f"reusing {path}", file=sys.stderr, flush=True)
        else:
            quantize = None if scheme == "float32" else scheme
            nox.generation.compile(checkpoint(model), quantize=quantize, threads=self.threads).save(path)
        return nox.generation.load(path, threads=self.threads)
