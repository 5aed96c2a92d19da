"""Graphs with the shapes of BERT-base and Llama-3.2-1B. Two layers of random weights give the counts of any number."""

from unittest import mock

import torch

import nox
import nox.generation
from bench.model import Point
from nox.generation import compiling

CONTEXT = 4096
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": CONTEXT,
}


def bert(**sizes: int) -> nox.Graph:
    import transformers

    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "seq"))
    domain = {"batch": (1, 32), "seq": (1, 512)}
    return nox.from_torch(model, shapes=shapes, dtypes=dict.fromkeys(shapes, "int64"), domain=domain)


def llama(quantize: str | None = None, **sizes: int) -> nox.Graph:
    """The graph that `nox.generation.compile` would compile in float16."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=2, **_LLAMA | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    with mock.patch.multiple(
        compiling, compile_together=lambda graphs, **_: graphs, Generator=lambda graphs, *_: graphs["decoder"]
    ):
        return nox.generation.compile(model, context=CONTEXT, quantize=quantize, activations="float", dtype="float16")


def decoding_at(tokens: int) -> Point:
    """The call that generates one token, whose attention has so many keys."""
    return {"chunk": 0, "length": tokens - 1, "count": 1}
