"""The graph of examples/generate.py, on a tiny GPT-2 with random weights, against `transformers`."""

import importlib

import pytest
import torch

import nox

transformers = pytest.importorskip("transformers")  # `make gpu-check` collects this file on machines that lack it
generation_graph = importlib.import_module("examples.generate").generation_graph

CONTEXT = 24


def tiny(**settings):
    sizes = {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT}
    tokens = {"bos_token_id": None, "eos_token_id": None, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | tokens | settings)).eval()
    for name, parameter in model.named_parameters():  # biases start at zero, which would hide their misuse
        parameter.data += torch.randn_like(parameter) * 0.1 * ("ln_" in name or "bias" in name)
    return model


def expected(model, prompt, count):
    options = {"attention_mask": torch.ones_like(prompt[None]), "max_new_tokens": count, "do_sample": False}
    return model.generate(prompt[None], **options, pad_token_id=0)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def greedy():
    return (model := tiny()), nox.compile(generation_graph(model))


@pytest.mark.parametrize(("length", "count"), [(1, 1), (1, CONTEXT), (7, 12), (CONTEXT, 1)])
def test_greedy_tokens_are_those_of_transformers(greedy, length, count):
    (model, module), prompt = greedy, torch.randint(96, (length,))
    assert module(prompt, count)["tokens"].tolist() == expected(model, prompt, count)
    assert module(prompt, 0)["tokens"].tolist() == []


def test_a_full_context_is_an_error_that_the_module_survives(greedy):
    (model, module), prompt = greedy, torch.randint(96, (20,))
    with pytest.raises(nox.DomainError, match=f"decode: .* reaches {CONTEXT + 1}, past its bound of {CONTEXT}"):
        module(prompt, 6)
    assert module(prompt, 5)["tokens"].tolist() == expected(model, prompt, 5)


def test_the_prompt_and_the_loop_share_their_weights_and_the_layers_their_kernels(greedy):
    model, module = greedy
    once = sum(each.nbytes for each in model.parameters()) + model.lm_head.weight.nbytes  # the head is packed apart
    assert module.plan.weight_bytes["cpu"] < 1.1 * once
    assert sum(kernel.name.startswith("attention") for kernel in module.kernels) == 2  # the prompt's, and a token's


@pytest.mark.parametrize(("backend", "place"), [("c", 3), ("reference", 0), ("triton", 2)])
def test_generation_stops_at_the_end_token(backend, place):
    settings = {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "tie_word_embeddings": False}
    prompt = torch.tensor([5, 17, 60])
    model = tiny(**settings, eos_token_id=expected(tiny(**settings), prompt, 4)[place])
    tokens = nox.compile(generation_graph(model), backend=backend)(prompt, 10)["tokens"].tolist()
    assert tokens == expected(model, prompt, 10) and len(tokens) == place + 1


def test_samples_follow_the_top_k_distribution_and_repeat_with_the_seed():
    model, prompt = tiny(), torch.tensor([5, 17, 60])
    module = nox.compile(generation_graph(model, top_k=4, temperature=0.7, seed=3))
    first = module(prompt, 12)["tokens"]
    draws = torch.cat([module(prompt, 1)["tokens"] for _ in range(3000)])
    logits = model(torch.cat([prompt, first])[None]).logits[0, len(prompt) - 1 : -1].detach()
    best, candidates = logits.topk(4)
    assert (candidates == first[:, None]).any(1).all() and not torch.equal(candidates[:, 0], first)
    shares = (draws[:, None] == candidates[0]).float().mean(0)
    torch.testing.assert_close(shares, (best[0] / 0.7).softmax(0), atol=0.03, rtol=0)
    module.reset_state()
    assert torch.equal(module(prompt, 12)["tokens"], first)
    other = nox.compile(generation_graph(model, top_k=4, temperature=0.7, seed=4), backend="reference")
    assert not torch.equal(other(prompt, 12)["tokens"], first)
