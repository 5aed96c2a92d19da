"""A random graph as data. Its expressions are Python text, which means the same with `F` as nox or as torch."""

import re
from dataclasses import dataclass, field

MAX_LENGTH = 40
"""Of a loop, and of an axis that grows."""

_VARIABLE = re.compile(r"\bv\d+\b")


class Unfit(Exception):
    """The case is not valid, or has no single right result."""


@dataclass(frozen=True)
class Input:
    """An input, a constant or a piece of state. Its extents are ints, or text over the dims.

    Its numbers are "small"; or "special", with NaN and infinities among them; or "wide", with the ends of an integer
    type; or any that fit in "bytes" or "nibbles".
    """

    name: str
    shape: tuple
    dtype: str
    role: str = "input"
    flavour: str = "small"

    @property
    def lengths(self):
        """The axes on which state may change its extent, and the dim of each."""
        return {axis: n for axis, n in enumerate(self.shape) if self.role == "state" and isinstance(n, str)}


@dataclass(frozen=True)
class Let:
    """`nature` says how the op treats rounding errors.

    A "plain" one makes none on small dyadic numbers and passes on those it gets. A "smooth" one makes some. A "sharp"
    one would magnify them without limit, so its operands must be exact.
    """

    name: str
    text: str
    dtype: str
    nature: str = "plain"

    @property
    def names(self):
        return (self.name,)

    def lines(self):
        return [f"{self.name} = {self.text}"]


@dataclass(frozen=True)
class Block:
    statements: tuple
    results: tuple

    def lines(self):
        return [*(line for each in self.statements for line in each.lines()), f"return {', '.join(self.results)}"]


@dataclass(frozen=True)
class Branch:
    names: tuple
    condition: str
    then: Block
    otherwise: Block

    def lines(self):
        head = f"{', '.join(self.names)} = if {self.condition}:"
        return [head, *_indented(self.then), "else:", *_indented(self.otherwise)]


@dataclass(frozen=True)
class Loop:
    """The body gives the next carries, then the values to collect, and then, if `ends_by_data`, whether to go on."""

    names: tuple
    iterations: str
    counter: str
    carries: tuple
    starts: tuple
    body: Block
    ends_by_data: bool = False
    growth: tuple = ()  # (a carry's place or a state's key, axis)
    declares_growth: bool = True

    def lines(self):
        carried = ", ".join(f"{carry}={start}" for carry, start in zip(self.carries, self.starts))
        notes = " while the last result holds" * self.ends_by_data
        notes += f" growing {self.growth}{' unannounced' * (not self.declares_growth)}" * bool(self.growth)
        head = f"{', '.join(self.names)} = for {self.counter} in range({self.iterations}) with {carried}{notes}:"
        return [head, *_indented(self.body)]


@dataclass(frozen=True)
class Gradients:
    """Asks for the gradients of a weighted sum of the float results, and at order 2 for those of such a sum of them."""

    order: int = 1
    pressure: float = 0
    shows_results: bool = True  # without which the backward pass alone decides what is kept
    intermediates: tuple = ()  # variables whose gradients are each asked for in a call of their own
    has_float64: bool = True  # an ONNX model has float32 in its place


@dataclass(frozen=True)
class Case:
    """One compilation, which is called at each point in turn."""

    seed: int
    ranges: dict
    points: tuple
    joint_limit: int | None = None  # on N * M
    options: dict = field(default_factory=dict)
    inputs: tuple = ()
    body: Block = Block((), ())
    gradients: Gradients | None = None

    @property
    def float_inputs(self):
        """With the state, as a call finds it."""
        return [each.name for each in self.inputs if each.role != "constant" and "float" in each.dtype]

    @property
    def wanted(self):
        made = {name for statement in self.body.statements for name in statement.names}
        return [*self.float_inputs, *(name for name in self.gradients.intermediates if name in made)]

    @property
    def outputs(self):
        """The results, where "d v3" is the gradient of v3, and "dd v3" its second."""
        if not self.gradients:
            return list(self.body.results)
        shown = self.body.results if self.gradients.shows_results or not self.float_inputs else ()
        second = self.float_inputs if self.gradients.order == 2 else ()
        return [*shown, *(f"d {name}" for name in self.wanted), *(f"dd {name}" for name in second)]

    def __str__(self):
        limit = "" if self.joint_limit is None else f" with N * M <= {self.joint_limit}"
        head = [f"seed {self.seed}: {self.ranges}{limit}, options {self.options}", f"called at {list(self.points)}"]
        head += [str(self.gradients)] if self.gradients else []
        inputs = [f"{each.name} = {each.role} {each.dtype}{list(each.shape)} ({each.flavour})" for each in self.inputs]
        return "\n".join([*head, *inputs, *self.body.lines()])


def require(holds):
    if not holds:
        raise Unfit


def variables(text):
    """The variables that a piece of text mentions."""
    return list(dict.fromkeys(_VARIABLE.findall(text)))


def run(block, scope, machine):
    """The results of a block. The machine gives each kind of statement its meaning."""
    scope = dict(scope)
    for statement in block.statements:
        step = {Let: machine.let, Branch: machine.branch, Loop: machine.loop}[type(statement)]
        scope.update(zip(statement.names, step(statement, scope), strict=True))
    return [scope[name] for name in block.results]


def _indented(block):
    return [f"    {line}" for line in block.lines()]
