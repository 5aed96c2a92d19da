"""Traces a model's own code in float32, without a float32 copy of its weights."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.pytorch.assembly import inline
from nox.frontends.pytorch.operators.complex_values import Complex
from nox.frontends.pytorch.programs import Trace
from nox.frontends.pytorch.signature import call_of
from nox.frontends.pytorch.sizes import TracedSizes, formula
from nox.frontends.pytorch.tracing import traces_of
from nox.frontends.pytorch.walker import Walker
from nox.functional.support import emit
from nox.generation import cache
from nox.generation.stand_in import cache_parameter
from nox.graph.dims import Dims
from nox.graph.graph import Graph
from nox.graph.importing import root_constant
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim
from nox.symbolic.domain import Domain

Inputs = Mapping[str, tuple[Sequence[Any], torch.dtype]]

_CHECKED_PARTS = 16  # so that most weights that need float32 are known after the first


class Twin:
    """A copy of a model for tracing. Its float32 parameters are never written, so they take no memory."""

    def __init__(self, model: PreTrainedModel) -> None:
        copies: dict[int, Any] = {}
        self.weights: dict[int, torch.Tensor] = {}  # the real one, by the address of each blank parameter
        for weight in model.parameters():
            if weight.is_meta:
                raise UnsupportedError("some of the model's weights are not loaded; load it without a device_map")
            dtype = torch.float32 if weight.is_floating_point() else weight.dtype
            copies[id(weight)] = blank = torch.nn.Parameter(torch.empty(weight.shape, dtype=dtype), requires_grad=False)
            self.weights[blank.data_ptr()] = weight.detach()
        for buffer in model.buffers():
            copies[id(buffer)] = buffer.to("cpu", torch.float32 if buffer.is_floating_point() else None, copy=True)
        self.model = copy.deepcopy(model, copies).eval()
        self.rotary_switch: int | None = None  # the length beyond which the rotary frequencies are others
        for module in self.model.modules():
            self._settle_rotary(module)

    def narrow_weights(self) -> None:
        """Keeps in 16 bits each float32 matrix that loses nothing by it, as after `model.float()`.

        Decoding reads every weight for each token, so its time follows their size.
        """
        for address, weight in self.weights.items():
            if weight.dtype is torch.float32 and weight.ndim > 1:
                for dtype in (torch.bfloat16, torch.float16):
                    if all(torch.equal(part.to(dtype).float(), part) for part in weight.chunk(_CHECKED_PARTS)):
                        self.weights[address] = weight.to(dtype)
                        break

    def _settle_rotary(self, module: Any) -> None:
        """Dynamic scaling branches on data, and changes nothing within the model's own context."""
        kinds = getattr(module, "rope_type", None)
        for layer, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            prefix = f"{layer}_" if layer else ""
            if isinstance(kind, str) and "dynamic" in kind:
                module.rope_type = {**module.rope_type, layer: "default"} if layer else "default"
                setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
            elif kind == "longrope":
                parameters = module.config.rope_parameters
                self.rotary_switch = (parameters[layer] if layer else parameters)["original_max_position_embeddings"]


class TwinWalker(Walker):
    """Puts the real weights in the place of a twin's. They keep their element type, and are not copied."""

    def __init__(self, graph: Graph, twin: Twin, allows_fallback: bool) -> None:
        super().__init__(graph, "cpu", allows_fallback)
        self._twin, self._real = twin, dict[int, Tensor]()

    def constant(self, data: torch.Tensor, name: str) -> Tensor | Complex:
        if not data.numel() or (address := data.data_ptr()) not in self._twin.weights:
            return super().constant(data, name)
        if address not in self._real:
            with self._graph:
                stored = root_constant(
                    self._graph, self._twin.weights[address].cpu(), "cpu", name.removeprefix("model.")
                )
                self._real[address] = stored if stored.dtype.torch is data.dtype else stored.cast(data.dtype)
        return self._real[address]


@dataclass(frozen=True)
class Pass:
    """The traces of one pass through a model, which can be built at any sizes of their domain."""

    traces: list[Trace]
    names: list[str]
    dims: Dims

    @classmethod
    def of(cls, module: torch.nn.Module, inputs: Inputs, domain: Domain) -> Pass:
        shapes, dtypes = ({name: each[i] for name, each in inputs.items()} for i in (0, 1))
        dims = Dims(domain)
        call = call_of(inspect.signature(module.forward), None, shapes, dtypes, torch.float32)
        _, traces = traces_of(module, [call], dims, torch.device("cpu"))
        return cls(traces, list(inputs), dims)

    @property
    def last_extent(self) -> int:
        """Of the last result."""
        return int(self._results[-1].shape[-1])

    @property
    def _results(self) -> list[torch.Tensor]:
        nodes: Any = self.traces[0].program.graph.output_node().args[0]
        return [node.meta["val"] for node in nodes]

    def build(self, walker: Walker, inputs: Mapping[str, Tensor], sizes: Mapping[str, Dim]) -> dict[str, Tensor]:
        """The pass's results in the open graph. `sizes` has the value of each dim of its domain."""
        values = {self.dims.domain.symbol(name): n for name, n in sizes.items() if name in self.dims.domain}

        def moved(trace: Trace) -> Trace:
            known = {symbol: S.substitute(dim, values) for symbol, dim in trace.sizes.known.items()}
            conditions = tuple(S.substitute(each, values) for each in trace.conditions)
            return replace(trace, sizes=TracedSizes(known), conditions=conditions)

        traces = list(map(moved, self.traces))
        results = inline(traces, [inputs[name] for name in self.names], walker)
        # A branch between traces gives its results dims of their own.
        batch, read = inputs[self.names[0]].dims[0], traces[0].sizes.read  # the first trace may be for one batch size
        shapes = ([batch, *(read(formula(n)) for n in x.shape[1:])] for x in self._results[-len(results) :])
        return {name: emit(views.conform, x, shape, name) for (name, x), shape in zip(results.items(), shapes)}


class Encoder(torch.nn.Module):
    """The encoder's result, and the keys and values that each layer of the decoder makes of it."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.model = twin.model
        self.eval()

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        source = inputs["source"]
        arguments = {self.model.main_input_name: source, "attention_mask": inputs.get("source_mask")}
        start = torch.zeros(source.shape[0], 1, dtype=torch.int64)
        result = self.model(**arguments, decoder_input_ids=start, use_cache=True)
        layers = getattr(result, cache_parameter(self.model)).cross_attention_cache.layers
        kept = {f"cross_{i}_{part}": getattr(x, part) for i, x in enumerate(layers) for part in ("keys", "values")}
        return {"encoded": result.encoder_last_hidden_state, **kept}


class Decoder(torch.nn.Module):
    """The logits after new tokens, whose keys and values go into nox's cache."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.model, self._windows = twin.model, cache.windows(twin.model.config)
        self.eval()

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        # torch takes each size to be positive, and would drop the model's own tests for an empty cache.
        own = cache.traced_cache(self._windows, inputs["past_and_one"].shape[0] - 1)
        accepted, name = inspect.signature(self.model.forward).parameters, cache_parameter(self.model)
        arguments: dict[str, Any] = {"use_cache": True}
        if "encoded" in inputs:
            cross = cache.filled_cache([x for key, x in inputs.items() if key.startswith("cross_")])
            arguments |= {"decoder_input_ids": inputs["tokens"], name: EncoderDecoderCache(own, cross)}
            arguments["encoder_outputs"] = BaseModelOutput(inputs["encoded"])
            arguments["attention_mask"] = inputs.get("source_mask")
        else:
            arguments |= {"input_ids": inputs["tokens"], name: own, "attention_mask": inputs.get("mask")}
            if "position_ids" in accepted:
                arguments["position_ids"] = inputs["positions"]
        with _Horizon(inputs["positions"], inputs["horizon"]) if "horizon" in inputs else contextlib.nullcontext():
            return {"logits": self.model(**arguments).logits[:, -1]}


class _Horizon(TorchFunctionMode):
    """Rotary scaling looks at the last position of the whole prompt, of which a pass sees only a chunk."""

    def __init__(self, positions: torch.Tensor, horizon: torch.Tensor) -> None:
        self._positions, self._horizon = positions, horizon

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_last_position = function is torch.max and len(args) == 1 and args[0] is self._positions and not kwargs
        return torch.maximum(result, self._horizon) if is_last_position else result
