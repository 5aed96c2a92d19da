"""A graph in the making. Each statement is run by the oracle as it is added, so only valid ones stay.

Shapes are known by their values at the points of the case. Two extents that agree at all of them may be used as equal,
whether or not nox can prove it.
"""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass

from tests.fuzz import autograd, oracle
from tests.fuzz.case import Block, Input, Let, Unfit, run

FLOATS = ("float32",) * 6 + ("float64", "float16", "bfloat16")
INTEGERS = ("int64",) * 4 + ("int32", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
DTYPES = FLOATS * 2 + INTEGERS + ("bool",) * 2

_INPUT_EXTENTS = ("N", "N", "N", "M", "M", "K", "2 * N", "M + 1", 1, 2, 3, 4, 6, 8)
_STATE_SHAPES = "state shapes"  # in a scope, under a key that no variable can have


@dataclass(frozen=True)
class Extent:
    text: str
    values: tuple  # at each point that reaches the statement

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    rank: int

    def __str__(self):
        return self.name


class Draft:
    def __init__(self, rng, case, serials, repertoire):
        self.rng, self.case, self.serials, self.repertoire = rng, case, serials, repertoire
        self.inputs, self.statements, self.pool = [], [], []
        self.scopes = [dict(point) for point in case.points]  # of the points that reach the open block
        self.points = list(case.points)
        self.depth = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def any_dtype(self):
        return self.rng.choice(FLOATS if self.case.gradients and self.chance(0.8) else DTYPES)

    def name(self):
        return f"v{next(self.serials)}"

    def shape(self, x):
        sizes = zip(*(scope[x.name].shape for scope in self.scopes))
        return [Extent(f"{x}.shape[{axis}]", values) for axis, values in enumerate(sizes)]

    def extent(self, text):
        return Extent(str(text), tuple(self.values(str(text))))

    def values(self, text):
        return [machine.evaluate(text, scope) for scope, machine in self._machines()]

    def any_extent(self):
        large = self.chance(0.1)
        return self.extent(self.rng.choice((16, 17, 33, 64, 70) if large else _INPUT_EXTENTS))

    def pick(self, rank=0, dtypes=None):
        """A variable of at least this rank, more often a recent one, and cast if it has none of the types."""
        fitting = [x for x in self.pool if x.rank >= rank]
        if self.case.gradients and self.chance(0.7):
            fitting = [x for x in fitting if "float" in x.dtype]
        if not fitting:
            fitting = [self.like([self.any_extent() for _ in range(max(rank, self.rng.randint(1, 3)))], None, True)]
        x = fitting[-1] if self.chance(0.55) else self.rng.choice(fitting[-6:] if self.chance(0.6) else fitting)
        return x if dtypes is None or x.dtype in dtypes else self.cast(x, self.rng.choice(dtypes))

    def axis(self, x):
        if not x.rank:
            raise Unfit
        return self.rng.randrange(x.rank)

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        return self.let(f"F.cast({x}, {dtype!r})", dtype, "plain" if "float" in dtype else "sharp")

    def like(self, shape, dtype, fresh=False, finite=False, constant=False, flavour=None):
        """A variable of this shape: an old one, a new input or constant, or one computed from positions."""
        dtype, wanted = dtype or self.any_dtype(), [extent.values for extent in shape]
        alike = [x for x in self.pool if [extent.values for extent in self.shape(x)] == wanted]
        if alike and not (fresh or finite or flavour) and self.chance(0.75):
            return self.cast(self.rng.choice(alike), dtype)
        if max((math.prod(sizes) for sizes in zip(*wanted)), default=1) > oracle.MAX_ELEMENTS:
            raise Unfit
        known = {values: values[0] for values in wanted if len(set(values)) == 1}
        known.update({tuple(eval(str(n), {}, dict(p)) for p in self.points): n for n in _INPUT_EXTENTS})
        is_trained = self.case.gradients and "float" in dtype
        if all(values in known for values in wanted):
            declared = tuple(known[values] for values in wanted)
            is_constant = all(isinstance(n, int) for n in declared) and not fresh and (constant or self.chance(0.5))
            flavour = flavour or ("small" if finite or self.chance(0.8) else "special" if "float" in dtype else "wide")
            if is_trained:
                is_constant, flavour = is_constant and self.chance(0.4), "small"
            return self.declare(Input(self.name(), declared, dtype, "constant" if is_constant else "input", flavour))
        numel = " * ".join(f"({extent})" for extent in shape)
        if is_trained:
            table = self.declare(Input(self.name(), (11,), dtype))
            return self.let(f"{table}[F.arange({numel}) * 7 % 11].reshape({spell(shape)})", dtype)
        return self.cast(self.let(f"(F.arange({numel}) * 7 % 5).reshape({spell(shape)})", "int64"), dtype)

    def declare(self, declared):
        if any(math.prod(oracle.extents(declared, point)) > oracle.MAX_ELEMENTS for point in self.case.points):
            raise Unfit
        self.inputs.append(declared)
        self.pool.append(Variable(declared.name, declared.dtype, len(declared.shape)))
        self._supply_inputs()
        return self.pool[-1]

    def let(self, text, dtype, nature="plain"):
        return self.add(Let(self.name(), text, dtype, nature), [dtype])[0]

    def add(self, statement, dtypes):
        """Runs a statement at each point, and keeps it if it is valid at all."""
        block = Block((statement,), statement.names)
        machines = [machine for _, machine in self._machines()]
        results = [run(block, scope, machine) for scope, machine in zip(self.scopes, machines)]
        if len({tuple(tensor.ndim for tensor in tensors) for tensors in results}) > 1:
            raise Unfit
        for scope, tensors, machine in zip(self.scopes, results, machines):
            scope.update(zip(statement.names, tensors))
            scope[_STATE_SHAPES] = {key: x.shape for key, x in machine.functions.state.items()}
        made = [Variable(*each) for each in zip(statement.names, dtypes, (tensor.ndim for tensor in results[0]))]
        self.statements.append(statement)
        self.pool += made
        return made

    def attempt(self, move):
        """Makes a move, or leaves no trace of it."""
        lengths = [(items, len(items)) for items in (self.inputs, self.statements, self.pool)]
        state_shapes = [scope.get(_STATE_SHAPES, {}) for scope in self.scopes]
        try:
            move(self)
        except Unfit:
            for items, length in lengths:
                del items[length:]
            for scope, shapes in zip(self.scopes, state_shapes):
                scope[_STATE_SHAPES] = shapes
            return False
        return True

    @contextmanager
    def nested(self, reached):
        """Opens a block for the points that reach it, or for all if none does, and yields its statements."""
        outer = self.statements, self.pool, self.scopes, self.points
        reached = list(reached) if any(reached) else [True] * len(self.scopes)
        self.statements, self.pool = [], list(self.pool)
        self.scopes = [dict(scope) for scope in itertools.compress(self.scopes, reached)]
        self.points = list(itertools.compress(self.points, reached))
        self.depth += 1
        try:
            yield self.statements
        finally:
            self.statements, self.pool, self.scopes, self.points = outer
            self.depth -= 1
            self._supply_inputs()

    def _machines(self):
        """What the state will hold is not yet known. Its first lengths are made up, and writes change them."""
        machine = autograd.Differentiating if self.case.gradients else oracle.Oracle
        for scope, point in zip(self.scopes, self.points):
            state = oracle.zero_state(self.inputs, 5 + 2 * self.case.points.index(point))
            shapes = scope.get(_STATE_SHAPES, {})
            yield scope, machine({key: x.new_zeros(shapes.get(key, x.shape)) for key, x in state.items()})

    def _supply_inputs(self):
        for scope, point in zip(self.scopes, self.points):
            for declared in self.inputs:
                if declared.name not in scope and declared.role != "state":
                    scope[declared.name] = oracle.sample(declared, self.case.seed, point)


def spell(shape):
    return f"[{', '.join(map(str, shape))}]"
