"""Tiny decoders of `transformers`, exported with `past_key_values`, generate the same tokens through nox."""

import numpy as np
import pytest
import torch

import nox
from bench import decoders

transformers = pytest.importorskip("transformers")  # `make gpu-check` collects this file on machines that lack it

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 0, "eos_token_id": None, "initializer_range": 0.4}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **TOKENS, n_positions=64),
    "grouped": lambda: transformers.LlamaConfig(**SIZES, **TOKENS, num_key_value_heads=2, intermediate_size=48),
}
DOMAIN = decoders.domain(batch=2, prompt=8, context=12)


@pytest.fixture(scope="module", params=CONFIGS)
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]()).eval()
    decoders.export(model, path := tmp_path_factory.mktemp("decoder") / "decoder.onnx")
    prompt = torch.randint(50, (2, 5))
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)
    assert len(tokens[:, 5:].unique()) > 3
    return model.config, path, prompt.numpy(), tokens[:, 5:].numpy()


@pytest.mark.parametrize("exported", ["gpt2"], indirect=True)
def test_the_past_may_be_plain_inputs(exported):
    config, path, prompt, expected = exported
    module = nox.compile(nox.load_onnx(path, domain=DOMAIN))
    empty = dict.fromkeys(decoders.state_of(config), torch.zeros(decoders.past_shape(config, 2, 0)))
    np.testing.assert_equal(decoders.greedy(lambda feeds: module.run(feeds).values(), prompt, 8, empty), expected)


def test_the_past_as_state_is_appended_in_place_until_it_is_full(exported):
    config, path, prompt, expected = exported
    module = nox.compile(nox.load_onnx(path, domain=DOMAIN, state=decoders.state_of(config)))
    np.testing.assert_equal(decoders.greedy(lambda feeds: module.run(feeds).values(), prompt, 8, {}), expected)

    assert {slot.growing_axis for slot in module.compiled.executable.state_slots} == {2}
    growing = [buffer for buffer in module.plan.buffers if "past_sequence_length" in buffer.dims]
    assert [buffer.name for buffer in growing[:4]] == list(module.state)
    assert all(buffer.max_bytes < growing[0].max_bytes for buffer in growing[4:])  # masks, and no copy of a cache

    before, one = dict(module.state), np.ones((2, 1), np.int64)
    with pytest.raises(nox.DomainError):
        module(one, np.ones((2, 13), np.int64), one * 12)
    torch.testing.assert_close(dict(module.state), before, rtol=0, atol=0)
