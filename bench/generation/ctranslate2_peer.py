"""Runs a model in CTranslate2, in a process of its own that has no torch.

It chooses its matmul library once in a process. Also, OpenMP's threads stop spinning when a process has more of them
than cores, so a second model in the same process would slow it down.
"""

import contextlib
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

LIBRARIES = {"oneDNN": "0", "MKL": "1"}  # values of CT2_USE_MKL

_answer: Callable[[], list[list[int]]]


def convert(checkpoint: Path, path: Path) -> None:
    """To float32. It quantises the weights as it loads them."""
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(checkpoint)).convert(str(path))


@contextlib.contextmanager
def started(
    path: Path, scheme: str, library: str, threads: int, sources: Sequence[np.ndarray], count: int
) -> Iterator[Callable[[], list[list[int]]]]:
    """Gives a call that generates `count` greedy tokens for each source in turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_open, path, scheme, library, threads, sources, count).result()
        yield lambda: pool.submit(_call).result()


def _open(path: Path, scheme: str, library: str, threads: int, sources: Sequence[np.ndarray], count: int) -> None:
    global _answer
    os.environ["CT2_USE_MKL"] = LIBRARIES[library]
    import ctranslate2

    is_speech = sources[0].dtype.kind == "f"
    words = json.loads((path / ("vocabulary.json" if is_speech else "shared_vocabulary.json")).read_text("utf-8"))
    ids = {word: index for index, word in enumerate(words)}
    kind = ctranslate2.models.Whisper if is_speech else ctranslate2.Translator
    runner = kind(str(path), compute_type=scheme, intra_threads=threads)
    if is_speech:
        calls = [partial(_transcribe, runner, ctranslate2.StorageView.from_array(x), count, ids) for x in sources]
    else:
        calls = [partial(_translate, runner, [words[i] for i in x[0]], count, ids) for x in sources]
    _answer = lambda: [call() for call in calls]  # noqa: E731


def _call() -> list[list[int]]:
    return _answer()


def _translate(runner: Any, words: list[str], count: int, ids: dict[str, int]) -> list[int]:
    (result,) = runner.translate_batch([words], beam_size=1, min_decoding_length=count, max_decoding_length=count)
    return [ids[word] for word in result.hypotheses[0]]


def _transcribe(runner: Any, features: Any, count: int, ids: dict[str, int]) -> list[int]:
    prompt = [ids[f"<|{word}|>"] for word in ("startoftranscript", "en", "transcribe", "notimestamps")]
    # It generates half of `max_length`. -1 stands for the tokens that the model's configuration suppresses.
    settings = {
        "beam_size": 1,
        "max_length": 2 * max(count, len(prompt)),
        "suppress_tokens": [-1, ids["<|endoftext|>"]],
    }
    return runner.generate(features, [prompt], **settings)[0].sequences_ids[0]
