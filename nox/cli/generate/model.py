"""MODEL: what can be known of it at once, and its generator, which may take a minute."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from typing import Any

import torch
from transformers import GenerationConfig

import nox.generation
from nox.artifact.folder import require_replaceable
from nox.cli.generate.output import note
from nox.cli.models import is_saved
from nox.errors import DeviceError, InputError, ModelError
from nox.generation import Generator, models
from nox.utils.devices import device_name

CONTEXT = 2048
_COMPILING = ("context", "quantize", "save")


class Model:
    def __init__(self, args: Namespace) -> None:
        self._args, self._saved, name = args, None, args.model
        self.notes: list[str] = []  # shown once no check can fail, so that an error stays one line
        if is_saved(name):
            if given := [f"--{option}" for option in _COMPILING if getattr(args, option) is not None]:
                raise InputError(
                    f"{name!r} is already compiled, so {', '.join(given)} cannot apply; give the original model"
                )
            self._saved = saved = nox.generation.load(name, args.device, args.threads)
            self.config, self.generation_config, self.context = saved.config, saved.generation_config, saved.context
            self.main_input_name, self.can_grow = saved.main_input_name, _can_grow(saved.config, saved.context)
            self.tokenizer, self.feature_extractor = saved.tokenizer, saved.feature_extractor
        else:
            check_compile_options(args)
            if args.save is not None:
                require_replaceable(args.save)
            kind, self.config = identify(name)
            self.generation_config, self.main_input_name = generation_config_of(name, self.config), kind.main_input_name
            self.context = min(args.context or CONTEXT, models.position_limit(self.config) or sys.maxsize)
            self.can_grow = _can_grow(self.config, self.context)
            companions = models.companions(name, self.main_input_name == "input_ids")
            self.tokenizer, self.feature_extractor = companions.get("tokenizer"), companions.get("feature_extractor")
        if self.tokenizer is None:
            raise ModelError(
                f"{name!r} has no tokenizer, so it cannot read or write text; "
                "save one in the model's folder with tokenizer.save_pretrained, before compiling"
            )

    def generator(self) -> Generator:
        """Compiles it and saves it as asked, unless it is a saved one."""
        args, start = self._args, time.perf_counter()
        for each in self.notes:
            note(each)
        if args.threads:
            torch.set_num_threads(args.threads)  # for the spectrogram and transformers' logits processors
        if args.seed is None:
            torch.seed()
        else:
            torch.manual_seed(args.seed)
        if self._saved:
            return self._saved
        if sys.stderr.isatty() and not args.save:
            note(f"compiling {args.model}; -o FOLDER would keep the result")
        with torch.random.fork_rng(devices=[]):  # so that a seed gives the same text once the generator is saved
            options = {"quantize": args.quantize, "device": args.device, "threads": args.threads}
            generator = nox.generation.compile(args.model, context=self.context, **options)
        if args.save:
            generator.save(args.save)
            note(f"compiled and saved {args.save} in {time.perf_counter() - start:.1f} s")
        return generator

    def or_more_context(self) -> str:
        """The second way out of a context that is too small, if there is one."""
        if not self.can_grow:
            return " (the model has no larger context)"
        return ", or compile the model again with a larger --context" if self._saved else ", or give a larger --context"


def _can_grow(config: Any, context: int) -> bool:
    return context < (models.position_limit(config) or sys.maxsize)


def identify(name: str) -> tuple[Any, Any]:
    is_path = name.startswith((".", "~", os.sep)) or name.endswith(os.sep) or name.count(os.sep) > 1 or not name
    if os.path.isfile(name) or (is_path and not os.path.exists(name)):
        found = "is a file" if os.path.exists(name) else "does not exist"
        raise ModelError(
            f"the model {name!r} {found}; give a name on Hugging Face, a folder from save_pretrained, "
            "or a saved generator"
        )
    return models.identify(name)


def generation_config_of(name: str, config: Any) -> Any:
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:  # older models keep these settings in config.json
        with models.reading(name):
            return GenerationConfig.from_model_config(config.get_config_dict(name)[0])


def check_compile_options(args: Namespace) -> None:
    from nox.quantisation.schemes import scheme_of

    if args.quantize is not None and scheme_of(args.quantize).activations == "static":
        raise InputError(f"--quantize {args.quantize} needs calibration; use int8, int4 or dynamic-int8")
    device = torch.device(device_name(args.device or "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"--device is {args.device}, but torch sees {torch.cuda.device_count()} GPUs; use another")
