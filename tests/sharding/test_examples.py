"""The examples for torchrun, on ranks whose group is already there."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.sharding.team import on_ranks


def run(mesh, name, result, *arguments):
    with (
        mock.patch.dict(os.environ, WORLD_SIZE=str(mesh.size())),
        mock.patch.object(sys, "argv", [name, *arguments]),
        mock.patch.object(torch.distributed, "destroy_process_group"),
    ):
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")[result]


@pytest.mark.slow
def test_the_net_learns_on_two_ranks():
    first, second = on_ranks(2, run, "distributed_training.py", "accuracy", "--steps=60")
    assert first == second > 0.95


@pytest.mark.slow
def test_two_ranks_generate_the_tokens_of_transformers(tmp_path):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}, unk_token="0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=50, initializer_range=0.3))
    for part in (model, transformers.PreTrainedTokenizerFast(tokenizer_object=core)):
        part.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)
    for tokens in on_ranks(2, run, "distributed_inference.py", "tokens", "5 6 7", f"--model={tmp_path}", "--tokens=6"):
        assert torch.equal(tokens, expected)
