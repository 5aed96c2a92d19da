import importlib

import pytest
import torch

import nox
from tests.support import assert_results

transformers = pytest.importorskip("transformers")  # `make gpu-check` collects this file on machines that lack it
embed = importlib.import_module("examples.embed")


@pytest.mark.parametrize(("backend", "dtype"), [("c", None), ("triton", None), ("c", "float16")])
def test_the_ragged_encoder_gives_the_padded_models_embeddings(backend, dtype):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval().requires_grad_(False)
    for parameter in bert.parameters():  # the initial weights are too small for attention or a bias to matter
        parameter += torch.randn_like(parameter) / 5
    module = nox.compile(embed.encoder(bert, 100, 4), backend=backend, dtype=dtype)

    sentences = [torch.randint(1, 50, (length,)) for length in (5, 70, 1, 17)]
    padded = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    hidden = bert(padded, attention_mask=padded > 0).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * (padded > 0)[..., None]).sum(1))
    assert_results(module(*nox.pack_sequences(sentences)), expected, atol=5e-3 if dtype else 1e-5)
