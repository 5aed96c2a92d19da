"""Builds a case with nox's public API, runs it, and says how it differs from the oracle."""

import traceback

import sympy
import torch

import nox
from nox.api.scope import current
from tests.fuzz import oracle
from tests.fuzz.case import run

TOLERANCE = 1e-4
"""For results that went through a rounding op. All others must be exact."""

_DIMS = {name: sympy.Symbol(name) for name in "NMKL"}


def build(case):
    limits = [] if case.joint_limit is None else [_DIMS["N"] * _DIMS["M"] <= case.joint_limit]

    def tensor(declared):
        return nox.Tensor(declared.name, oracle.extents(declared, _DIMS), declared.dtype)

    state = {each.name: tensor(each) for each in case.inputs if each.role == "state"}
    domain = nox.Domain(case.ranges, limits)
    with nox.Graph("fuzz", domain=domain, state_tensors=state, max_data_dim=oracle.MAX_TRIPS) as graph:
        scope = {each.name: graph.add_input(tensor(each)) for each in case.inputs if each.role == "input"}
        for each in case.inputs:
            if each.role == "constant":
                scope[each.name] = nox.constant(_narrow(oracle.sample(each, case.seed, {}), each))
        for i, result in enumerate(run(case.body, {**scope, **_DIMS}, _Machine())):
            graph.add_output(result, f"y{i}")
    return graph


def failure(case, **options):
    """What is wrong with nox's results, or None. Raises `Unfit` if the case has no single right result."""
    calls = oracle.expected(case)
    try:
        if "gears" in case.options and any("L" in each.shape for each in case.inputs):
            options["gears"] = [{**case.points[0], "L": 0}]  # the one length of the cache that is sure to occur
        module = nox.compile(build(case), **{**case.options, **options})
        for point, (given, wanted) in zip(case.points, calls):
            inputs = {each.name: _narrow(given[each.name], each) for each in case.inputs if each.role == "input"}
            for name, found, right in zip(case.body.results, module.run(inputs).values(), wanted, strict=True):
                if difference := _difference(found.cpu(), right):
                    return f"mismatch: {name} at {point}: {difference}"
    except Exception as error:
        return f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__)[-4:])}"
    return None


def _narrow(data, declared):
    return data.to(getattr(torch, declared.dtype))


def _difference(found, right):
    tolerance = TOLERANCE if oracle.is_rounded(right) else 0
    if found.is_floating_point() != right.is_floating_point():
        return f"the type is {found.dtype}"
    try:
        torch.testing.assert_close(found.to(right.dtype), right, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        shown = f"\nfound {found.tolist()}\nright {right.tolist()}" if right.numel() <= 32 else ""
        return " ".join(str(error).split()) + shown
    return None


class _Functions:
    def __getattr__(self, name):
        return getattr(nox, name)

    def get_state(self, key):
        return current().get_state(key)

    def set_state(self, key, value, growing=False):
        current().set_state(key, value)
        return value


class _Machine:
    def evaluate(self, text, scope):
        return eval(text, {"F": _Functions()}, scope)

    def let(self, statement, scope):
        result = self.evaluate(statement.text, scope)
        assert str(result.dtype) == statement.dtype, f"{statement.text} is {result.dtype}, not {statement.dtype}"
        return [result]

    def branch(self, statement, scope):
        branch = nox.If(self.evaluate(statement.condition, scope))
        with branch:
            for opened, block in ((branch.then, statement.then), (branch.else_, statement.otherwise)):
                with opened() as graph:
                    for i, result in enumerate(run(block, scope, self)):
                        graph.add_output(result, f"{graph.name}{i}")
        return branch.outputs

    def loop(self, statement, scope):
        loop = nox.Loop(self.evaluate(statement.trips, scope))
        loop.init_inputs = [scope[name] for name in statement.starts]
        for growth in statement.growth:
            loop.grow(*growth)
        with loop, loop.body() as body:
            inner = {**scope, **dict(zip(statement.carries, body.inputs)), statement.counter: loop.iteration}
            results = run(statement.body, inner, self)
            if statement.ends_by_data:
                loop.continue_if(results.pop())
            for i, result in enumerate(results[: len(statement.starts)]):
                body.add_output(result, f"{body.name}{i}")
            for result in results[len(statement.starts) :]:
                loop.collect(result)
        return loop.outputs
