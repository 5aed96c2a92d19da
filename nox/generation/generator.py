"""`Generator`: the compiled modules of a model, behind the model's own `generate`."""

from __future__ import annotations

import functools
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer, GenerationConfig

from nox.artifact import archive, parts
from nox.artifact.externals import import_path, imported
from nox.artifact.folder import blaming_manifest
from nox.compiler.targets import binary_type
from nox.errors import InputError, NoxError
from nox.generation.decoding import Limits
from nox.generation.stand_in import Engine
from nox.module.module import Module

_COMPANIONS: dict[str, Any] = {"tokenizer": AutoTokenizer, "feature_extractor": AutoFeatureExtractor}


class _Record(msgspec.Struct):
    limits: Limits
    model_class: str
    companions: list[str]


class Generator:
    """Made by `nox.generation.compile` and `nox.generation.load`. Calls from several threads take turns."""

    def __init__(
        self,
        modules: Mapping[str, Module],
        limits: Limits,
        model_class: type,
        config: Any,
        generation_config: GenerationConfig,
        companion: Callable[[str], Any],
    ) -> None:
        self.modules, self.config, self.generation_config = dict(modules), config, generation_config
        self.context, self.batch = limits.context, limits.batch
        self.main_input_name: str = model_class.main_input_name  # type: ignore[attr-defined]
        self._limits, self._model_class, self._companion = limits, model_class, companion
        self._engine, self._lock = Engine(modules, limits), threading.RLock()
        self._model = self._engine.stand_in(model_class, config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """None if the model came without one."""
        return self._companion("tokenizer")

    @functools.cached_property
    def feature_extractor(self) -> Any:
        """Turns audio into the encoder's input. None if the model came without one."""
        return self._companion("feature_extractor")

    def generate(
        self, inputs: Any = None, attention_mask: Any = None, *, seed: int | None = None, **settings: Any
    ) -> Any:
        """Takes and returns what the model's own `generate` does. Without `seed`, it draws from torch's generator.

        On a mesh, all ranks call it alike, and rank 0's draws count. Any of them may have a streamer.
        """
        with self._lock, self._engine.generating():
            settings |= {"attention_mask": attention_mask} if attention_mask is not None else {}
            for name in (self.main_input_name, "decoder_input_ids", "attention_mask", "decoder_attention_mask"):
                if settings.get(name) is not None:
                    settings[name] = _as_batch(name, settings[name])
            inputs = None if inputs is None else _as_batch(self.main_input_name, inputs)
            self._model.generation_config = self.generation_config
            self._engine.random = None if seed is None else torch.Generator().manual_seed(seed)
            try:
                return self._model.generate(inputs, **settings)
            except NoxError:
                raise
            except ValueError as error:
                raise InputError(str(error)) from error

    def warm_up(self) -> None:
        """On a GPU, builds the CUDA graphs for all lengths and settings now, and not when each is first needed."""
        for module in self.modules.values():
            module.warm_up()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for `nox.generation.load`, replacing an older one in one step. On a mesh, all call it."""
        companions = {name: part for name in _COMPANIONS if (part := getattr(self, name)) is not None}
        record = _Record(self._limits, import_path(self._model_class, "a generator's model class"), list(companions))
        with tempfile.TemporaryDirectory() as folder:
            for part in (self.config, *companions.values()):
                part.save_pretrained(folder)
            self.generation_config.to_json_file(Path(folder, "generation_config.json"))
            files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}
        contents = {name: module.contents for name, module in self.modules.items()}
        archive.save_together(path, contents, files, msgspec.to_builtins(record), self.modules["decoder"].ranks)

    def export_c(self, folder: str | os.PathLike[str], name: str = "model") -> Path:
        """Writes a C library that needs no Python. Its defaults are those of `generation_config`, as it is now."""
        from nox.generation.export.defaults import defaults_of
        from nox.generation.export.library import export

        defaults = defaults_of(self._model_class, self.config, self.generation_config, self.modules, self._limits)
        companions = [part for each in _COMPANIONS if (part := getattr(self, each)) is not None]
        return export(self.modules, self._limits, defaults, companions, folder, name)

    def __repr__(self) -> str:
        return f"<Generator of a {self._model_class.__name__}: context {self.context}, batch {self.batch}>"


def _as_batch(name: str, given: Any) -> torch.Tensor:
    """Takes lists and arrays too."""
    way_out = 'pass **generator.tokenizer(text, return_tensors="pt")' if "input_ids" in name else "give a batch"
    try:
        data = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is a {type(given).__name__} that makes no tensor ({error}); {way_out}") from None
    if "input_ids" in name and (data.ndim != 2 or data.is_floating_point()):
        raise InputError(f"{name} is {data.dtype}{list(data.shape)}, but must be integers [batch, length]; {way_out}")
    return data


def load(
    path: str | os.PathLike[str],
    device: Any = None,
    threads: int | None = None,
    rebuild: bool = False,
    mesh: Any = None,
) -> Generator:
    """Loads what `generator.save` wrote. It is code: load only one that you would also run as a program."""
    with parts.loading(mesh, device) as (ranks, device):
        read_by = functools.partial(parts.reading, ranks)
        contents, stored, folder = archive.load_together(path, binary_type, device, rebuild, read_by)
        modules = {name: Module(*each, threads, ranks=ranks) for name, each in contents.items()}
        return _generator(modules, stored, os.path.abspath(folder))


def _generator(modules: Mapping[str, Module], stored: Any, folder: str) -> Generator:
    with blaming_manifest():
        record = msgspec.convert(stored, _Record)
    kind = imported(record.model_class)
    config = kind.config_class.from_pretrained(folder) if kind.config_class else AutoConfig.from_pretrained(folder)

    def companion(name: str) -> Any:
        return _COMPANIONS[name].from_pretrained(folder) if name in record.companions else None

    return Generator(modules, record.limits, kind, config, GenerationConfig.from_pretrained(folder), companion)
