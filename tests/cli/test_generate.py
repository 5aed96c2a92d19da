"""`noxc generate`, on tiny random models, against `transformers`."""

import copy
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nox.cli import main

transformers = pytest.importorskip("transformers")  # `make gpu-check` collects this file on machines that lack them
soundfile = pytest.importorskip("soundfile")

import nox.generation  # noqa: E402
from nox.cli.generate import output, sound, speech  # noqa: E402
from tests.generation.support import VOCABULARY, tiny, word_tokenizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
RATE = 3200  # the tiny Whisper reads one second at a time
WHISPER = {
    "no_timestamps_token_id": 85, "is_multilingual": True, "lang_to_id": {"<|en|>": 81, "<|de|>": 82},
    "task_to_id": {"transcribe": 83, "translate": 84}, "begin_suppress_tokens": None, "max_length": 40,
    "_from_model_config": False,
}  # fmt: skip


def write_folder(path, name, template=None, **defaults):
    model = copy.deepcopy(tiny(name))
    vars(model.generation_config).update(defaults)
    model.save_pretrained(path)
    word_tokenizer(template).save_pretrained(path)


def noise(seconds, seed=0):
    loudness = np.random.default_rng(seed).uniform(0.01, 0.2, int(seconds * 20)).repeat(RATE // 20)
    return (np.random.default_rng(seed).normal(size=len(loudness)) * loudness).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("generate")
    write_folder(path / "llama", "llama", TEMPLATE, eos_token_id=None)
    write_folder(path / "t5", "t5", num_beams=4)
    write_folder(path / "whisper", "whisper", **WHISPER)
    transformers.WhisperFeatureExtractor(8, RATE, chunk_length=1).save_pretrained(path / "whisper")
    tiny("gpt2").save_pretrained(path / "bare")
    transformers.BertConfig().save_pretrained(path / "bert")
    (path / "empty.wav").touch()
    (path / "text.mp3").write_text("no sound")
    for name, samples in (("none", []), ("nan", [0.0, np.nan] * 99), ("short", noise(0.6)), ("long", noise(7.3))):
        soundfile.write(path / f"{name}.wav", np.array(samples), RATE, "FLOAT")
    return path


@pytest.fixture
def noxc(folder, monkeypatch, capsys):
    """A model whose name ends in .nox is compiled and saved when it is first named."""
    monkeypatch.chdir(folder)

    def run(line, status=0, stdin=b""):
        words = shlex.split(line)
        if words[1] in ("llama.nox", "whisper.nox") and not Path(words[1]).exists():
            assert not run(f"generate {Path(words[1]).stem} --context 40 -o {words[1]}").out
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)) if isinstance(stdin, bytes) else stdin)
        found, (out, err) = main(words), capsys.readouterr()
        assert found == status, out + err
        return SimpleNamespace(out=out, err=err, words=out.split())

    return run


class Terminal(io.StringIO):
    def isatty(self):
        return True


def words_of(tokens):
    return word_tokenizer().decode(tokens, skip_special_tokens=True).split()


def continuation(text, count, **settings):
    ids = word_tokenizer()(text, return_tensors="pt").input_ids
    return words_of(tiny("llama").generate(ids, max_new_tokens=count, eos_token_id=None, **settings)[0, ids.shape[1] :])


@pytest.mark.parametrize(
    ("options", "sent", "settings"),
    [
        ("", "user w10 w11 assistant", {}),
        ("--raw", "w10 w11", {}),
        ("--system w20", "system w20 user w10 w11 assistant", {}),
        ("--raw --repetition-penalty 0.2 --temperature 0 --top-k 5", "w10 w11", {"repetition_penalty": 0.2}),
    ],
)
def test_it_prints_the_answer_and_apart_from_it_the_speed(noxc, options, sent, settings):
    result = noxc(f"generate llama.nox 'w10 w11' --max-new-tokens 9 {options}")
    assert result.words == continuation(sent, 9, **settings) and result.out.count("\n") == 1
    speed = r"[\d.]+ tokens/s"
    assert re.fullmatch(f"prompt: {len(sent.split())} tokens, {speed}; decoding: 9 tokens, {speed}\n", result.err)


def test_a_seed_repeats_a_sample_and_each_option_narrows_it(noxc):
    def sample(options):
        return noxc(f"generate llama.nox w10 --raw --max-new-tokens 12 --temperature 3 {options}").words

    assert sample("--seed 1") == sample("--seed 1") != sample("--seed 2")
    assert sample("") != sample("")
    assert sample("--top-k 1") == sample("--top-p 0") == sample("--min-p 1") == continuation("w10", 12)


def test_a_prompt_comes_from_a_pipe_and_an_endless_answer_stops_at_half_the_context(noxc):
    result = noxc("generate llama.nox", stdin=b"\xef\xbb\xbfw10\r\nw11\r\n")
    assert result.words == continuation("user w10 w11 assistant", 20) and "stopped after 20 tokens" in result.err


def test_a_full_context_is_an_error_after_the_text_that_fits(noxc):
    result = noxc(f"generate llama.nox --raw '{'w10 ' * 35}'", 2)
    assert result.words == continuation("w10 " * 35, 6)
    assert re.fullmatch("noxc: error: the context of 40 tokens is full.*--context\n", result.err)


def test_a_chat_reuses_its_turns_and_survives_a_full_context(noxc):
    lines = ["w10", "", "w11 " * 31, "w12", "w13 " * 22, "/clear", "w10", "/exit", "w14"]
    result = noxc("generate llama.nox --max-new-tokens 5", stdin=Terminal("\n".join(lines)))
    first = continuation(said := "user w10 assistant", 5)
    second = continuation(said := f"{said} {' '.join(first)} user w12 assistant", 5)
    third = continuation(f"{said} {' '.join(second)} user {'w13 ' * 22} assistant", 1)
    assert [line.split() for line in result.out.splitlines()] == [first, second, third, first]
    assert "prompt: 4 tokens after 7 in the cache" in result.err
    assert len(re.findall("the context of 40 tokens is full.*The chat is kept", result.err)) == 2


def test_ctrl_c_stops_one_answer_and_keeps_the_chat(noxc, monkeypatch):
    calls = []

    def put(self, tokens, put=output.Printer.put):
        put(self, tokens)
        calls.append(tokens)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(output.Printer, "put", put)
    result = noxc("generate llama.nox --max-new-tokens 5", stdin=Terminal("w10\nw12\n"))
    first = continuation("user w10 assistant", 2)
    second = continuation(f"user w10 assistant {' '.join(first)} user w12 assistant", 5)
    assert [line.split() for line in result.out.splitlines()] == [first, second]


def test_a_translator_that_asks_for_beams_is_greedy_with_a_note(noxc):
    result = noxc("generate t5 'w10 w11 w12' --context 16 --max-new-tokens 6")
    assert result.words == words_of(tiny("t5").generate(torch.tensor([[10, 11, 12]]), max_new_tokens=6)[0]) != []
    assert re.fullmatch("noxc: the model asks for beam search .* greedily\nprompt: 3 tokens.*\n", result.err)


def transcript(samples, **settings):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("whisper")
    options = {"truncation": False, "padding": "longest"} if settings.get("return_timestamps") else {}
    features = transformers.AutoFeatureExtractor.from_pretrained("whisper")(samples, sampling_rate=RATE, **options)
    tokens = model.generate(torch.as_tensor(features.input_features), **settings)[0]
    return words_of(tokens[tokens <= WHISPER["no_timestamps_token_id"]])


@pytest.mark.parametrize(
    ("options", "settings"), [("", {}), ("--language German --task translate", {"language": "de", "task": "translate"})]
)
def test_a_short_sound_gives_the_text_of_transformers(noxc, options, settings):
    result = noxc(f"generate whisper.nox --audio short.wav --max-new-tokens 8 {options}")
    assert result.words == transcript(noise(0.6), max_new_tokens=8, **settings) != []
    assert re.fullmatch(r"audio: 0.6 s in .*tokens/s\n", result.err)


def test_a_long_sound_gives_the_text_of_the_models_own_windows_however_it_is_parted(noxc, monkeypatch):
    expected = transcript(noise(7.3), return_timestamps=True, language="en", max_new_tokens=12)
    line = "generate whisper.nox --audio long.wav --language en --max-new-tokens 12"
    assert noxc(line).words == expected and len(expected) > 10
    starts = []

    def generate(self, features, monitor_progress, **settings):
        """Moves on by 0.7 windows, as if a sentence had ended there."""
        for seek in range(0, features.shape[-1], 14):
            if monitor_progress:
                monitor_progress(torch.tensor([[seek, features.shape[-1]]]))
            starts.append(features[0, :4, seek + 2])  # earlier frames see the edge, and higher bins are empty

    monkeypatch.setattr(nox.generation.Generator, "generate", generate)
    for windows in (20, 2):
        monkeypatch.setattr(speech, "_WINDOWS_AT_ONCE", windows)
        noxc(line)
    torch.testing.assert_close(starts[11:22], starts[:11])


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("wav", 8000, 1), ("flac", 96000, 6), ("mp3", 44100, 2), ("ogg", 48000, 2)]
)
def test_sound_is_read_at_any_rate_and_channel_count(tmp_path, monkeypatch, kind, rate, channels):
    def tone(rate):
        return 0.3 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    monkeypatch.setattr(sound, "_BLOCK_FRAMES", 5000)
    gains = 2 * np.arange(1, channels + 1) / (channels + 1)
    soundfile.write(path := tmp_path / f"tone.{kind}", tone(rate)[:, None] * gains, rate)
    np.testing.assert_allclose(sound.read(str(path), 16000)[500:-500], tone(16000)[500:-500], atol=0.02)


MISTAKES = {
    f"llama --context 8 '{'w10 ' * 7}'": "has 9 tokens, but the context is 8; shorten it, or give a larger --context",
    f"llama '{'w10 ' * 70}'": "the context is 64; shorten it (the model has no larger context)",
    "llama": "the prompt is empty",
    "llama 'w1\udcff'": "the prompt is not UTF-8",
    "llama w10 --raw --system w11": "--raw leaves it out",
    "llama w10 --quantize int3": "unknown quantisation scheme",
    "llama w10 --quantize static-int8": "needs calibration",
    "llama w10 --device cuda:99": "--device is cuda:99",
    "llama w10 --repetition-penalty 0": "must be above 0",
    "llama w10 -o bert": "exists and is no nox artifact",
    "llama w10 -o long.wav/saved": "no writable folder",
    "llama --audio long.wav": "reads text, so --audio cannot apply",
    "t5 w10 --system w11": "'t5' has none",
    "./absent w10": "does not exist",
    "absent.nox w10": "does not exist",
    "long.wav w10": "is a file",
    "bert w10": "has no decoder",
    "bare w10": "has no tokenizer",
    "whisper": "--audio FILE",
    "whisper w10": "reads speech, so PROMPT cannot apply",
    "whisper --audio absent.wav": "No such file",
    "whisper --audio empty.wav": "cannot read the sound file",
    "whisper --audio text.mp3": "cannot read the sound file",
    "whisper --audio none.wav": "holds no samples",
    "whisper --audio nan.wav": "not finite",
    "whisper --audio long.wav --language french": "give one of de, en",
}


def test_a_mistake_gets_one_line_before_anything_is_compiled(noxc, monkeypatch):
    monkeypatch.setattr(nox.generation, "compile", None, raising=False)
    for line, message in MISTAKES.items():
        result = noxc(f"generate {line}", 2)
        assert message in result.err and result.err.count("\n") == 1 and not result.out, line
    assert "not UTF-8" in noxc("generate llama", 2, stdin="w10".encode("utf-16")).err


def test_a_saved_generator_says_what_it_is_and_takes_no_compile_options(noxc):
    assert "--context, --quantize cannot apply" in noxc("generate llama.nox w10 --context 9 --quantize int8", 2).err
    assert "run it with `noxc generate llama.nox`" in noxc("run llama.nox", 2).err
    assert re.search("a generator .*LlamaForCausalLM.*40 tokens.*runs on this", noxc("inspect llama.nox").out, re.S)
    facts = json.loads(noxc("inspect llama.nox --json").out)
    assert facts["modules"]["decoder"]["outputs"][-1]["shape"][-1] == VOCABULARY


@pytest.mark.slow
@pytest.mark.parametrize("package", ["transformers", "soxr"])
def test_a_missing_package_names_the_extra(folder, package):
    code = f"import sys; sys.modules[{package!r}] = None; from nox.cli import main; sys.exit(main(sys.argv[1:]))"
    line = [sys.executable, "-c", code, "generate", folder / "whisper", "--audio", folder / "long.wav"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 2 and re.fullmatch(
        rf"noxc: error: .*needs {package}.*\[generation\].*\n", result.stderr
    )
