"""Runs a case with plain torch, sharing no code with nox, and refuses one whose result rounding could decide.

Every tensor is held as float64, int64 or bool. Floats start as small dyadic numbers, on which most ops are exact in
every type and every order. A tensor that may carry a rounding error is marked `rounded`.
"""

import contextlib
import math
import zlib

import torch
from torch.utils._pytree import tree_map

from tests.fuzz.case import run, variables

MAX_ELEMENTS = 300_000
MAX_TRIPS = 40
MAX_EXACT = 2048
MAX_ROUNDED = 32
MAX_ROUNDED_TERMS = 512


class Unfit(Exception):
    """The case is not valid, or has no single right result."""


def wide(dtype):
    return torch.float64 if "float" in dtype else torch.bool if dtype == "bool" else torch.int64


def is_rounded(tensor):
    return getattr(tensor, "rounded", False)


def extents(declared, point):
    return [eval(str(extent), {}, dict(point)) for extent in declared.shape]


def sample(declared, seed, point):
    """The data of an input at a point. A constant has the same at all."""
    shape = extents(declared, point)
    if declared.role == "state":
        return torch.zeros(shape, dtype=wide(declared.dtype))
    key = f"{seed} {declared.name} {sorted(point.items()) if declared.role == 'input' else ''}"
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    low, high = (0, 1) if declared.dtype == "bool" else (0, 6) if declared.dtype[0] == "u" else (-3, 3)
    data = torch.randint(low, high + 1, shape, generator=generator).to(wide(declared.dtype))
    if declared.flavour == "small" or declared.dtype == "bool":
        return data
    if "float" in declared.dtype:
        odd = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float64)
    else:
        limits = torch.iinfo(getattr(torch, declared.dtype))
        odd = torch.tensor([limits.min, min(limits.max, 2**63 - 1), limits.max // 3])
    chosen = odd[torch.randint(0, 3, shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < 0.08, chosen, data)


def expected(case):
    """For each call: the inputs by name, and the results."""
    state = {each.name: sample(each, case.seed, {"L": 0}) for each in case.inputs if each.role == "state"}
    calls = []
    for point in case.points:
        given = {each.name: sample(each, case.seed, point) for each in case.inputs if each.role != "state"}
        try:
            calls.append((given, run(case.body, {**given, **point}, Oracle(state))))
        except (KeyError, NameError) as error:
            raise Unfit from error
    return calls


class Oracle:
    def __init__(self, state):
        self.functions = _Functions(state)

    def evaluate(self, text, scope):
        try:
            is_large = any(scope[name].numel() > 2000 for name in variables(text))
            with _Thrifty() if is_large else contextlib.nullcontext():
                return eval(text, {"F": self.functions}, scope)
        except (RuntimeError, AssertionError, IndexError, ValueError, ZeroDivisionError, TypeError) as error:
            raise Unfit(f"{text}: {error}") from error

    def let(self, statement, scope):
        result = self.evaluate(statement.text, scope)
        _require(result.numel() <= MAX_ELEMENTS and result.ndim <= 5)
        result = result.to(wide(statement.dtype), copy=True, memory_format=torch.contiguous_format)
        operands = [scope[name] for name in variables(statement.text)]
        inherited = any(map(is_rounded, operands))
        _require(not (inherited and statement.nature == "sharp"))
        if inherited or statement.nature == "smooth":
            _require(statement.dtype in ("float32", "float64"))
            _require(not any((x.abs() > MAX_ROUNDED).any() for x in (*operands, result) if x.is_floating_point()))
            _require(all(x.numel() <= MAX_ROUNDED_TERMS * max(result.numel(), 1) for x in operands if is_rounded(x)))
            result.rounded = True
        elif "float" in statement.dtype:
            finite = result[result.isfinite()]
            _require(((finite.abs() <= MAX_EXACT) & (finite * 4 % 1 == 0)).all())
            _require((finite.to(getattr(torch, statement.dtype)) == finite).all())
        elif statement.dtype == "uint64":
            _require((result >= 0).all())
        else:
            result = result.to(getattr(torch, statement.dtype)).to(result.dtype)
        return [result]

    def branch(self, statement, scope):
        return run(statement.then if self.evaluate(statement.condition, scope) else statement.otherwise, scope, self)

    def loop(self, statement, scope):
        carries, count = [scope[name] for name in statement.starts], len(statement.starts)
        limits = {(carry, axis): limit for carry, axis, limit in statement.growth}
        stacks = [[] for _ in statement.names[count:]]
        _require(all(carries[carry].shape[axis] <= limit for (carry, axis), limit in limits.items()))
        trips = int(self.evaluate(statement.trips, scope))
        _require(trips <= MAX_TRIPS)
        for trip in range(trips):
            inner = {**scope, **dict(zip(statement.carries, carries)), statement.counter: torch.tensor(trip)}
            results = run(statement.body, inner, self)
            for i, (old, new) in enumerate(zip(carries, results)):
                _require(old.ndim == new.ndim and not is_rounded(new))
                for axis, (before, after) in enumerate(zip(old.shape, new.shape)):
                    _require(after <= limits[i, axis] if (i, axis) in limits else after == before)
            carries = results[:count]
            for stack, value in zip(stacks, results[count:]):
                _require(value.shape == carries[0].shape and not is_rounded(value))
                stack.append(value)
            if statement.ends_by_data and not results[-1]:
                break
        # What is collected has the type and shape of the first carry, which tells those of an empty stack.
        empty = carries[0].new_zeros((0, *carries[0].shape))
        return [*carries, *(torch.stack(stack) if stack else empty for stack in stacks)]


class _Thrifty(torch.overrides.TorchFunctionMode):
    """Refuses a call on large tensors before it fills the machine's memory with its result."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def hollow(item):
            return item.to("meta") if isinstance(item, torch.Tensor) else item

        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # no tensor, or one that data sizes
            _require(function(*tree_map(hollow, args), **(kwargs or {})).numel() <= 10 * MAX_ELEMENTS)
        return function(*args, **(kwargs or {}))


class _Functions:
    """torch, with what nox defines where torch refuses or has another name."""

    def __init__(self, state):
        self.state = state

    def __getattr__(self, name):
        return getattr(torch.nn.functional if hasattr(torch.nn.functional, name) else torch, name)

    def get_state(self, key):
        return self.state[key]

    def set_state(self, key, value, growing=False):
        _require(value.shape[growing:] == self.state[key].shape[growing:] and (not growing or len(value) <= 64))
        self.state[key] = value
        return value

    def cast(self, x, dtype):
        if x.is_floating_point() and "int" in dtype:  # the value of a float that does not fit is unspecified
            limits = torch.iinfo(getattr(torch, dtype))
            _require(((x >= limits.min) & (x <= MAX_EXACT) & (x <= float(limits.max))).all())
        return x.to(wide(dtype))

    def bitcast(self, x, dtype):
        return x

    def shape_of(self, x):
        return torch.tensor(x.shape, dtype=torch.int64)

    def slice_axis(self, x, dim, start, end, step):
        ends = [None if bound is None else int(bound) for bound in (start, end)]
        return x.index_select(dim, torch.tensor(range(x.shape[dim])[slice(*ends, step)], dtype=torch.int64))

    def compress(self, x, condition, dim):
        return x.index_select(dim, condition.nonzero()[:, 0])

    def amax(self, x, dim, keepdim):
        return x.amax(dim, keepdim) if x.numel() or not x.is_floating_point() else x.sum(dim, keepdim) - math.inf

    def amin(self, x, dim, keepdim):
        return x.amin(dim, keepdim) if x.numel() or not x.is_floating_point() else x.sum(dim, keepdim) + math.inf

    def sum(self, x, dim=None, keepdim=False, dtype=None):
        return x.sum(dim, keepdim)

    def prod(self, x, dim, keepdim, dtype):
        return x.prod(dim, keepdim)

    def cumsum(self, x, dim, dtype):
        return x.cumsum(dim)

    def cumprod(self, x, dim, dtype):
        return x.cumprod(dim)

    def div(self, a, b, rounding_mode):
        return self._divide(lambda x, y: torch.div(x, y, rounding_mode=rounding_mode), a, b)

    def remainder(self, a, b):
        return self._divide(torch.remainder, a, b)

    def fmod(self, a, b):
        return self._divide(torch.fmod, a, b)

    def _divide(self, function, a, b):
        b = torch.as_tensor(b)
        _require(not ((a == -(2**63)) & (b == -1)).any())  # it would stop the process
        return torch.where(b == 0, 0, function(a, torch.where(b == 0, 1, b)))

    def scatter(self, x, dim, index, source):
        _require(torch.zeros(x.shape).scatter_add(dim, index, torch.ones(index.shape)).le(1).all())
        return x.scatter(dim, index, source)


def _require(holds):
    if not holds:
        raise Unfit
