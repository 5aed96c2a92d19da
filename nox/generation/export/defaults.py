"""Reads a generation config as the defaults and constants of an export, and refuses what C cannot do of it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from nox.errors import InputError, NoxError, UnsupportedError
from nox.generation.decoding import Limits
from nox.generation.stand_in import Engine
from nox.module.module import Module

_COUNTS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens", "top_k")
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty")
_TOKEN = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
_TOKENS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_IN_THE_PROMPT = (
    "language", "task", "lang_to_id", "task_to_id", "is_multilingual", "forced_decoder_ids", "no_timestamps_token_id",
)  # fmt: skip
_WITHOUT_EFFECT = (  # on the tokens, or they only tune something that is refused
    "transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config",
    "disable_compile", "prefill_chunk_size", "low_memory", "return_dict_in_generate", "renormalize_logits",
    "length_penalty", "early_stopping", "alignment_heads", "prev_sot_token_id", "max_initial_timestamp_index",
    "force_unique_generate_call",
)  # fmt: skip
_ACCEPTED = {"do_sample", *_COUNTS, *_NUMBERS, *_TOKEN, *_TOKENS, *_IN_THE_PROMPT, *_WITHOUT_EFFECT}
_NEUTRAL = GenerationConfig._get_default_generation_params() | {"guidance_scale": 1, "penalty_alpha": 0}


@dataclass(frozen=True)
class Defaults:
    settings: dict[str, Any]  # that a call can change; -1 stands for None
    end_tokens: list[int]
    min_length: int
    max_length: int | None  # without max_new_tokens. If it is None, the next two apply.
    usual_new_tokens: int
    most_positions: int | None
    suppressed: list[int]
    suppressed_first: list[int]
    forced_first: list[int]
    forced_last: list[int]
    prompt: tuple[int, ...] = ()  # of a decoder that follows an encoder
    languages: tuple[int, ...] = ()  # the tokens that the prompt's second may be
    is_bare: bool = False  # `generate` returns neither the prompt nor the end token


def require_exportable(kind: Any, config: GenerationConfig) -> None:
    """It needs no weights, so it can come before compiling."""
    is_whisper = kind.generate is WhisperGenerationMixin.generate
    if not is_whisper and kind.generate is not GenerationMixin.generate:
        raise UnsupportedError(f"a {kind.__name__} has a `generate` of its own, which an export cannot follow")
    given = {name: x for name, x in vars(config).items() if not name.startswith("_") and x is not None}
    read = given if is_whisper else vars(GenerationConfig())  # the usual `generate` reads no entry of a model's own
    asked = {name: x for name, x in given.items() if name in read and name not in _ACCEPTED}
    if refused := {name: x for name, x in asked.items() if x is not False and x != _NEUTRAL.get(name)}:
        listed = ", ".join(f"{name}={x!r:.40}" for name, x in refused.items())
        first = next(iter(refused))
        raise UnsupportedError(
            f"the generation config asks for {listed}, which an export cannot do; to go without, set each to None, "
            f"as in generator.generation_config.{first} = None, or noxc export --set {first}=null"
        )
    for name, x in given.items():
        if expected := _expected(name, x):
            raise InputError(f"the generation config has {name}={x!r:.40}, but that must be {expected}")


def _expected(name: str, x: Any) -> str | None:
    """What a setting should have been, if it is not that."""
    if name in _COUNTS and not (type(x) is int and 0 <= x < 2**62):
        return "a whole number that is not negative"
    if name in _NUMBERS and not (isinstance(x, int | float) and 0 <= x < math.inf):
        return "a finite number that is not negative"
    if name in _TOKEN and type(x) is not int:
        return "a token id"
    if name in _TOKENS and not all(type(each) is int for each in _listed(x)):
        return "a token id, or a list of them"
    return "True or False" if name == "do_sample" and not isinstance(x, bool) else None


def defaults_of(
    kind: Any, model_config: Any, config: GenerationConfig, modules: Mapping[str, Module], limits: Limits
) -> Defaults:
    require_exportable(kind, config)
    given = _NEUTRAL | {name: x for name, x in vars(config).items() if x is not None}
    settings = {
        **{name: given.get(name, -1) for name in ("max_new_tokens", "min_new_tokens")},
        **{name: given[name] for name in ("do_sample", "top_k")},
        **{name: float(given.get(name, 0)) for name in _NUMBERS},
    }
    defaults = Defaults(
        settings,
        end_tokens=_listed(config.eos_token_id),
        min_length=given["min_length"],
        max_length=config.max_length,
        usual_new_tokens=_NEUTRAL["max_length"],
        most_positions=getattr(model_config, "max_position_embeddings", None),
        suppressed=_listed(config.suppress_tokens),
        suppressed_first=_listed(config.begin_suppress_tokens),
        forced_first=_listed(config.forced_bos_token_id),
        forced_last=_listed(config.forced_eos_token_id),
    )
    if "encoder" not in modules:
        return replace(defaults, settings=settings | {"pad_token": given.get("pad_token_id", -1)})
    probe = _Probe(modules, limits)
    prompt, used = probe.start(kind, model_config, config)
    settings |= {"do_sample": bool(used.do_sample), "temperature": float(used.temperature)}
    languages = tuple(given.get("lang_to_id", {}).values())
    if len(prompt) > 1 and prompt[1] in languages:
        settings["language"] = -1 if probe.detects_language else prompt[1]
    return replace(
        defaults,
        settings=settings,
        max_length=used.max_length,
        prompt=prompt,
        languages=languages if "language" in settings else (),
        is_bare=kind.generate is WhisperGenerationMixin.generate,
    )


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]


class _Reached(Exception):
    """Ends the model's `generate` where decoding would start."""


class _Probe(Engine):
    """Lets the model's own `generate` make the decoder's prompt, and runs no module."""

    detects_language = False

    def start(self, kind: Any, model_config: Any, config: GenerationConfig) -> tuple[tuple[int, ...], Any]:
        """The prompt, and the config as decoding would get it."""
        assert self._encoder is not None
        source = self._encoder.compiled.executable.signature.inputs[0]
        shape = (1, 2) if self._limits.source else (1, *source.dims[1:])
        model = self.stand_in(kind, model_config)
        model.generation_config = copy.deepcopy(config)
        try:
            model.generate(torch.zeros(shape, dtype=source.dtype.torch))  # type: ignore[arg-type]
        except _Reached as reached:
            return reached.args[0], reached.args[1]
        except NoxError:
            raise
        except ValueError as error:
            raise InputError(str(error)) from error
        raise UnsupportedError(f"the `generate` of a {kind.__name__} decodes nothing, so it cannot be exported")

    def encode(self, source: torch.Tensor | None, mask: torch.Tensor | None) -> Any:
        return {}

    def forward(self, source_name: str, *args: Any, **inputs: Any) -> Seq2SeqLMOutput:
        self.detects_language = True
        logits: Any = torch.zeros(1, 1, self._decoding.vocabulary)
        return Seq2SeqLMOutput(logits=logits)

    def sample(self, input_ids: torch.Tensor, *_: Any, **arguments: Any) -> Any:
        raise _Reached(tuple(input_ids[0].tolist()), arguments["generation_config"])
