"""Any architecture gives the greedy tokens that transformers gives."""

import pytest
import torch

from tests.generation.support import DECODERS, assert_same, generator_of, prompt


def padded(length, rows):
    ids = prompt(length, rows)
    mask = torch.ones_like(ids)
    mask[1:, : length // 2] = 0
    return ids * mask, mask


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_greedy_tokens(name):
    batch = 1 if "rope" in name or name == "phi3" else 2
    generator = generator_of(name, batch)
    for length, rows in ((7, batch), (1, 1), (2, batch), (16, batch), (7, 1)):
        ids, mask = padded(length, rows)
        assert_same(name, generator, ids, attention_mask=mask, max_new_tokens=12)
    assert not generator.modules["decoder"].library_calls


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_translator_gives_the_greedy_tokens(name):
    for length, rows in ((7, 2), (1, 1), (16, 2)):
        ids, mask = padded(length, rows)
        assert_same(name, generator_of(name, 2), ids, attention_mask=mask, max_new_tokens=12)
    assert_same(name, generator_of(name, 2), prompt(5), decoder_input_ids=prompt(4), max_new_tokens=5)


def test_whisper_gives_the_greedy_tokens_and_runs_its_encoder_once(monkeypatch):
    generator, runs = generator_of("whisper", 2), []
    encoder = generator.modules["encoder"]
    monkeypatch.setattr(encoder, "_run", lambda *args, run=encoder._run: runs.append(1) or run(*args))
    for rows in (2, 1):
        features = torch.randn(rows, 8, 20, generator=torch.Generator().manual_seed(rows))
        assert_same("whisper", generator, features, max_new_tokens=9)
    assert len(runs) == 2
    assert encoder.compiled.executable.weights is generator.modules["decoder"].compiled.executable.weights


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_only_the_cache_grows_with_the_context(name):
    buffers = generator_of(name, 2).modules["decoder"].plan.buffers
    assert [each.name for each in buffers if "length" in each.dims and not each.name.startswith("cache.")] == []
