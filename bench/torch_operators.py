"""Runs torch's own operator samples (`op_db`) through nox, against eager torch.

Usage: python -m bench.torch_operators [--ops add fft.rfft ...] [--dtypes float32 int64 bool] [--no-fallback]
       python -m bench.torch_operators --gradients [--dynamic]

An operator counts if `torch.compile(backend="aot_eager", fullgraph=True)` takes one of its samples, and matches if all
such samples do. A match is "native" if nothing ran in torch, which is what `fallback=False` accepts. Random and
uninitialised results are compared only in shape and type. Where torch leaves the order of equal elements open, an index
is right if it picks the same value. With `--gradients`, the gradients of the operands are compared as well.
`--route grad` compares those of `nox.grad` instead: see `bench/torch_gradients.py`.
"""

import argparse
import contextlib
import fnmatch
import functools
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import nox
from bench import torch_gradients

VERDICTS = ("native", "fallback", "refused", "error", "wrong")  # from best to worst
MAX_DATA_DIM = 4096
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float64: 1e-7}
TOLERANCE = 1e-4  # of each element, plus a tenth of that of the largest finite one
UNINITIALISED = ("empty", "new_empty", "resize")
UNSTABLE = ("sort", "argsort", "topk", "kthvalue", "mode")


@dataclass(frozen=True)
class Settings:
    route: str = "compile"
    backend: str = "c"
    fallback: bool = True
    samples: int = 4
    gradients: bool = False
    dynamic: bool = False


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""


@functools.cache
def operators() -> dict[str, Any]:
    """The entries of `op_db`, without the wrapper that seeds a random one, which Dynamo cannot trace."""
    from torch.testing._internal import common_methods_invocations as database

    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in database.op_db}


def check(name: str, dtype: torch.dtype, settings: Settings) -> Outcome | None:
    """The worst outcome of an operator's samples. None if torch itself compiles none of them."""
    op = operators()[name]
    takes_gradients = settings.gradients or settings.route == "grad"
    if dtype not in op.supported_dtypes("cpu"):
        return None
    if takes_gradients and not (op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")):
        return None
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=takes_gradients))
        count = min(settings.samples, len(samples))
        chosen = [i * (len(samples) - 1) // max(count - 1, 1) for i in range(count)]
    outcomes = [(i, _check_sample(op, samples[i], settings)) for i in chosen]
    found = [Outcome(each.verdict, f"sample {i}: {each.detail}") for i, each in outcomes if each]
    return max(found, key=lambda outcome: VERDICTS.index(outcome.verdict), default=None)


def _check_sample(op: Any, sample: Any, settings: Settings) -> Outcome | None:
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), _is_size)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    constants, operator = [None if isinstance(x, torch.Tensor) else x for x in leaves], op.op

    def function(*given: torch.Tensor) -> Any:
        filled = list(constants)
        for i, x in zip(places, given):
            filled[i] = x
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return operator(*args, **kwargs)

    if settings.route == "grad":
        return _check_gradients(op, function, tensors, settings)

    def run(call: Callable[..., Any]) -> Any:
        torch._dynamo.reset()
        if settings.gradients:
            return _with_gradients(call, [_copy(x.detach()).requires_grad_(x.requires_grad) for x in tensors])
        with torch.no_grad():
            return call(*map(_copy, tensors))

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            generator = torch.get_rng_state()
            expected = run(function)
        except Exception:
            return None
        is_exact = torch.equal(generator, torch.get_rng_state()) and not op.name.startswith(UNINITIALISED)
        try:
            results = run(_through_nox(function, settings))
            if settings.route == "from_torch":
                expected = _as_outputs(expected)
            if op.name in UNSTABLE and not settings.gradients and not sample.kwargs.get("stable"):
                *values, indices = pytree.tree_leaves(results)
                results = [*values, _with_ties_as(sample.input, indices, pytree.tree_leaves(expected)[-1])]
            if not (difference := _difference(results, expected, is_exact)):
                notes = [str(each.message) for each in warned if "in torch" in str(each.message)]
                return Outcome("fallback", notes[0]) if notes else Outcome("native")
            outcome = Outcome("wrong", difference)
        except Exception as raised:
            error = getattr(raised, "inner_exception", raised)
            verdict = "refused" if isinstance(error, nox.UnsupportedError) else "error"
            outcome = Outcome(verdict, f"{type(error).__name__}: {error}")
        try:
            reference = run(torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=settings.dynamic))
            reference = _as_outputs(reference) if settings.route == "from_torch" else reference
        except Exception:
            return None
        return None if _difference(reference, expected, is_exact) else outcome


def _with_gradients(function: Callable[..., Any], operands: Sequence[torch.Tensor]) -> list[Any]:
    """The results, and then the operands' gradients for random tangents that are the same in each call."""
    results, generator = pytree.tree_leaves(function(*operands)), torch.Generator().manual_seed(0)
    reached = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    tangents = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in reached]
    gradients = torch.autograd.grad(reached, [x for x in operands if x.requires_grad], tangents, materialize_grads=True)
    return [*(y.detach() if isinstance(y, torch.Tensor) else y for y in results), *gradients]


def _check_gradients(op: Any, function: Any, tensors: list[torch.Tensor], settings: Settings) -> Outcome | None:
    """An operator that runs in torch has no gradient, so it is refused."""
    has_ties, options = op.name not in (*UNSTABLE, "msort", "median", "nanmedian"), {"max_data_dim": MAX_DATA_DIM}
    try:
        with warnings.catch_warnings(action="ignore"):
            difference = torch_gradients.compare(function, tensors, settings.backend, has_ties, **options)
    except Exception as error:
        verdict = "refused" if isinstance(error, nox.UnsupportedError) else "error"
        return Outcome(verdict, f"{type(error).__name__}: {error}")
    return None if difference is None else Outcome("wrong", difference) if difference else Outcome("native")


def _with_ties_as(x: torch.Tensor, found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`expected`, if both are distinct indices that pick the same values along an axis of `x`. Otherwise `found`."""
    for axis in range(x.ndim if (found.dtype, found.shape) == (expected.dtype, expected.shape) else 0):
        ours, theirs = (each if each.ndim == x.ndim else each.unsqueeze(axis) for each in (found, expected))
        with contextlib.suppress(RuntimeError):  # they do not fit this axis
            if x.gather(axis, ours).equal(x.gather(axis, theirs)) and ours.sort(axis).values.diff(dim=axis).all():
                return expected
    return found


def _is_size(x: Any) -> bool:
    return isinstance(x, torch.Size)


def _copy(x: torch.Tensor) -> torch.Tensor:
    """A copy that lies in its memory as `x` does."""
    if x.layout is not torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _through_nox(function: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    options: dict[str, Any] = {"max_data_dim": MAX_DATA_DIM} | ({} if settings.fallback else {"fallback": False})
    if settings.route == "compile":
        options["backend"] = settings.backend
        return torch.compile(function, backend="nox", fullgraph=True, dynamic=settings.dynamic, options=options)

    def imported(*tensors: torch.Tensor) -> list[torch.Tensor]:
        model = type("Model", (torch.nn.Module,), {"forward": lambda _, *given: function(*given)})().eval()
        module = nox.compile(nox.from_torch(model, tensors, **options), backend=settings.backend)
        return list(module(*(torch.view_as_real(x) if x.is_complex() else x for x in tensors)).values())

    return imported


def _as_outputs(result: Any) -> list[torch.Tensor]:
    """What a module returns in the place of a model's result."""
    tensors = [torch.as_tensor(x) for x in pytree.tree_leaves(result) if x is not None]
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]


def _difference(results: Any, expected: Any, is_exact: bool) -> str:
    found, wanted = pytree.tree_leaves(results), pytree.tree_leaves(expected)
    if len(found) != len(wanted):
        return f"{len(found)} results, not {len(wanted)}"
    for a, b in zip(found, wanted):
        if not isinstance(b, torch.Tensor):
            if a != b and not (a != a and b != b):
                return f"{a}, not {b}"
        elif (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        elif is_exact and b.numel():
            a, b = a.to_dense(), b.to_dense()
            is_float = b.is_floating_point() or b.is_complex()
            relative = TOLERANCES.get(b.dtype, TOLERANCE) if is_float else 0
            largest = float(b.abs().nan_to_num(0, 0, 0).max()) if is_float else 0
            try:
                torch.testing.assert_close(a, b, rtol=relative, atol=relative * max(largest, 0.1) / 10, equal_nan=True)
            except AssertionError as error:
                return " ".join(str(error).split())
    return ""


def _quiet() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)


def _outcomes(
    names: Sequence[str], dtype: torch.dtype, settings: Settings, jobs: int
) -> Iterator[tuple[str, Outcome | None]]:
    work = functools.partial(check, dtype=dtype, settings=settings)
    if jobs == 1:
        yield from zip(names, map(work, names))
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _quiet) as pool:
        yield from zip(names, pool.map(work, names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", nargs="+", default=["*"], help="names or patterns, such as 'fft.*'")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--route", choices=["compile", "from_torch", "grad"], default=Settings.route)
    parser.add_argument("--backend", choices=["c", "reference"], default=Settings.backend)
    parser.add_argument("--no-fallback", action="store_true")
    parser.add_argument("--gradients", action="store_true", help="run under autograd")
    parser.add_argument("--dynamic", action="store_true", help="have torch.compile make the sizes symbolic")
    parser.add_argument("--samples", type=int, default=Settings.samples, help="of each operator, evenly spread")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth operator")
    parser.add_argument("--jobs", type=int, default=1, help="processes that run at once")
    given = parser.parse_args()
    if given.route != "compile" and (given.gradients or given.dynamic):
        parser.error("--gradients and --dynamic need --route compile")
    settings = Settings(
        given.route, given.backend, not given.no_fallback, given.samples, given.gradients, given.dynamic
    )
    _quiet()
    patterns = [each for pattern in given.ops for each in (pattern, f"{pattern}.*")]
    names = [name for name in operators() if any(fnmatch.fnmatch(name, each) for each in patterns)][:: given.every]
    faults = 0
    for dtype in given.dtypes:
        counts = Counter[str]()
        for name, outcome in _outcomes(names, getattr(torch, dtype), settings, given.jobs):
            if outcome:
                counts[outcome.verdict] += 1
                if outcome.verdict != "native":
                    print(f"{dtype} {outcome.verdict:8} {name}: {' '.join(outcome.detail.split())[:260]}", flush=True)
        total = max(counts.total(), 1)
        shares = ", ".join(f"{counts[each]} {each} ({counts[each] / total:.1%})" for each in VERDICTS)
        print(f"{dtype}: of {counts.total()} operators, {shares}", flush=True)
        faults += counts["error"] + counts["wrong"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
