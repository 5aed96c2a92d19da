"""The graphs of a generator: the decoder, and for some models an encoder.

One call of the decoder appends a chunk of the prompt to the cache, and then generates up to `count` tokens in a loop.
The last token of a prompt goes through that loop, so a chunk needs no logits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from nox import functional as F
from nox import symbolic as S
from nox.errors import DomainError, UnsupportedError
from nox.functional.support import builder, emit
from nox.generation import cache
from nox.generation.decoding import Limits
from nox.generation.sampling import Sampler
from nox.generation.tracing import Decoder, Encoder, Inputs, Pass, Twin, TwinWalker
from nox.graph.control import If, Loop
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim
from nox.symbolic.domain import Domain


@dataclass(frozen=True)
class Blueprint:
    twin: Twin
    limits: Limits
    cache_dtype: torch.dtype
    allows_fallback: bool

    @property
    def batch(self) -> int | str:
        return "batch" if self.limits.batch > 1 else 1

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """Those of the dims that all passes share."""
        ranges = {"batch": (1, self.limits.batch)} if self.limits.batch > 1 else {}
        return ranges | ({"source": (2, max(self.limits.source, 2))} if self.limits.source else {})


def encoder_graph(plan: Blueprint) -> tuple[Graph, Inputs]:
    """Also gives what the decoder reads of its results."""
    inputs = _source(plan)
    encoder = Pass.of(Encoder(plan.twin), inputs, Domain(plan.ranges))
    with Graph("encoder", domain=plan.ranges) as graph:
        walker = TwinWalker(graph, plan.twin, plan.allows_fallback)
        declared = {name: graph.add_input(Tensor(name, *kind)) for name, kind in inputs.items()}
        results = encoder.build(walker, declared, {name: graph.dims.read(name) for name in plan.ranges})
        for name, result in results.items():
            graph.add_output(result if name == "encoded" else cache.narrowed(result, plan.cache_dtype), name)
        walker.report(stacklevel=3)
    memory = {x.name: (x.shape, x.dtype.torch) for x in graph.outputs}
    return graph, {**memory, **{name: kind for name, kind in inputs.items() if name == "source_mask"}}


def _source(plan: Blueprint) -> Inputs:
    model, batch = plan.twin.model, plan.batch
    config = getattr(model.config, "encoder", model.config)
    if model.main_input_name == "input_ids":
        return dict.fromkeys(("source", "source_mask"), ((batch, "source"), torch.int64))
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        strides = (each.stride[0] for each in model.get_encoder().modules() if isinstance(each, torch.nn.Conv1d))
        return {
            "source": ((batch, config.num_mel_bins, config.max_source_positions * math.prod(strides)), torch.float32)
        }
    if model.main_input_name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        return {"source": ((batch, config.num_channels, config.image_size, config.image_size), torch.float32)}
    raise UnsupportedError(
        f"the model's encoder reads {model.main_input_name}, whose shape its configuration does not give; "
        "nox.generation takes encoders of tokens, of mel spectrograms and of square images"
    )


def decoder_graph(plan: Blueprint, memory: Inputs) -> Graph:
    limits, batch = plan.limits, plan.batch
    step = _decoder_pass(plan, memory, 1)
    chunk = _decoder_pass(plan, memory, "new") if limits.chunk > 1 else None
    shapes, vocabulary = cache.row_shapes(step.traces[0]), step.last_extent
    if not shapes:
        raise UnsupportedError(
            "the model keeps no keys and values in the cache that it is given, so it cannot generate"
        )
    ranges = plan.ranges | {"chunk": (0, limits.chunk), "length": (0, limits.context), "count": (0, limits.context)}
    with Graph("decoder", domain=ranges) as graph:
        declared: dict[str, tuple[Any, Any]] = {
            "chunk": ((batch, "chunk"), "int64"),
            "token": ((batch,), "int64"),
            "uniforms": (("count", batch), "float64"),
            "is_finished": ((batch,), "bool"),
            "seen": ((batch, vocabulary), "bool"),
            "is_end": ((vocabulary,), "bool"),
            "pad": ((), "int64"),
        }
        if limits.is_padded:
            declared |= dict.fromkeys(("mask", "positions"), ((batch, limits.context), "int64"))
        if limits.rotary_switch:
            declared["horizon"] = ((), "int64")
        given = {name: graph.add_input(Tensor(name, *kind)) for name, kind in {**declared, **memory}.items()}
        sampler = Sampler.declare(graph, vocabulary)
        for key, (*heads, depth) in shapes.items():
            graph.add_state(key, Tensor(key, (batch, *heads, "length", depth), plan.cache_dtype))
        layers = _Layers(graph, plan, given, list(shapes))

        if chunk:
            new = given["chunk"].dims[1]
            builder().require(S.negate(S.eq(new, 1)), "a chunk has no tokens, or at least two", error=DomainError)
            branch = If(S.ge(new, 2), "prompt")
            with branch.then():
                shape = (given["chunk"].dims[0], S.maximum(new, 2))  # so that attention plainly has keys
                layers.run(chunk, emit(views.conform, given["chunk"], shape, "the chunk"))
            with branch.else_():
                pass

        loop = Loop(given["uniforms"].dims[0], "decode")
        loop.init_inputs = [given["token"], given["is_finished"], given["seen"], F.zeros(given["seen"].dims)]
        for key in shapes:
            loop.grow(key, graph.state_tensors[key].ndim + cache.LENGTH_AXIS, up_to=limits.context)
        with loop, loop.body() as body:
            token, is_finished, seen, _ = body.inputs
            logits = layers.run(step, token[:, None]).cast("float32")
            chosen = sampler.choose(logits, seen, given["uniforms"][loop.iteration])
            token = F.where(is_finished, given["pad"], chosen)
            is_finished = is_finished | given["is_end"][chosen]
            tokens = loop.collect(token)
            loop.continue_if(~is_finished.all())
            for following in (token, is_finished, seen | (F.arange(vocabulary) == chosen[:, None]), logits):
                body.add_output(following)
        graph.add_output(tokens.transpose(0, 1), "tokens")
        graph.add_output(loop.outputs[3], "logits")
        layers.walker.report(stacklevel=3)
    return graph


def _decoder_pass(plan: Blueprint, memory: Inputs, new: int | str) -> Pass:
    limits, batch, past = plan.limits, plan.batch, sympy.Symbol("past")
    total = past + (sympy.Symbol(new) if isinstance(new, str) else new)
    inputs: dict[str, Any] = dict.fromkeys(("tokens", "positions"), ((batch, new), torch.int64))
    inputs["past_and_one"] = ((past + 1,), torch.int64)
    if limits.is_padded:
        inputs["mask"] = ((batch, total), torch.int64)
    if limits.rotary_switch:
        inputs["horizon"] = ((), torch.int64)
    inputs |= {name: (shape, torch.float32 if x.is_floating_point else x) for name, (shape, x) in memory.items()}
    ranges = plan.ranges | {"past": (0, limits.context - 1)} | ({} if new == 1 else {"new": (2, limits.chunk)})
    return Pass.of(Decoder(plan.twin), inputs, Domain(ranges, [total <= limits.context]))


class _Layers:
    """Builds the model's layers for new tokens, after what the cache holds at that point of the graph."""

    def __init__(self, graph: Graph, plan: Blueprint, given: Mapping[str, Tensor], keys: list[str]) -> None:
        self._graph, self._plan, self._given, self._keys = graph, plan, given, keys
        self.walker = TwinWalker(graph, plan.twin, plan.allows_fallback)

    def run(self, traced: Pass, tokens: Tensor) -> Tensor:
        graph, given, context = self._graph, self._given, self._plan.limits.context
        past, new = graph.get_state(self._keys[0]).dims[cache.LENGTH_AXIS], tokens.dims[1]
        builder().require(S.le(past + new, context), f"the context of {context} tokens is full", error=DomainError)
        for key in self._keys[1:]:  # a branch or a loop gives each state a length of its own
            state = graph.get_state(key)
            graph.set_state(key, emit(views.conform, state, (*state.dims[:-2], past, state.dims[-1]), key))
        inputs = {
            name: x.cast("float32") if x.dtype.is_float else x for name, x in given.items() if name in traced.names
        }
        inputs |= {"tokens": tokens, "past_and_one": F.zeros((past + 1,), dtype="int64")}
        if self._plan.limits.is_padded:
            inputs["mask"] = given["mask"].narrow(1, 0, past + new)
            inputs["positions"] = given["positions"].narrow(1, past, new)
        else:
            inputs["positions"] = (F.arange(new) + past).expand(tokens.dims)
        sizes: dict[str, Dim] = {name: graph.dims.read(name) for name in self._plan.ranges}
        return traced.build(self.walker, inputs, sizes | {"past": past, "new": new})["logits"]
