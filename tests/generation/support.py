"""Tiny random models of `transformers`."""

import functools

import tokenizers
import torch
import transformers

import nox.generation

VOCABULARY = 97
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.3,
}  # fmt: skip
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_LONG = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 8.0, 9.0], "rope_type": "longrope"}
_LONG |= {"original_max_position_embeddings": 12, "factor": 64 / 12, "rope_theta": 100.0}
_PAIR = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.5, "decoder_start_token_id": 1,
}  # fmt: skip

DECODERS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "mistral": _LLAMA | {"sliding_window": 5},
    "gemma2": _LLAMA | _WINDOWS | {"attn_implementation": "eager"},
    "gemma3_text": _LLAMA | _WINDOWS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "initializer_range": 0.3},
    "gpt_neox": _LLAMA,
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.3},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "phi3": _LLAMA | {"rope_parameters": _LONG, "original_max_position_embeddings": 12},
    "llama, long rope": _LLAMA | {"rope_parameters": _LONG},
    "llama, dynamic rope": _LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    "llama, yarn": _LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}},
}
PAIRS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": _PAIR | {"max_position_embeddings": 64},
    "whisper": _PAIR | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 40},
}
_CLASSES = {"whisper": "SpeechSeq2Seq", "t5": "Seq2SeqLM", "bart": "Seq2SeqLM"}


@functools.cache
def tiny(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.partition(",")[0], **_COMMON, **(DECODERS | PAIRS)[name])
    return getattr(transformers, f"AutoModelFor{_CLASSES.get(name, 'CausalLM')}").from_config(config).eval()


@functools.cache
def generator_of(name, batch=1, backend="c"):
    return nox.generation.compile(tiny(name), context=40, batch=batch, backend=backend)


def word_tokenizer(chat_template=None):
    """The token 10 is the word "w10"."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), "?", "system", "user", "assistant", *(f"w{i}" for i in range(7, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def prompt(length, rows=1, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed + length))


def assert_same(name, generator, *args, **settings):
    expected = tiny(name).generate(*args, **settings)
    assert generator.generate(*args, **settings).tolist() == expected.tolist()
    return expected
