"""A generator's export gives the tokens of the Python generator."""

import copy
import functools
import os
import signal
import subprocess

import numpy as np
import pytest
import torch
import transformers

import nox.generation
from tests.export.support import STRICT, make, python_side, run
from tests.faults.support import ctrl_c_works
from tests.generation.support import VOCABULARY, generator_of, prompt, tiny, word_tokenizer

QUICK = f"{STRICT} -O0"
SANITIZED = f"{QUICK} -fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


def configured(generator, **settings):
    other = copy.copy(generator)
    other.generation_config = copy.deepcopy(generator.generation_config)
    vars(other.generation_config).update(settings)
    return other


class Twins:
    def __init__(self, generator, folder, cflags=QUICK):
        self.generator, self.folder = generator, make(generator.export_c(folder), cflags=cflags)
        side = python_side(folder)
        self.model, self.error = side["Model"](), side["Error"]

    def agree(self, ids, **settings):
        """The Python file takes one step a call of the decoder, and the runner as many as it can."""
        theirs = {{"end_tokens": "eos_token_id"}.get(name, name): x for name, x in settings.items()}
        expected = self.generator.generate(ids, **theirs)
        assert self.model(ids, **settings)["sequences"].tolist() == expected.tolist()
        options = [f"--{name.replace('_', '-')} {','.join(map(str, np.ravel(x)))}" for name, x in settings.items()]
        words = [word for option in options if "do-sample" not in option for word in option.split(" ")]
        assert run_on(self.folder, ids, *words).tolist() == expected.tolist()
        return expected


def run_on(folder, ids, *options):
    np.save(folder / "in.npy", np.asarray(ids))
    run(folder / "model_run", folder / "weights.bin", folder / "out", folder / "in.npy", *options)
    return np.load(folder / "out/0.npy")


@pytest.fixture(scope="module")
def twins_of(tmp_path_factory):
    return functools.cache(lambda name, batch=1: Twins(generator_of(name, batch), tmp_path_factory.mktemp("export")))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "batch"), [("llama", 1), slow("phi3", 1), slow("llama, long rope", 3), slow("t5", 3)])
def test_turns_give_the_greedy_tokens(twins_of, name, batch):
    twins = twins_of(name, batch)
    for length in (1, 2, 3, 11, 12, 13, 7):
        first = twins.agree(prompt(length), max_new_tokens=6, min_new_tokens=6)
        twins.agree(torch.cat([first, prompt(1)], 1), max_new_tokens=4)
        twins.agree(torch.cat([first[:, :-3], prompt(4)], 1))


@pytest.mark.parametrize(("name", "batch"), [("llama", 1), slow("llama, long rope", 3), slow("t5", 3)])
def test_the_pad_token_is_treated_as_in_python(twins_of, name, batch):
    twins = twins_of(name, batch)
    for ids in ([0, 0, 5, 6, 7], [5, 0, 0, 6, 7], [5, 9, 0, 6, 7]):
        twins.agree(torch.tensor([ids]), repetition_penalty=1.5)
        twins.agree(torch.tensor([ids]), end_tokens=[0])


def test_a_seed_gives_the_tokens_that_it_gives_in_python(twins_of):
    twins = twins_of("llama")
    choices = [{"top_k": 0}, {"top_k": 5}, {"top_p": 0.8, "top_k": 0}, {"min_p": 0.1, "repetition_penalty": 1.3}]
    for seed, settings in enumerate(choices):
        twins.agree(prompt(4), do_sample=True, temperature=1.7, seed=seed + 2**40, max_new_tokens=30, **settings)
    draws = {tuple(twins.model(prompt(4), do_sample=True, temperature=9.0)["sequences"][0]) for _ in range(5)}
    assert len(draws) > 1


@pytest.mark.slow
def test_a_long_prompt_goes_in_chunks_and_a_long_sample_keeps_its_random_numbers(tmp_path):
    generator = nox.generation.compile(tiny("bloom"), context=1100, quantize="int8")
    generator.save(tmp_path / "saved")
    twins = Twins(nox.generation.load(tmp_path / "saved"), tmp_path / "export", STRICT)  # -O0 rounds otherwise
    for length in (513, 514, 1030):
        twins.agree(prompt(length), max_new_tokens=3)
    twins.agree(prompt(2), do_sample=True, temperature=3.0, seed=1, min_new_tokens=400, max_new_tokens=400)
    with pytest.raises(twins.error, match="padding between tokens"):
        twins.model([5, 0, 6])


def test_the_defaults_are_those_of_the_generation_config(tmp_path):
    plain = generator_of("llama").generate(prompt(1))[0].tolist()
    bans = {"suppress_tokens": [plain[3], 5000], "begin_suppress_tokens": list(range(3, 80)), "min_length": 9}
    forced = {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "eos_token_id": [2, *range(30, 60)]}
    generator = configured(generator_of("llama"), max_length=14, repetition_penalty=1.2, **bans, **forced)
    twins = Twins(generator, tmp_path)
    for length in (1, 2, 5, 12):
        twins.agree(prompt(length))
        twins.agree(prompt(length), min_new_tokens=2, max_new_tokens=9)
        twins.agree(prompt(length), end_tokens=[1])
    with pytest.raises(twins.error, match="max_length"):
        twins.model(prompt(14))


@pytest.mark.slow
def test_speech_finds_its_language_and_gives_the_text_alone(tmp_path):
    languages = {f"<|{code}|>": 80 + i for i, code in enumerate(["en", "de", "fr", "es", "it", "nl"])}
    special = {"lang_to_id": languages, "task_to_id": {"transcribe": 90}, "no_timestamps_token_id": VOCABULARY - 1}
    generator = configured(
        generator_of("whisper"), **special, is_multilingual=True, task="transcribe", max_length=20, eos_token_id=2
    )
    generator.generation_config.update(begin_suppress_tokens=[2, 11], suppress_tokens=[0], _from_model_config=False)
    twins = Twins(generator, tmp_path)
    for seed in range(3):
        sound = 3 * torch.randn(1, 8, 20, generator=torch.Generator().manual_seed(seed))
        text = twins.agree(sound)
        assert twins.agree(sound, end_tokens=int(text[0, -1])).shape[1] < text.shape[1]
        expected = generator.generate(sound, language="fr")
        assert twins.model(sound, language=82)["sequences"].tolist() == expected.tolist()
    with pytest.raises(twins.error, match="token of a language"):
        twins.model(sound, language=5)
    with pytest.raises(twins.error, match=r"must be floats \[1, 8, 20\]"):
        twins.model(sound[..., :10])
    with pytest.raises(nox.UnsupportedError, match="return_timestamps=True"):
        configured(generator, return_timestamps=True).export_c(tmp_path)


def test_a_callback_sees_each_token_and_can_stop(twins_of):
    twins, seen = twins_of("llama"), []
    whole = twins.agree(prompt(5), max_new_tokens=8, min_new_tokens=8)[0].tolist()
    found = twins.model(prompt(5), min_new_tokens=8, callback=lambda token: seen.append(token) or len(seen) == 3)
    assert (seen, found["sequences"][0].tolist()) == (whole[5:8], whole[:8])
    with pytest.raises(ZeroDivisionError):
        twins.model(prompt(5), callback=lambda token: 1 / 0)
    with ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        twins.model(prompt(5), callback=lambda token: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(twins.error, match="cannot call the model"):
        twins.model(prompt(5), callback=lambda token: twins.model([3]))
    twins.agree(prompt(5))


def test_a_full_context_and_bad_input_are_errors_that_do_no_harm(twins_of):
    twins, endless = twins_of("llama"), {"max_new_tokens": 99, "min_new_tokens": 99}
    with pytest.raises(nox.DomainError) as expected:
        twins.generator.generate(prompt(30), **endless)
    with pytest.raises(twins.error, match="context of 40 tokens is full") as found:
        twins.model(prompt(30), **endless)
    assert found.value.sequences.tolist() == expected.value.sequences.tolist()
    for ids, settings, message in [
        (prompt(41), {}, "1 to 40 tokens"),
        ([], {}, "1 to 40 tokens"),
        (prompt(3, rows=2), {}, "one sequence"),
        ([1.5], {}, "integers"),
        ([4, -1, 5], {}, "negative"),
        ([*prompt(30)[0, :9], VOCABULARY, 5], {}, "97"),
        ([4, 0], {}, "ends with padding"),
        ([4], {"max_new_tokens": 0}, "max_new_tokens"),
        ([4], {"top_k": 2**64}, "64 bits"),
        ([4], {"do_sample": True, "temperature": 0}, "temperature"),
        ([4], {"do_sample": True, "top_p": np.nan}, "top_p"),
        ([4], {"num_beams": 2}, "no setting 'num_beams'"),
    ]:
        with pytest.raises(twins.error, match=message):
            twins.model(ids, **settings)
    twins.agree(prompt(30), max_new_tokens=3)
    command = [twins.folder / x for x in ("model_run", "weights.bin", "out", "in.npy")]
    for options, message in [
        (["--top-k", "x"], "whole number"),
        (["--beams", "2"], "no option"),
        (["--seed"], "usage"),
    ]:
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"typical_p": 0.5}, {"stop_strings": ["a"]}]
)
def test_a_setting_that_c_lacks_is_refused_by_name(tmp_path, setting):
    with pytest.raises(nox.UnsupportedError, match=next(iter(setting))):
        configured(generator_of("llama"), **setting).export_c(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_tokenizer_is_copied_and_replaces_only_its_own(tmp_path):
    generator = configured(generator_of("llama"))
    generator.tokenizer = word_tokenizer()
    for _ in range(2):
        generator.export_c(tmp_path, "chat")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "chat_tokenizer")("w10").input_ids == [10]
    (tmp_path / "mine/chat_tokenizer").mkdir(parents=True)
    with pytest.raises(nox.InputError, match="would overwrite"):
        generator.export_c(tmp_path / "mine", "chat")


PROGRAM = r"""
#include "model.h"
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

static int count_to_three(int64_t, void *seen) { return ++*(int *)seen == 3; }

int main() {
    char *weights = (char *)aligned_alloc(MODEL_ALIGNMENT, MODEL_WEIGHT_BYTES);
    char *arena = (char *)aligned_alloc(MODEL_ALIGNMENT, MODEL_ARENA_BYTES);
    FILE *file = fopen("weights.bin", "rb");
    assert(fread(weights, 1, MODEL_WEIGHT_BYTES, file) == MODEL_WEIGHT_BYTES && !fclose(file));
    model_instance model;
    const int64_t ids[] = {5, 6, 7, 8};
    assert(model_init(&model, weights, MODEL_WEIGHT_BYTES, arena, MODEL_ARENA_BYTES - 1, 1) == MODEL_ERROR_ARENA);
    assert(model_init(&model, weights, 100, arena, MODEL_ARENA_BYTES, 1) == MODEL_ERROR_WEIGHTS);
    assert(model_generate(&model, ids, 4, NULL, NULL, NULL) == MODEL_ERROR_ARGUMENT);
    assert(!model_init(&model, weights, MODEL_WEIGHT_BYTES, arena, MODEL_ARENA_BYTES, 1));
    model_settings settings = model_defaults();
    settings.end_token_count = 0, settings.max_new_tokens = INT64_MAX, settings.pad_token = -1;
    int seen = 0;
    size_t count;
    assert(!model_generate(&model, ids, 4, &settings, count_to_three, &seen));
    const int64_t *tokens = model_tokens(&model, &count);
    assert(count == 7 && model.cached_rows == 6);
    settings.do_sample = true;
    assert(model_generate(&model, tokens, count, &settings, NULL, NULL) == MODEL_ERROR_CONTEXT);
    tokens = model_tokens(&model, &count);
    for (size_t i = 0; i < count; i++) printf("%d ", (int)tokens[i]);
    free(weights), free(arena);
}
"""


def test_a_cpp_program_is_clean_under_the_sanitizers(tmp_path):
    generator = generator_of("llama")
    make(generator.export_c(tmp_path), "libmodel.a", cflags=SANITIZED)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    run("c++", *SANITIZED.split(), "main.cpp", "libmodel.a", "-o", "main", cwd=tmp_path)
    first = generator.generate([[5, 6, 7, 8]], max_new_tokens=3, eos_token_id=None)
    expected = generator.generate(
        first, torch.ones_like(first), do_sample=True, seed=0, max_new_tokens=34, eos_token_id=None
    )
    assert list(map(int, run("./main", cwd=tmp_path).split())) == expected[0].tolist()
