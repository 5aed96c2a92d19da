"""examples/generate.py, on a tiny GPT-2 with random weights, against `transformers`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")  # `make gpu-check` collects this file on machines that lack it

from tests.generation.support import tiny, word_tokenizer


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    for part in (tiny("gpt2"), word_tokenizer()):
        part.save_pretrained(tmp_path)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["generate.py", "w10 w11", "--model", str(tmp_path), "--tokens=8", *options])
        runpy.run_path(str(Path(__file__).parents[1] / "examples/generate.py"), run_name="__main__")
        return capsys.readouterr().out.split()

    return run


def greedy_words():
    tokens = tiny("gpt2").generate(torch.tensor([[10, 11]]), max_new_tokens=8)[0]
    return word_tokenizer().decode(tokens, skip_special_tokens=True).split()


def test_it_prints_the_prompt_and_the_greedy_text(example):
    assert example() == greedy_words()


@pytest.mark.slow
def test_a_seed_repeats_a_sample_of_a_quantised_model(example):
    options = ["--top-k", "40", "--temperature", "2", "--quantize", "int8", "--seed"]
    assert example(*options, "1") == example(*options, "1") != example(*options, "2")
