"""Runs a case in each of several ways, and says how a result differs from the oracle's."""

import contextlib
import functools
import re
import traceback
from collections import Counter

import torch

import nox
from nox.codegen.c.toolchain import ARCHITECTURES
from nox.runtime.cpu.native import cpu_features
from tests.fuzz import autograd, exports, onnx_model, oracle, regions, sanitizers, subject
from tests.guard_pages import between_guard_pages
from tests.interpreter import surplus_programs
from tests.processors import tiny_processor

TOLERANCE = 1e-4
"""For results that went through a rounding op. All others must be exact."""

_RUNNABLE = {each.name for each in ARCHITECTURES if each.features <= cpu_features()}
_latest = None


def examine(case, check, device="cpu"):
    """What is wrong, or None; and how many results were compared. Raises `Unfit` if the case has no right result.

    A check is a back end, "sanitized c", "exported c", "sanitized exported c", "onnxruntime", "onnx on" a back end,
    or "regions on reference", perhaps after "built".
    """
    message, counts = tally(case, check, device)
    return message, counts["results"]


def tally(case, check, device="cpu", compile=None):
    """The same, with a count of each kind of result. `compile` stands in for nox's, on one rank of several."""
    global _latest
    if case.gradients and check.startswith("onnx"):
        case = onnx_model.differentiable(case)
    if not _latest or (_latest.case, _latest.device) != (case, device):
        _latest = (_GradientTrial if case.gradients else _Trial)(case, device)
    counts = Counter()
    try:
        pairs = _latest.pairs(check, compile)
        if compile:  # the other ranks make all the calls, whatever this one finds
            pairs = [(name, call, found.clone(), right) for name, call, found, right in pairs]
        for name, call, found, right in pairs:
            counts["results"] += 1
            if difference := _latest.difference(name, call, found.cpu(), right, counts):
                return f"mismatch: {name} at {call.point}: {difference}", counts
    except Exception as error:
        if isinstance(error, nox.UnsupportedError) and re.search("attention(_gradient)? has no gradient", str(error)):
            return None, Counter(["cases refused for a second gradient of attention"])
        return f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__)[-4:])}", counts
    return None, counts


class _Trial:
    """What the checks of one case share."""

    expected = staticmethod(oracle.expected)

    def __init__(self, case, device):
        self.case, self.device, self.calls = case, device, self.expected(case)

    def difference(self, name, call, found, right, counts):
        return _difference(found, right)

    @functools.cached_property
    def graph(self):
        return subject.build(self.case)

    @functools.cached_property
    def model(self):
        return onnx_model.write(self.case)

    def pairs(self, check, compile):
        names = dict(zip(subject.output_names(self.case), self.case.outputs))
        for call, found in self._outcomes(check, compile):
            right = dict(zip(names, call.results)) | call.state
            yield from ((names.get(name, name), call, tensor, right[name]) for name, tensor in found.items())

    def _outcomes(self, check, compile):
        """Each call with the results and the state that it left, by name."""
        backend = check.split()[-1]
        if check.startswith("onnx") and not self.model.graph.output:
            return
        if check == "onnxruntime":
            yield from zip(self.calls, onnx_model.run(self.model, self.case))
            return
        if "exported" in check:
            yield from self._exported(is_sanitized=check.startswith("sanitized"))
            return
        if check.startswith("onnx"):
            case = onnx_model.widened(self.case)
            graph = onnx_model.load(self.model, case)
            if case.gradients:
                subject.add_gradients_to_imported(graph, self.case)
        else:
            case, graph = self.case, self.graph
        compile = regions.compiler(check) if "regions" in check else compile
        compile = compile or (sanitizers.compile if check.startswith("sanitized") else nox.compile)
        with _processor(case):
            module = compile(graph, **self._options(case, backend))
        for turn, call in enumerate(self.calls, case.seed):
            given = {x.name: _laid_out(call.given[x.name], x, turn) for x in case.inputs if x.role == "input"}
            with surplus_programs() if backend == "triton" else contextlib.nullcontext():
                found = module.run(given, out=self._targets(module, call, turn) if turn % 3 and check == "c" else None)
            assert list(found) == [each.name for each in graph.outputs]
            yield call, found | {x.name: module.state[x.name] for x in case.inputs if x.role == "state"}

    def _exported(self, is_sanitized):
        case = self.case
        with _processor(case):
            export = exports.Export(self.graph, self._options(case, "c"), is_sanitized, is_optimised=case.seed % 4 == 3)
        inputs = [each for each in case.inputs if each.role == "input"]
        for turn, call in enumerate(self.calls, case.seed):
            yield call, export.run({x.name: call.given[x.name].to(getattr(torch, x.dtype)) for x in inputs}, turn)

    def _targets(self, module, call, turn):
        """Tensors for the outputs, full of bytes that would show where one was not written."""
        shapes = dict(zip(subject.output_names(self.case), (result.shape for result in call.results)))
        blanks = {each.name: torch.empty(shapes[each.name], dtype=each.dtype.torch) for each in module.outputs}
        for blank in blanks.values():
            blank.view(-1).view(torch.uint8).fill_(1 if blank.dtype is torch.bool else 0x7B)
        return {name: between_guard_pages(blank, turn % 2) for name, blank in blanks.items()}

    def _options(self, case, backend):
        if backend == "reference":
            return {"backend": backend}
        options = {**case.options, "backend": backend, "device": self.device}
        if backend != "c" or options.get("arch") not in _RUNNABLE:
            options.pop("arch", None)
        if "gears" in options and subject.lengths(case):  # only the first call is sure of its lengths
            options["gears"] = [{**case.points[0], **dict.fromkeys(subject.lengths(case), 0)}]
        return options


class _GradientTrial(_Trial):
    expected = staticmethod(autograd.expected)

    @functools.cached_property
    def allowances(self):
        states = [oracle.zero_state(self.case.inputs), *(call.state for call in self.calls)]
        return {id(call): autograd.Allowance(self.case, call, state) for call, state in zip(self.calls, states)}

    def difference(self, name, call, found, right, counts):
        if name in call.state or not right.is_floating_point() or found.shape != right.shape:
            return _difference(found, right)
        allowance, error = self.allowances[id(call)], (found - right).abs()
        allowed = allowance.of[self.case.outputs.index(name)]
        while (is_wrong := ~(error <= allowed) & allowed.isfinite()).any() and allowance.rounds < autograd.MOST_ROUNDS:
            allowance.widen()
        if name[0] == "d":
            counts["gradients"] += 1
            counts["non-zero gradients"] += bool((allowed < right.abs() / 4).any())  # beyond what rounding explains
            counts["elements of gradients"] += right.numel()
            is_open = ~(allowed <= (right.abs().max() if right.numel() else 0) / 4) & (right != 0)
            counts["of them left open by rounding"] += int(is_open.sum())
        if not is_wrong.any():
            return None
        at = tuple(is_wrong.nonzero()[0].tolist())
        first = f"{found[at].item()} is not within {allowed[at].item():.2g} of {right[at].item()}"
        shown = f"\nfound {found.tolist()}\nright {right.tolist()}" if right.numel() <= 32 else ""
        return f"{int(is_wrong.sum())} of {right.numel()} elements differ; at {at}, {first}{shown}"


def _processor(case):
    return tiny_processor() if case.seed % 3 == 1 else contextlib.nullcontext()


def _laid_out(data, declared, turn):
    """In its own type, and by turns against the guard page before it and the one behind it."""
    return between_guard_pages(data.to(getattr(torch, declared.dtype)), turn % 2)


def _difference(found, right):
    tolerance = TOLERANCE if oracle.is_rounded(right) else 0
    if found.is_floating_point() != right.is_floating_point():
        return f"the type is {found.dtype}"
    found = found.to(right.dtype)
    if torch.equal(found, right):  # much quicker
        return None
    try:
        torch.testing.assert_close(found, right, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        shown = f"\nfound {found.tolist()}\nright {right.tolist()}" if right.numel() <= 32 else ""
        return " ".join(str(error).split()) + shown
    return None
