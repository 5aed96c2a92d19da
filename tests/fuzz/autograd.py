"""The oracle for gradients: torch's autograd in float64, and how far rounding could move each element of them.

That distance is measured. The case is run again with noise of the size of a rounding error on every rounded value and
on every gradient, so it grows where a sum cancels or a kink may fall on either side, and nowhere else.
"""

import math
import re
import zlib
from dataclasses import replace

import torch

from tests.fuzz import oracle
from tests.fuzz.case import Block, Unfit, require, run, variables
from tests.fuzz.definitions import Functions

MARGIN = 8
"""How many times the largest effect of the noise an error may be."""

MOST_ROUNDS = 32
"""Two ties whose effects cancel show only when they fall on different sides, which half of the rounds miss."""

# A 16-bit number is rounded once. The others also bear the errors of long sums and of approximated functions.
_NOISE = {"bfloat16": 2**-9, "float16": 2**-12, "float32": 2**-17, "float64": 2**-40}
_WEIGHT_COUNT = 61


def weights(seed, name):
    """Those of a tensor's elements in the loss, which repeat."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} weights of {name}".encode()))
    return torch.randint(-3, 4, (_WEIGHT_COUNT,), generator=generator).float()


def expected(case):
    """The calls of a case, in turn. Their results are those of `case.outputs`."""
    state, calls = oracle.zero_state(case.inputs), []
    for point in case.points:
        given = {each.name: oracle.sample(each, case.seed, point) for each in case.inputs if each.role != "state"}
        results, state = _call(case, point, given, state)
        oracle.require_equal_lengths(case, state)
        calls.append(oracle.Call(point, given, results, state))
    return calls


class Allowance:
    """For each result of one call, the error that rounding explains. Each `widen` finds more of it."""

    def __init__(self, case, call, state_before):
        self._arguments, self._right = (case, call.point, call.given, state_before), call.results
        self.of, self.rounds = [torch.zeros(each.shape, dtype=torch.float64) for each in call.results], 0

    def widen(self):
        """Runs the call with some noise and with its opposite, so that every near tie falls both ways."""
        self.rounds += 1
        for sign in (1, -1):
            try:
                results, _ = _call(*self._arguments, _Noise(self.rounds, sign, self._arguments[0].gradients))
            except Unfit:  # a value went just past one of the oracle's limits
                continue
            for allowed, noisy, right in zip(self.of, results, self._right):
                if right.is_floating_point():
                    torch.maximum(allowed, MARGIN * (noisy - right).abs().nan_to_num(math.inf, math.inf), out=allowed)


def _call(case, point, given, state, noise=None):
    machine = Differentiating({}, case.wanted, noise)
    leaves = {x.name: machine.leaf({**given, **state}[x.name], x.dtype, x.name) for x in case.inputs}
    machine.functions.state = after = {name: leaves[name] for name in state}
    try:
        block = Block(case.body.statements, (*case.body.results, *case.wanted))
        found = dict(zip(block.results, run(block, {**leaves, **point}, machine)))
        terms = {name: found[name] for name in case.body.results}
        for order in range(1, case.gradients.order + 1):
            names = case.wanted if order == 1 else case.float_inputs
            grads = _gradients(case.seed, terms, [found[name] for name in names], order < case.gradients.order)
            for name, grad in zip(names, grads):  # whose last sum is rounded too
                error = noise.like(grad, dtype := _dtype(found[name])) * _sizes(grad, dtype) if noise else 0
                found[f"{'d' * order} {name}"] = grad + error
            terms = {f"d {name}": found[f"d {name}"] for name in case.float_inputs}
    except (KeyError, NameError, RuntimeError) as error:
        raise Unfit from error
    return [found[name].detach() for name in case.outputs], {name: x.detach() for name, x in after.items()}


def _gradients(seed, terms, wanted, is_differentiated):
    losses = [
        (y.flatten() * weights(seed, name)[torch.arange(y.numel()) % _WEIGHT_COUNT]).sum()
        for name, y in terms.items()
        if y.requires_grad
    ]
    if not losses or not wanted:
        return [torch.zeros_like(x) for x in wanted]
    return torch.autograd.grad(sum(losses), wanted, create_graph=is_differentiated, materialize_grads=True)


def _sizes(grad, dtype):
    """What rounding errors are relative to. Subnormal numbers lie as far apart as the smallest normal ones."""
    return grad.detach().abs().clamp(min=torch.finfo(getattr(torch, dtype)).tiny) * (grad != 0)


class _Noise:
    def __init__(self, seed, sign, wish):
        self._sizes = _NOISE if wish.has_float64 else _NOISE | {"float64": _NOISE["float32"]}
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign
        self.is_paused = False

    def like(self, x, dtype):
        """Never near 0, so that a single draw shows its effect."""
        uniform = torch.rand(x.shape, generator=self._generator, dtype=torch.float64) - 0.5
        return (uniform + 0.5 * uniform.sign()) * (self._sign * self._sizes[dtype])


class _RoundsItsGradient(torch.autograd.Function):
    """A smooth op's derivative has cancellations inside. So its error follows the `largest` gradient at its edges."""

    @staticmethod
    def forward(context, x, noise, dtype, largest):
        context.settings = noise, dtype, largest
        return x.clone()

    @staticmethod
    def backward(context, grad):
        noise, dtype, largest = context.settings
        if not noise.is_paused and grad.numel():
            sizes = _sizes(grad, dtype)
            if largest:
                largest[0] = max(largest[0], sizes.nan_to_num(0, 0).max().item())
            error = noise.like(grad, dtype) * (sizes + (largest[0] if largest else 0))
            grad = grad + error.masked_fill(sizes > torch.finfo(getattr(torch, dtype)).max / 16, math.nan)
            grad = _RoundsItsGradient.apply(grad, *context.settings)
        return grad, None, None, None


class _Functions(Functions):
    noise = None

    def matmul_by_blocks(self, x, weights):
        """Noise would take the rows off the grid on which quantising them is exact."""
        return x @ weights if self.noise else super().matmul_by_blocks(x, weights)

    def watch(self, x):
        return x if x.requires_grad else x.detach().requires_grad_()

    def grad(self, y, inputs, grad_output):
        """That of an exact value is exact too, and gets no noise. That of a rounded one rounds at each step."""
        if not y.requires_grad:
            return [torch.zeros_like(x) for x in inputs]
        if self.noise:
            self.noise.is_paused = not oracle.is_rounded(y)
        found = torch.autograd.grad(y, inputs, grad_output, create_graph=True, materialize_grads=True)
        if self.noise:
            self.noise.is_paused = False
        return found


class Differentiating(oracle.Oracle):
    """Refuses what is not finite, where no two libraries agree on whether a gradient is 0 or NaN."""

    carries_rounding = True

    def __init__(self, state, wanted=(), noise=None):
        self.functions, self._wanted, self._noise = _Functions(state), wanted, noise
        self.functions.noise = noise
        self.most_rounded *= 2 if noise else 1  # which may push a value just past the limit

    def leaf(self, x, dtype, name):
        """A tensor of its own for a variable, whose gradient is therefore not that of any other."""
        if not x.is_floating_point():
            return x
        own = x.clone() if x.requires_grad else x.detach().requires_grad_(name in self._wanted)
        own.rounded, own.stands_for = oracle.is_rounded(x), dtype
        return own

    def let(self, statement, scope):
        largest = [0] if statement.nature == "smooth" else None
        if self._noise and "F.grad(" not in statement.text:
            statement, scope = _with_a_name_for_each_use(statement, scope)
            scope = {**scope, **{name: self._marked(scope[name], largest) for name in variables(statement.text)}}
        (result,) = super().let(statement, scope)
        require(result.isfinite().all())
        if self._noise and oracle.is_rounded(result):
            result = result + self._noise.like(result, statement.dtype) * (1 + result.detach().abs())
            result.rounded = True
        result.stands_for = statement.dtype
        return [self.leaf(self._marked(result, largest), statement.dtype, statement.name)]

    def branch(self, statement, scope):
        results = super().branch(statement, scope)
        return [self.leaf(x, _dtype(x), name) for x, name in zip(results, statement.names)]

    def loop(self, statement, scope):
        results = super().loop(statement, scope)
        dtypes = [_dtype(x if i < len(statement.starts) else results[0]) for i, x in enumerate(results)]
        return list(map(self.leaf, results, dtypes, statement.names))

    def _marked(self, x, largest):
        if not self._noise or not x.requires_grad:
            return x
        marked = _RoundsItsGradient.apply(x, self._noise, _dtype(x), largest)
        marked.rounded = oracle.is_rounded(x)
        return marked


def _with_a_name_for_each_use(statement, scope):
    """The two gradients of `x - x` may be rounded differently, and then do not cancel."""
    names = {}

    def renamed(use):
        names[new := f"{use[0]}0000{len(names)}"] = scope[use[0]]
        return new

    return replace(statement, text=re.sub(r"\bv\d+\b(?!\.shape)", renamed, statement.text)), {**scope, **names}


def _dtype(x):
    return getattr(x, "stands_for", "float32")
