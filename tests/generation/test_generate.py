"""`generator.generate` takes and returns what the model's own does."""

import copy

import pytest
import torch
import transformers

import nox
import nox.generation
from nox.generation import compiling, loops
from tests.generation.support import VOCABULARY, assert_same, generator_of, prompt, tiny


@pytest.fixture
def generator():
    return generator_of("llama", 2)


class Collector:
    def __init__(self, fail_after=None):
        self.pieces, self.has_ended, self.fail_after = [], False, fail_after

    def put(self, tokens):
        self.pieces.append(tokens.tolist())
        if len(self.pieces) == self.fail_after:
            raise KeyboardInterrupt

    def end(self):
        self.has_ended = True


def greedy_tokens(count):
    return tiny("llama").generate(prompt(5), max_new_tokens=count)[0, 5:].tolist()


def test_compiled_settings_give_the_same_tokens(generator, monkeypatch):
    monkeypatch.setattr(loops, "stepwise", None)
    first, _, third, *_, last = greedy_tokens(8)
    for settings in (
        {"repetition_penalty": 1.8, "max_new_tokens": 30},
        {"suppress_tokens": [first, third], "max_new_tokens": 9},
        {"begin_suppress_tokens": [first, third], "max_new_tokens": 9},
        {"eos_token_id": [last, third], "max_new_tokens": 20},
        {"eos_token_id": [third, last], "min_new_tokens": 4, "max_new_tokens": 20},
        {"eos_token_id": first, "min_length": 8, "max_length": 14},
        {"do_sample": True, "top_k": 1, "max_new_tokens": 6},
        {"do_sample": True, "top_k": 0, "top_p": 1e-6, "max_new_tokens": 6},
        {"do_sample": True, "top_k": 0, "min_p": 1.0, "num_return_sequences": 2, "max_new_tokens": 6},
        {},
    ):
        assert_same("llama", generator, prompt(5), **settings)
    ids, mask = prompt(5, 2), torch.tensor([[1] * 5, [0, 0, 0, 1, 1]])
    assert_same("llama", generator, ids, attention_mask=mask, repetition_penalty=9.0, max_new_tokens=30)
    both = torch.cat([prompt(5), prompt(5, seed=1)])
    assert (assert_same("llama", generator, both, eos_token_id=third, max_new_tokens=9)[0, 8:] == 0).all()


def test_other_settings_go_through_the_logits_processors(generator):
    first, second, *_ = greedy_tokens(4)
    for settings in (
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[first, second]]},
        {"forced_eos_token_id": 5},
        {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids), 50]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] == second]},
    ):
        assert_same("llama", generator, prompt(5, 2), max_new_tokens=9, **settings)
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True, "suppress_tokens": [4]}
    found, expected = (each.generate(prompt(5), **settings) for each in (generator, tiny("llama")))
    torch.testing.assert_close(
        (found.sequences, found.scores), (expected.sequences, expected.scores), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0, "temperature": 1.7},
        {"top_k": 6, "temperature": 0.8},
        {"top_k": 0, "top_p": 0.6, "repetition_penalty": 3.0},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "temperature": 1.5},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_distribution(generator, settings):
    settings, ids, draws = {"do_sample": True, "max_new_tokens": 1, **settings}, prompt(9).repeat(2, 1), 1000
    scores = tiny("llama").generate(ids, return_dict_in_generate=True, output_scores=True, **settings).scores
    expected = scores[0][0].softmax(0) * draws
    tokens = torch.cat([generator.generate(ids, seed=seed, **settings)[:, -1] for seed in range(draws // 2)])
    counts = tokens.bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 1).all()
    assert counts[expected > 15].all() and (expected > 15).sum() > 2


def test_a_temperature_beyond_float32_is_greedy_or_uniform(generator):
    settings = {"do_sample": True, "max_new_tokens": 6, "seed": 0}
    assert generator.generate(prompt(5), temperature=1e-60, **settings)[0, 5:].tolist() == greedy_tokens(6)
    others = list(range(VOCABULARY - 2))
    tokens = generator.generate(prompt(5), temperature=1e60, top_k=0, suppress_tokens=others, **settings)
    assert set(tokens[0, 5:].tolist()) == {VOCABULARY - 2, VOCABULARY - 1}


def test_a_seed_repeats_the_tokens_with_a_streamer_and_without(generator):
    settings, streamer = {"do_sample": True, "max_new_tokens": 12, "min_new_tokens": 12}, Collector()
    tokens = generator.generate(prompt(4), seed=3, **settings).tolist()
    assert generator.generate(prompt(4), seed=3, streamer=streamer, **settings).tolist() == tokens
    assert streamer.pieces == [[tokens[0][:4]], *([token] for token in tokens[0][4:])] and streamer.has_ended
    assert generator.generate(prompt(4), seed=4, **settings).tolist() != tokens
    torch.manual_seed(3)
    assert generator.generate(prompt(4), **settings).tolist() == tokens


def test_an_interrupt_leaves_it_usable(generator, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        generator.generate(prompt(6), min_new_tokens=9, streamer=(streamer := Collector(fail_after=4)))
    assert streamer.has_ended
    module = generator.modules["decoder"]

    def interrupted_after_the_commit(*args, run=module._run):
        run(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "_run", interrupted_after_the_commit)
        generator.generate(torch.cat([prompt(6)[:, :3], prompt(8)], 1), max_new_tokens=9)
    assert_same("llama", generator, prompt(6), max_new_tokens=9)


def test_a_shared_prefix_is_not_computed_again_and_a_long_prompt_goes_in_chunks(monkeypatch):
    monkeypatch.setattr(compiling, "_CHUNK", 8)
    generator, chunks = nox.generation.compile(tiny("llama"), context=64), []
    module = generator.modules["decoder"]
    monkeypatch.setattr(module, "_run", lambda x, out, run=module._run: chunks.append(x[0].shape[1]) or run(x, out))
    said = assert_same("llama", generator, prompt(20), max_new_tokens=5)
    assert chunks == [8, 8, 3]
    for ids, computed in (
        (torch.cat([said, prompt(4)], 1), 4),
        (torch.cat([said[:, :9], prompt(3)], 1), 2),
        (said[:, :7], 0),
    ):
        chunks.clear()
        assert_same("llama", generator, ids, max_new_tokens=5)
        assert chunks == [computed]
    assert_same("llama", generator, prompt(10), max_new_tokens=5)  # which leaves one token after a chunk
    ids = torch.cat([torch.zeros(1, 3).long(), prompt(6)], 1)
    assert_same("llama", generator, ids, attention_mask=(ids != 0).long(), max_new_tokens=5)
    assert sum(each.name.endswith("0.keys") for each in module.plan.buffers) == 1


def test_a_full_context_is_an_error_that_keeps_the_tokens(generator):
    with pytest.raises(nox.DomainError, match="context of 40 tokens is full") as raised:
        generator.generate(prompt(30), max_new_tokens=20, min_new_tokens=20)
    expected = assert_same("llama", generator, prompt(30), max_new_tokens=11, min_new_tokens=11)
    assert raised.value.sequences.tolist() == expected.tolist()
    assert_same("llama", generator, prompt(5), max_new_tokens=10**6, eos_token_id=greedy_tokens(3)[-1])


@pytest.mark.parametrize(
    ("ids", "settings", "error", "message"),
    [
        (prompt(41), {}, nox.DomainError, "the prompt has 41 tokens, but the generator's context is 40"),
        (prompt(4, 3), {}, nox.DomainError, "batch=3"),
        (prompt(4), {"num_beams": 2}, nox.UnsupportedError, "no beam search; pass num_beams=1"),
        (prompt(4), {"num_beams": 2, "do_sample": True}, nox.UnsupportedError, "no beam search"),
        (prompt(4), {"penalty_alpha": 0.5, "top_k": 3}, nox.UnsupportedError, "no contrastive search"),
        (prompt(4), {"guidance_scale": 2.0}, nox.UnsupportedError, "guidance_scale"),
        (None, {"inputs_embeds": torch.zeros(1, 2, 32)}, nox.UnsupportedError, "takes no inputs_embeds"),
        (prompt(4), {"position_ids": torch.ones(1, 4).long()}, nox.UnsupportedError, "position_ids"),
        (prompt(4), {"attention_mask": torch.zeros(1, 4).long()}, nox.InputError, "mask"),
        (prompt(4), {"attention_mask": [[1, 1, 1, 0]]}, nox.InputError, "padding_side='left'"),
        (prompt(4) + 0.5, {}, nox.InputError, "must be integers"),
        (prompt(4)[0], {}, nox.InputError, "batch, length"),
        ("Hello", {}, nox.InputError, "generator.tokenizer"),
        (prompt(4), {"temprature": 1.0}, nox.InputError, "temprature"),
        (prompt(4) + VOCABULARY, {}, nox.InputError, "out of range"),
    ],
)
def test_bad_calls_are_refused_and_do_no_harm(generator, ids, settings, error, message):
    with pytest.raises(error, match=message):
        generator.generate(ids, max_new_tokens=3, **settings)
    assert_same("llama", generator, prompt(4), max_new_tokens=3)


def test_resetting_the_modules_state_does_no_harm(generator):
    for _ in range(2):
        assert_same("llama", generator, prompt(6), max_new_tokens=3)
        generator.modules["decoder"].reset_state()


def test_lists_and_arrays_are_taken(generator):
    for given in ({"inputs": prompt(5).tolist(), "attention_mask": [[1] * 5]}, {"input_ids": prompt(5).int().numpy()}):
        assert generator.generate(**given, max_new_tokens=3)[0, 5:].tolist() == greedy_tokens(3)


def test_padding_between_tokens_is_left_out_only_where_that_changes_nothing():
    settings = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 1]]), "max_new_tokens": 4}
    assert_same("llama, yarn", generator_of("llama, yarn", 1), prompt(7), **settings)
    assert_same("mistral", generator_of("mistral", 2), prompt(7), **settings)
    with pytest.raises(nox.UnsupportedError, match="compile with batch=2"):
        generator_of("mistral", 1, "reference").generate(prompt(7), **settings)


def test_a_model_that_is_traced_for_each_batch_size_takes_both():
    model = copy.deepcopy(tiny("gpt2"))
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.roll(int(logits.shape[0]), -1))
    generator = nox.generation.compile(model, context=8, batch=2, backend="reference")
    for ids in (prompt(4), prompt(4, 2)):
        assert generator.generate(ids, max_new_tokens=3).tolist() == model.generate(ids, max_new_tokens=3).tolist()


def test_later_changes_to_the_model_do_not_reach_the_generator():
    model = copy.deepcopy(tiny("gpt2"))
    generator = nox.generation.compile(model, context=8)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_same("gpt2", generator, prompt(4), max_new_tokens=3)


def test_an_encoder_refuses_embeddings():
    with pytest.raises(nox.UnsupportedError, match="takes no inputs_embeds"):
        generator_of("t5", 2).generate(inputs_embeds=torch.zeros(1, 2, 32))


def test_models_that_cannot_generate_are_refused(tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    for model in (transformers.BertModel(config), tmp_path / "bert", tiny("llama").model):
        with pytest.raises(nox.UnsupportedError, match="has no decoder"):
            nox.generation.compile(model)
    with pytest.raises(nox.ModelError, match=r"cannot load the model .*absent"):
        nox.generation.compile(tmp_path / "absent")
    with pytest.raises(nox.InputError, match="context is 0"):
        nox.generation.compile(tiny("llama"), context=0)


def test_a_16_bit_checkpoint_in_a_folder_computes_as_its_float32_form(tmp_path):
    narrow = copy.deepcopy(tiny("gpt2")).bfloat16()
    narrow.save_pretrained(tmp_path)
    generator = nox.generation.compile(tmp_path, context=999)
    assert (generator.context, generator.tokenizer) == (64, None)
    expected = narrow.float().generate(prompt(6), max_new_tokens=20)
    assert generator.generate(prompt(6), max_new_tokens=20).tolist() == expected.tolist()


@pytest.mark.parametrize("rounded_to", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_float32_weights_are_kept_in_16_bits_only_if_that_loses_nothing(rounded_to):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=128, n_embd=64, n_layer=1, n_head=2, n_positions=8, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).to(rounded_to).float().eval()
    generator = nox.generation.compile(model)
    settings = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    torch.testing.assert_close(*(each.generate(prompt(4), **settings).logits for each in (generator, model)))
    size_bytes = generator.modules["decoder"].plan.weight_bytes["cpu"]
    assert size_bytes == pytest.approx(model.num_parameters() * rounded_to.itemsize, rel=0.1)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_it_saves_and_loads_with_one_copy_of_the_weights(name, tmp_path):
    generator = generator_of(name, 2)
    for _ in range(2):
        generator.save(tmp_path / "saved")
    assert len(list(tmp_path.rglob("weights.safetensors"))) == 1
    loaded = nox.generation.load(tmp_path / "saved")
    assert_same(name, loaded, prompt(6, 2), max_new_tokens=8)
    assert len({id(each.compiled.executable.weights) for each in loaded.modules.values()}) == 1
    with pytest.raises(nox.ModelError, match=r"nox\.generation\.load"):
        nox.load(tmp_path / "saved")
    (tmp_path / "saved/config.json").write_text("{}")
    with pytest.raises(nox.ModelError, match=r"damaged: config\.json"):
        nox.generation.load(tmp_path / "saved")


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_quantised_generator_stays_close_and_has_a_16_bit_cache(scheme):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    generator = nox.generation.compile(model, context=32, quantize=scheme)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    (found,), (expected,) = (each.generate(prompt(20), **settings).logits for each in (generator, model))
    assert (found - expected).norm() < {"int8": 0.03, "int4": 0.2}[scheme] * expected.norm()
    module = generator.modules["decoder"]
    assert module.state["cache.0.keys"].dtype is torch.float16
    assert module.plan.weight_bytes["cpu"] < {"int8": 1.1, "int4": 0.7}[scheme] * model.num_parameters()
