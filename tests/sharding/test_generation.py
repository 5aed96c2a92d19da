"""A generator on several ranks gives one process's tokens, from its own part of the weights and of the cache."""

import functools
import types

import pytest
import torch

import nox
from tests.sharding.team import on_ranks

transformers = pytest.importorskip("transformers")
compiling = pytest.importorskip("nox.generation.compiling")
support = pytest.importorskip("tests.generation.support")
VOCABULARY, prompt = support.VOCABULARY, support.prompt

_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
_SIZES = {
    "llama": _LLAMA | {"num_key_value_heads": 4, "tie_word_embeddings": True, "initializer_range": 0.2},
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 64, "initializer_range": 0.2},
    "t5": {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
_CONTEXT = 40


@functools.cache
def model_of(name):
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return kind.from_config(transformers.AutoConfig.for_model(name, **common, **_SIZES[name])).eval()


def padded():
    mask = torch.arange(7) >= torch.tensor([[0], [3], [6]])
    return prompt(7, 3) * mask, mask.long()


def draw_alike(mesh, generator):
    """The tokens of calls in which the ranks differ in all that they may."""
    rank, ids, found = mesh.get_rank(), prompt(5), []
    streamed = []
    streamer = types.SimpleNamespace(put=streamed.append, end=lambda: None)
    for settings in ({}, {"streamer": streamer if rank == 1 else None}, {"no_repeat_ngram_size": 2}):
        torch.manual_seed(rank)
        found.append(generator.generate(ids, do_sample=True, min_new_tokens=6, max_new_tokens=6, **settings).tolist())
    assert found[0] == found[1]
    assert len(streamed) == (7 if rank == 1 else 0)
    torch.manual_seed(0)
    expected = model_of("llama").generate(ids, do_sample=True, min_new_tokens=6, max_new_tokens=6, **settings)
    assert found[2] == expected.tolist()

    def by_own_clock(sequences, scores):
        return torch.tensor([sequences.shape[1] >= 8 - rank])

    assert generator.generate(ids, stopping_criteria=[by_own_clock], min_new_tokens=6, max_new_tokens=6).shape == (1, 8)
    return found


def fail_together(mesh, generator):
    rank, ids = mesh.get_rank(), prompt(6)
    expected = model_of("llama").generate(ids, max_new_tokens=4).tolist()

    def put(tokens):
        if rank == 1 and tokens.ndim == 1:
            raise nox.errors.InputError("the client has gone")

    for given, settings, message in [
        (prompt(6, seed=rank), {}, "same inputs and settings: rank 0 has prompt"),
        (ids, {"eos_token_id": 5 + rank}, "same inputs and settings: rank 0 has settings"),
        ("text" if rank else ids, {}, "makes no tensor"),
        (ids, {"streamer": types.SimpleNamespace(put=put, end=lambda: None)}, "the client has gone"),
    ]:
        with pytest.raises(nox.errors.InputError, match=message):
            generator.generate(given, max_new_tokens=4, **settings)
        assert generator.generate(ids, max_new_tokens=4).tolist() == expected


def run_llama(mesh):
    model = model_of("llama")
    with pytest.raises(nox.errors.InputError, match="context is 0"):
        nox.generation.compile(model, context=mesh.get_rank(), mesh=mesh)
    generator = nox.generation.compile(model, context=_CONTEXT, batch=3, mesh=mesh, threads=1)
    for arguments in (padded(), (prompt(1), None), (prompt(9), None)):
        settings = {"attention_mask": arguments[1], "max_new_tokens": 8}
        assert (
            generator.generate(arguments[0], **settings).tolist() == model.generate(arguments[0], **settings).tolist()
        )
    fail_together(mesh, generator)
    executable = generator.modules["decoder"].compiled.executable
    assert all(slot.growing_axis is not None for slot in executable.state_slots)
    return draw_alike(mesh, generator)


def test_ranks_generate_one_text_and_fail_together():
    first, second = on_ranks(2, run_llama)
    assert first == second


@functools.cache
def decoder_of(name, quantize):
    cache = torch.float16 if quantize else torch.float32
    graph = compiling._graphs(model_of(name), _CONTEXT, 1, bool(quantize), True, cache)[1]["decoder"]
    return nox.quantize(graph, quantize, activations="int8") if quantize else graph


@pytest.mark.parametrize(("name", "quantize"), [("llama", "int4"), ("gpt2", None)])
def test_a_rank_has_half_of_the_layers_and_of_the_cache(name, quantize):
    graph = decoder_of(name, quantize)
    whole, half = nox.plan(graph), nox.plan(graph, mesh=2)
    assert half.weight_bytes["cpu"] < 0.56 * whole.weight_bytes["cpu"]
    assert {(x.kind, x.axis) for x in half.splits if x.role == "state"} == {("split", 1)}
    of_hidden_states = [x for x in half.collectives if x.is_in_loop and x.max_bytes == 128 * 4]
    assert [x.kind for x in of_hidden_states if x.tensors[0].startswith(("linear", "addmm"))] == ["all_reduce"] * 4


def test_a_pin_goes_to_the_graphs_that_have_its_tensor():
    graphs = {"decoder": decoder_of("gpt2", None)}
    pins = {"transformer.h.0.mlp.c_fc.weight": None, "cache.0.keys": 1}
    plan = nox.plan(graphs["decoder"], mesh=2, shard=compiling._by_graph(pins, graphs)["decoder"])
    assert [x.kind for x in plan.splits if x.name in pins] == ["split", "whole"]
    with pytest.raises(nox.errors.UnknownNameError, match=r"cache\.0\.keys"):
        compiling._by_graph({"cache.0.key": 1}, graphs)
