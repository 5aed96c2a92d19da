"""Runs a case with plain torch, sharing no code with nox, and refuses one whose result rounding could decide.

Every tensor is held as float64, int64 or bool. Floats start as small dyadic numbers, on which most ops are exact in
every type and every order. A tensor that may carry a rounding error is marked `rounded`.
"""

import contextlib
import math
import zlib
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map

from tests.fuzz.case import MAX_LENGTH, Unfit, require, run, variables
from tests.fuzz.definitions import MAX_EXACT, Functions, wide

MAX_ELEMENTS = 300_000
MAX_ROUNDED = 32
MAX_ROUNDED_TERMS = 512


def is_rounded(tensor):
    return getattr(tensor, "rounded", False)


def extents(declared, point):
    return [eval(str(extent), {}, dict(point)) for extent in declared.shape]


def sample(declared, seed, point):
    """The data of an input at a point. A constant has the same at all."""
    shape = extents(declared, point)
    key = f"{seed} {declared.name} {sorted(point.items()) if declared.role == 'input' else ''}"
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    low, high = (0, 1) if declared.dtype == "bool" else (0, 6) if declared.dtype[0] == "u" else (-3, 3)
    if count := {"bytes": 256, "nibbles": 16}.get(declared.flavour):
        low, high = (-count // 2, count // 2 - 1) if low else (0, count - 1)
    data = torch.randint(low, high + 1, shape, generator=generator).to(wide(declared.dtype))
    if declared.flavour not in ("special", "wide") or declared.dtype == "bool":
        return data
    if "float" in declared.dtype:
        odd = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float64)
    else:
        limits = torch.iinfo(getattr(torch, declared.dtype))
        odd = torch.tensor([limits.min, min(limits.max, 2**63 - 1), limits.max // 3])
    chosen = odd[torch.randint(0, 3, shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < 0.08, chosen, data)


def zero_state(inputs, length=0):
    return {
        each.name: torch.zeros(extents(each, dict.fromkeys(each.lengths.values(), length)), dtype=wide(each.dtype))
        for each in inputs
        if each.role == "state"
    }


@dataclass(frozen=True)
class Call:
    point: dict
    given: dict
    results: list
    state: dict  # afterwards


def expected(case, machine=None):
    """The calls of a case, in turn."""
    state, calls = zero_state(case.inputs), []
    for point in case.points:
        given = {each.name: sample(each, case.seed, point) for each in case.inputs if each.role != "state"}
        try:
            calls.append(
                Call(point, given, run(case.body, {**given, **point}, (machine or Oracle)(state)), dict(state))
            )
        except (KeyError, NameError) as error:
            raise Unfit from error
        require_equal_lengths(case, state)
    return calls


def require_equal_lengths(case, state):
    lengths = {(dim, state[each.name].shape[axis]) for each in case.inputs for axis, dim in each.lengths.items()}
    require(len(lengths) == len(dict(lengths)))


class Oracle:
    most_rounded = MAX_ROUNDED
    carries_rounding = False  # a loop can magnify an error past any fixed tolerance

    def __init__(self, state):
        self.functions = Functions(state)

    def evaluate(self, text, scope):
        try:
            is_large = any(scope[name].numel() > (2000 if scope["N"] > 99 else 60_000) for name in variables(text))
            with _Thrifty() if is_large else contextlib.nullcontext():
                return eval(text, {"F": self.functions}, scope)
        except (
            RuntimeError,
            AssertionError,
            IndexError,
            ValueError,
            ZeroDivisionError,
            TypeError,
            MemoryError,
        ) as error:
            raise Unfit(f"{text}: {error}") from error

    def let(self, statement, scope):
        result = self.evaluate(statement.text, scope)
        require(result.numel() <= MAX_ELEMENTS and result.ndim <= 5)
        result = result.to(wide(statement.dtype), copy=True, memory_format=torch.contiguous_format)
        operands = [scope[name] for name in variables(statement.text)]
        inherited = any(map(is_rounded, operands))
        require(not (inherited and statement.nature == "sharp"))
        if inherited or statement.nature == "smooth":
            require(statement.dtype in ("float32", "float64"))
            # An infinity would turn the rounding error of a 0 into a sign.
            sizes = [x.abs() for x in (*operands, result) if x.is_floating_point()]
            require(not any(((x > self.most_rounded) & (inherited | x.isfinite())).any() for x in sizes))
            require(all(x.numel() <= MAX_ROUNDED_TERMS * max(result.numel(), 1) for x in operands if is_rounded(x)))
            result.rounded = True
        elif "float" in statement.dtype:
            finite = result[result.isfinite()]
            require(((finite.abs() <= MAX_EXACT) & (finite * 4 % 1 == 0)).all())
            require((finite.to(getattr(torch, statement.dtype)) == finite).all())
        elif statement.dtype == "uint64":
            require((result >= 0).all())
        else:
            result = result.to(getattr(torch, statement.dtype)).to(result.dtype)
        return [result]

    def branch(self, statement, scope):
        return run(statement.then if self.evaluate(statement.condition, scope) else statement.otherwise, scope, self)

    def loop(self, statement, scope):
        carries, count = [scope[name] for name in statement.starts], len(statement.starts)
        stacks = [[] for _ in statement.names[count:]]
        require(all(carries[i].shape[axis] <= MAX_LENGTH for i, axis in statement.growth if isinstance(i, int)))
        iterations = int(self.evaluate(statement.iterations, scope))
        require(iterations <= MAX_LENGTH)
        for iteration in range(iterations):
            inner = {**scope, **dict(zip(statement.carries, carries)), statement.counter: torch.tensor(iteration)}
            results = run(statement.body, inner, self)
            for i, (old, new) in enumerate(zip(carries, results)):
                require(old.ndim == new.ndim and (self.carries_rounding or not is_rounded(new)))
                for axis, (before, after) in enumerate(zip(old.shape, new.shape)):
                    require(after <= MAX_LENGTH if (i, axis) in statement.growth else after == before)
            carries = results[:count]
            for stack, value in zip(stacks, results[count:]):
                require(value.shape == carries[0].shape and (self.carries_rounding or not is_rounded(value)))
                stack.append(value)
            if statement.ends_by_data and not results[-1]:
                break
        # What is collected has the type and shape of the first carry, which tells those of an empty stack.
        empty = carries[0].new_zeros((0, *carries[0].shape))
        stacked = [torch.stack(stack) if stack else empty for stack in stacks]
        for tensor, stack in zip(stacked, stacks):
            tensor.rounded = any(map(is_rounded, stack))
        return [*carries, *stacked]


class _Thrifty(torch.overrides.TorchFunctionMode):
    """Refuses a call on large tensors before it fills the machine's memory with its result."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def hollow(item):
            return item.to("meta") if isinstance(item, torch.Tensor) else item

        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # no tensor, or one that data sizes
            require(function(*tree_map(hollow, args), **(kwargs or {})).numel() <= 10 * MAX_ELEMENTS)
        return function(*args, **(kwargs or {}))
