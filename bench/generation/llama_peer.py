"""Converts a Llama model to GGUF, and drives llama.cpp through its C interface."""

import ctypes
import logging
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as C
import numpy as np
import torch

from bench.check import CheckError
from bench.generation import models
from bench.sources import store

_CONTEXT, _BATCH = 2048, 512  # those of a nox generator

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
C.llama_backend_init()


def build() -> str:
    """The version and the build's features. A build that leaves the processor's vectors unused is no fair peer."""
    features = C.llama_print_system_info().decode()
    vectors = {"AVX2": ["AVX2"], "AVX512": ["AVX2", "AVX512"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    if missing := [name for name in (*vectors, "REPACK") if f" {name} = 1" not in features]:
        raise CheckError(f"llama.cpp was built without {' and '.join(missing)}; build llama-cpp-python on this machine")
    return f"llama-cpp-python {C.__version__}, {features}"


def file(model: str, kind: str) -> Path:
    """`kind` is F16, or one of llama.cpp's quantised types."""
    write = partial(_write, model) if kind == "F16" else partial(_quantise, file(model, "F16"), kind)
    return store(f"{model}.{kind}.gguf", write)


def _write(model: str, path: Path) -> None:
    """With no tokenizer, since both runtimes are given token ids."""
    network = models.eager(model)
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in network.named_parameters():  # a tied table comes once
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring elements.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), (weight.half() if weight.ndim > 1 else weight).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantise(source: Path, kind: str, path: Path) -> None:
    parameters = C.llama_model_quantize_default_params()
    parameters.ftype = getattr(C, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if C.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(parameters)):
        raise CheckError(f"llama.cpp could not quantise {source} to {kind}")


class Llama:
    """Its cache is float16. Like a nox generator, it keeps the rows that a prompt shares with the last sequence."""

    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        if not (model := C.llama_model_load_from_file(bytes(path), C.llama_model_default_params())):
            raise CheckError(f"llama.cpp could not load {path}")
        settings = C.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = _CONTEXT, _BATCH, _BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.no_perf = int(flash_attention), True
        if not (context := C.llama_init_from_model(model, settings)):
            raise CheckError(f"llama.cpp could not make a context for {path}")
        self._context, self._batch = context, C.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, _free, model, context, self._batch)
        self.weight_bytes = C.llama_model_size(model)
        self._vocabulary = C.llama_vocab_n_tokens(C.llama_model_get_vocab(model))
        self._cached: list[int] = []

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        self._keep(models.common_start(self._cached, prompt[:-1]))
        while len(prompt) - len(self._cached) > _BATCH:
            self._decode(prompt[len(self._cached) :][:_BATCH], 1)
        tokens = [int(self._decode(prompt[len(self._cached) :], 1).argmax())]
        while len(tokens) < count:
            tokens.append(int(self._decode(tokens[-1:], 1).argmax()))
        return tokens

    def logits(self, window: Sequence[int], start: int) -> torch.Tensor:
        """Those that predict each token from `start` on. One pass gives them all, as in llama.cpp's own tool."""
        self._keep(0)
        return torch.tensor(self._decode(window[:-1], len(window) - start))

    def _keep(self, length: int) -> None:
        if not C.llama_memory_seq_rm(C.llama_get_memory(self._context), 0, length, -1):
            raise CheckError("llama.cpp could not shorten its cache")
        del self._cached[length:]

    def _decode(self, tokens: Sequence[int], outputs: int) -> np.ndarray:
        """A view of the logits after each of the last `outputs` tokens."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, len(self._cached) + i, i >= len(tokens) - outputs
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := C.llama_decode(self._context, batch):
            raise CheckError(f"llama_decode returned {status}")
        self._cached += tokens
        return np.ctypeslib.as_array(C.llama_get_logits(self._context), (outputs, self._vocabulary))


def _free(model: Any, context: Any, batch: Any) -> None:
    C.llama_batch_free(batch)
    C.llama_free(context)
    C.llama_model_free(model)
