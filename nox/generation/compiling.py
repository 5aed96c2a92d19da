"""`nox.generation.compile`."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping
from typing import Any

import torch

from nox.compiler.compile import compile_together
from nox.compiler.mesh import Mesh, weights_by_name
from nox.errors import InputError, UnknownNameError
from nox.generation import models, stand_in
from nox.generation.decoding import Limits
from nox.generation.generator import Generator
from nox.generation.graphs import Blueprint, decoder_graph, encoder_graph
from nox.generation.tracing import Twin
from nox.graph.graph import Graph
from nox.passes.precision import narrow_type
from nox.quantisation import quantize as quantize_graph
from nox.quantisation.schemes import scheme_of
from nox.utils.collector import collector_paused, free_leftovers

_CHUNK = 512  # tokens of a prompt that pass through the layers together
_CHUNK_AFTER_ENCODER = 32  # such a decoder's prompt is a few tokens that name the task


@collector_paused()
def compile(
    model: Any,
    *,
    context: int = 2048,
    batch: int = 1,
    quantize: str | None = None,
    activations: str = "int8",
    fallback: bool = True,
    mesh: Any = None,
    shard: Mapping[str, int | None] | None = None,
    **compile_options: Any,
) -> Generator:
    """Compiles a decoder, or an encoder with a decoder. Without `dtype` it computes in float32.

    Args:
        model: A `transformers` model, its name on Hugging Face, or its folder.
        context: The most tokens of prompt and answer together, and of an encoder's input. It is cut to the model's own.
        batch: The most sequences in one call.
        quantize: A scheme of `nox.quantize` that needs no calibration. The cache is then float16.
        activations: For "int8" and "int4", as in `nox.quantize`. "float" is slower, and a little more exact.
        fallback: As in `nox.from_torch`.
        mesh: As in `nox.compile`. Each rank holds its part of the weights and of the cache, and all generate together.
        shard: As in `nox.compile`, by the names of parameters that stay float, or of caches such as "cache.0.keys".
        compile_options: Those of `nox.compile`. With `dtype`, the cache has that type too.
    """
    with Mesh.of(mesh, shard).compiling():
        for name, given in (("context", context), ("batch", batch)):
            if isinstance(given, bool) or not isinstance(given, int) or given < 1:
                raise InputError(f"{name} is {given!r}, but must be a positive int")
        scheme = None if quantize is None else scheme_of(quantize)
        if scheme and scheme.activations == "static":
            raise InputError(f"a generator takes no calibration data, which {quantize!r} needs; use 'int8' or 'int4'")
        activations = activations if scheme and scheme.activations == "float" else "float"
        narrow = narrow_type(compile_options.get("dtype"))
        cache_dtype = narrow.torch if narrow else torch.float16 if quantize else torch.float32
        model = models.resolve(model)
        origin = model.name_or_path, model.main_input_name == "input_ids"
        description = (type(model), *copy.deepcopy((model.config, model.generation_config)))
        if model.device.type != "cpu":
            compile_options.setdefault("device", model.device)
        limits, graphs = _graphs(model, context, batch, bool(quantize), fallback, cache_dtype)
        del model  # so that a checkpoint that was loaded here goes once it is quantised
        free_leftovers()
        if quantize:
            graphs = {name: quantize_graph(graph, quantize, activations=activations) for name, graph in graphs.items()}
            free_leftovers()
        modules = compile_together(graphs, mesh=mesh, shard=_by_graph(shard, graphs), **compile_options)
    del graphs
    free_leftovers()
    return Generator(modules, limits, *description, models.companions(*origin).get)


def _by_graph(shard: Any, graphs: Mapping[str, Graph]) -> dict[str, dict[str, int | None]] | None:
    """Each pin goes to the graphs that have its tensor."""
    if not isinstance(shard, Mapping | None):
        raise InputError(f"shard is {shard!r}, but must be a dict from names to axes, such as {{'cache.0.keys': 1}}")
    if not shard:
        return None
    names = {key: [*graph.state_tensors, *weights_by_name(graph)] for key, graph in graphs.items()}
    known = list(dict.fromkeys(name for each in names.values() for name in each))
    if unknown := [name for name in shard if name not in known]:
        near = difflib.get_close_matches(str(unknown[0]), known) or known[:8]
        raise UnknownNameError(f"shard names {unknown[0]!r}, which is no cache or float weight; there are {near}")
    return {key: {name: axis for name, axis in shard.items() if name in own} for key, own in names.items()}


def _graphs(
    model: Any, context: int, batch: int, is_quantised: bool, fallback: bool, cache_dtype: torch.dtype
) -> tuple[Limits, dict[str, Graph]]:
    twin, has_encoder = Twin(model), bool(model.config.is_encoder_decoder)
    context = min(context, models.position_limit(model.config) or context)
    switch = twin.rotary_switch if twin.rotary_switch and twin.rotary_switch < context else None
    limits = Limits(
        context,
        batch,
        chunk=min(context, _CHUNK_AFTER_ENCODER if has_encoder else _CHUNK),
        source=context if has_encoder and model.main_input_name == "input_ids" else 0,
        is_padded=batch > 1 and not has_encoder,
        counts_padding=models.counts_padding(model, context),
        rotary_switch=switch,
        restarts_at_switch=switch is not None and stand_in.drops_cache_after(twin.model, switch),
    )
    if not is_quantised:
        twin.narrow_weights()
    plan = Blueprint(twin, limits, cache_dtype, fallback)
    if not has_encoder:
        return limits, {"decoder": decoder_graph(plan, {})}
    encoder, memory = encoder_graph(plan)
    return limits, {"encoder": encoder, "decoder": decoder_graph(plan, memory)}
