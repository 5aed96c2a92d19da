"""A model without weights, whose own `generate` reads the arguments and the settings, and whose decoding is nox's.

So each model keeps its defaults and its habits: Whisper's, for one, finds the language and goes through long audio.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMode
from transformers.modeling_outputs import Seq2SeqLMOutput

from nox.errors import DomainError, InputError, UnsupportedError
from nox.generation import loops
from nox.generation.decoding import ContextFull, Decoding, Limits, Memory
from nox.generation.settings import Settings
from nox.generation.team import Team
from nox.module.module import Module

_HANDLED = (
    "use_cache",
    "logits_to_keep",
    "attention_mask",
    "position_ids",
    "encoder_outputs",
    "decoder_attention_mask",
)


def cache_parameter(model: PreTrainedModel) -> str:
    """The name by which `forward` takes and returns its cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def drops_cache_after(model: Any, length: int) -> bool:
    """Whether the model's own `generate` computes its cache again for the token after `length`."""
    cache, name = DynamicCache(), cache_parameter(model)
    cache.update(*torch.zeros(2, 1, 1, length, 1), 0)
    prepared = model.prepare_inputs_for_generation(torch.zeros(1, length + 1, dtype=torch.int64), **{name: cache})
    return prepared.get(name) is None


class _Encoded(dict[str, torch.Tensor]):
    """The encoder's results. transformers repeats each for `num_return_sequences`."""


class Engine:
    """What takes the place of a model's encoder, its forward pass and its sampling loop."""

    def __init__(self, modules: Mapping[str, Module], limits: Limits) -> None:
        self._encoder, self._limits = modules.get("encoder"), limits
        self._decoding = Decoding(modules["decoder"], limits)
        self._last: tuple[dict[str, torch.Tensor], _Encoded] | None = None  # the encoder's inputs and results
        self._team = Team(modules["decoder"].ranks)
        self.random: torch.Generator | None = None

    def generating(self) -> contextlib.AbstractContextManager[None]:
        """For all of a call of `generate`."""
        return self._team.generating(self._forget)

    def _forget(self) -> None:
        self._last = None
        self._decoding.forget()

    def stand_in(self, kind: Any, config: Any) -> Any:
        def sample(_: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
            return self.sample(input_ids, **arguments)

        def validate(_: Any, mode: GenerationMode, *__: Any) -> None:
            if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
                way_out = "pass num_beams=1" if "beam" in mode.value else "leave out its settings"
                _refuse(f"does no {mode.value.replace('beam_sample', 'beam_search').replace('_', ' ')}", way_out)

        members = {
            "_sample": sample,
            "_get_deprecated_gen_repo": validate,  # the first to learn of the mode, before any code is fetched for it
            "_prepare_cache_for_generation": lambda *args, **kwargs: None,
            "device": torch.device("cpu"),
        }
        with torch.device("meta"):
            model = kind(config)
        model.__class__ = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
        name = model.main_input_name
        model.forward = functools.wraps(model.forward)(lambda *args, **inputs: self.forward(name, *args, **inputs))
        if self._encoder:
            model.get_encoder().forward = lambda **kwargs: self.encode(kwargs.get(name), kwargs.get("attention_mask"))
        return model.eval()

    def encode(self, source: torch.Tensor | None, mask: torch.Tensor | None) -> _Encoded:
        assert self._encoder is not None
        if source is None:
            _refuse("takes no inputs_embeds", "give the encoder's input")
        self._require_batch(len(source))
        inputs = {"source": source.to("cpu", torch.int64 if self._limits.source else torch.float32, copy=True)}
        if self._limits.source:
            self._require_length(source.shape[1], "input", self._limits.source)
            inputs["source_mask"] = torch.ones_like(inputs["source"]) if mask is None else mask.long().cpu().clone()
            if source.shape[1] == 1:  # models treat one token apart, which would double the compiled code
                inputs = {name: torch.nn.functional.pad(x, (0, 1)) for name, x in inputs.items()}
        if self._last is None or not all(torch.equal(x, self._last[0][name]) for name, x in inputs.items()):
            masks = {name: x for name, x in inputs.items() if name == "source_mask"}
            self._last = inputs, _Encoded(self._encoder(**inputs), **masks)
        return _Encoded(self._last[1])

    def forward(self, source_name: str, *args: Any, **inputs: Any) -> Seq2SeqLMOutput:
        """The logits at each position of a decoder's prompt, from which Whisper tells the language, and silence."""
        sequences = inputs.get("decoder_input_ids")
        if args or sequences is None or inputs.get("use_cache"):
            _refuse("cannot call the model from within a logits processor", "leave out guidance_scale")
        memory = self._memory(
            inputs.get("encoder_outputs") or self.encode(inputs[source_name], inputs.get("attention_mask"))
        )
        mask = torch.ones_like(sequences, dtype=torch.bool)
        steps = [self._decoding.logits(sequences[:, :n], mask[:, :n], memory) for n in range(1, sequences.shape[1] + 1)]
        return Seq2SeqLMOutput(logits=torch.stack(steps, 1))

    def sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        synced_gpus: bool = False,
        tokenizer: Any = None,
        **inputs: Any,
    ) -> Any:
        config = generation_config
        request = self._request(input_ids.cpu().long(), config, stopping_criteria, inputs)
        wanted = {"scores": config.output_scores, "logits": config.output_logits}
        kept: dict[str, Any] = {key: () for key in wanted if wanted[key] and config.return_dict_in_generate}
        settings = None if kept else Settings.of(logits_processor, stopping_criteria, bool(config.do_sample))
        if settings:
            steps = loops.compiled(self._decoding, request, settings, is_streamed=streamer is not None)
        else:
            steps = loops.stepwise(self._decoding, request, logits_processor, stopping_criteria, config.do_sample, kept)
        self._decoding.begin(int(request.mask.sum(1).max()))
        try:
            self._team.require_same_request(
                prompt=request.sequences.masked_fill(~request.mask, -1),
                max_length=request.max_length,
                pad=request.pad,
                settings=settings,
            )
            for tokens in steps:
                for step in tokens.unbind(1) if streamer is not None else ():
                    streamer.put(step)
            self._team.require_same_tokens(request.sequences.masked_fill(~request.mask, -1))
        except ContextFull:
            error = DomainError(
                f"the context of {self._limits.context} tokens is full, and the text has not ended; ask for fewer "
                "tokens, or compile with a larger context if the model has one. This error's `sequences` has the tokens"
            )
            vars(error)["sequences"] = request.sequences
            raise error from None
        finally:
            if streamer is not None:  # or a thread that reads it would wait for ever
                streamer.end()
        sequences = request.sequences.to(input_ids.device)
        if not config.return_dict_in_generate:
            return sequences
        return (GenerateEncoderDecoderOutput if self._encoder else GenerateDecoderOnlyOutput)(sequences, **kept)

    def _request(self, prompt: torch.Tensor, config: Any, criteria: Any, inputs: Mapping[str, Any]) -> loops.Request:
        if others := [name for name, x in inputs.items() if x is not None and x is not False and name not in _HANDLED]:
            _refuse(f"takes no {others[0]}", "give token ids and an attention mask")
        if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
            _refuse(
                "keeps no attention weights or hidden states", "leave out output_attentions and output_hidden_states"
            )
        self._require_batch(len(prompt))
        mask = inputs.get("decoder_attention_mask" if self._encoder else "attention_mask")
        mask = torch.ones_like(prompt, dtype=torch.bool) if mask is None else mask.cpu().bool()
        if mask.shape != prompt.shape or not mask.any(1).all():
            raise InputError(
                f"each prompt needs a token that its mask leaves in, and the mask the prompts' shape, "
                f"{list(prompt.shape)}; it has {list(mask.shape)}"
            )
        if self._encoder and not mask.all():
            _refuse(
                "takes no padding in the prompt of a decoder that follows an encoder", "pass one sequence at a time"
            )
        if not mask[:, -1].all():
            raise InputError("a prompt ends with padding, from which no text follows; pad with padding_side='left'")
        if self._limits.counts_padding and not self._limits.is_padded and (mask[:, :-1] > mask[:, 1:]).any():
            _refuse(
                "of this model takes padding between tokens only in a batch",
                "compile with batch=2, or pass an attention_mask of ones",
            )
        positions = inputs.get("position_ids")
        if positions is not None and ((positions.cpu() != mask.cumsum(1) - 1) & mask).any():
            _refuse("counts the positions itself", "leave out position_ids")
        self._require_length(
            prompt.shape[1] if self._limits.is_padded else int(mask[0].sum()), "prompt", self._limits.context
        )
        pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        memory = self._memory(inputs["encoder_outputs"]) if self._encoder else {}
        lengths = (each.max_length for each in criteria if hasattr(each, "max_length"))
        return loops.Request(prompt, mask, memory, min(lengths, default=2**62), pad, self.random, self._team)

    def _memory(self, encoded: Any) -> Memory:
        if not isinstance(encoded, _Encoded):
            _refuse("runs the encoder itself, and takes no encoder_outputs", "give the encoder's input")
        return encoded

    def _require_batch(self, rows: int) -> None:
        if not 1 <= rows <= self._limits.batch:
            raise DomainError(
                f"there are {rows} sequences, but the generator was compiled for 1 to {self._limits.batch}; "
                f"compile it with batch={max(rows, 1)}"
            )

    def _require_length(self, length: int, what: str, most: int) -> None:
        if length > most:
            raise DomainError(
                f"the {what} has {length} tokens, but the generator's context is {most}; "
                "shorten it, or compile with a larger context if the model has one"
            )


def _refuse(what: str, way_out: str) -> NoReturn:
    raise UnsupportedError(f"a nox generator {what}; {way_out}")
