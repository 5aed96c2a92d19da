"""Runs torch's own operator samples (`op_db`) through `nox.grad`, against torch's autograd.

Usage: python -m bench.torch_operators --route grad [--ops ...] [--dtypes float64] [--backend reference]

Each sample runs as it is, and then rounded, which makes ties and zeros and lands on kinks. An element counts only where
torch's own gradient is finite, and a rounded sample only if all of torch's results are.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import nox

VARIANTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "as it is": lambda x: x,
    "rounded": torch.round,
    "as -1, 0 and 1": lambda x: (x / 4).round().clamp(-1, 1),
    "zero": torch.zeros_like,
}


def compare(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], backend: str, has_ties: bool = True, **options: Any
) -> str | None:
    """How the gradients for the tensors that require one differ from torch's. None if torch has none."""
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad]
    module, differences = None, []
    for name, change in list(VARIANTS.items())[: None if has_ties else 1]:
        inputs = [
            change(x.detach()).clone().requires_grad_() if x.requires_grad else x.detach().clone() for x in tensors
        ]
        given = [x.detach().clone() for x in inputs]
        try:
            generator = torch.get_rng_state()
            results = _floats(function(*inputs))
            if not torch.equal(generator, torch.get_rng_state()):
                return None
            total = sum(_weighted(y, torch.arange(y.numel())) for y in results)
            expected = torch.autograd.grad(total, [inputs[i] for i in wanted], materialize_grads=True)
        except Exception:
            if module is None:
                return None
            continue
        if module is None:
            module = nox.compile(_gradient_graph(function, given, wanted, options), backend=backend)
        elif not all(y.isfinite().all() for y in results):
            continue
        found = module(*(x.clone() for x in given))
        for i, theirs in zip(wanted, expected):
            if difference := _difference(found[f"gradient{i}"], theirs.to_dense()):
                differences.append(f"{name}, operand {i}: {difference}")
    return "; ".join(differences)


def _floats(results: Any) -> list[torch.Tensor]:
    tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
    pairs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
    return [x for x in pairs if x.is_floating_point()]


def _weighted(y: Any, places: Any) -> Any:
    """Each element gets a gradient of its own."""
    return (y.flatten() * (places.to(y.dtype) + 0.5).cos()).sum()


def _gradient_graph(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], wanted: Sequence[int], options: dict[str, Any]
) -> nox.Graph:
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, *given: _floats(function(*given))})().eval()
    with warnings.catch_warnings(action="ignore"):
        graph = nox.from_torch(model, tuple(x.clone() for x in tensors), **options)
    with graph:
        inputs = list(graph.inputs)
        total = sum(_weighted(y, nox.arange(y.flatten().shape[0])) for y in graph.outputs)
        for i, gradient in zip(wanted, nox.grad(total, [inputs[i] for i in wanted])):
            graph.add_output(gradient, f"gradient{i}")
    return graph


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    counts = theirs.isfinite()
    ours, theirs = ours[counts], theirs[counts]
    tolerance = 1e-6 if theirs.dtype is torch.float64 else 1e-3
    wrong = ~ours.isclose(theirs, tolerance, tolerance)
    return f"{float(ours[wrong][0]):.6g}, not {float(theirs[wrong][0]):.6g}" if wrong.any() else ""
