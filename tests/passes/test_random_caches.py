"""Random programs that append to two states, in and out of control flow, against the reference.

`python -m tests.passes.test_random_caches FIRST LAST [BACKEND]` runs more seeds.
"""

import functools
import random
import sys

import pytest
import torch

import nox
from tests.graph.flow import cond

CAPACITY = 24


class Program:
    """Most moves continue the newest value of a cache. The rest use an older one, or the other cache, or crop."""

    def __init__(self, rng, axis, x, flags):
        self.rng, self.axis, self.x, self.flags = rng, axis, x, flags

    def summary(self, value):
        """One row that depends on every element and on its position."""
        weights = nox.arange(value.shape[self.axis]).reshape([-1 if i == self.axis else 1 for i in range(3)]) + 1
        return (value * weights).sum(self.axis, True) % 101

    def block(self, tips, seen, depth):
        """The newest values after a few moves. `seen` gains every value that is still in scope."""
        rng, tips = self.rng, list(tips)
        for _ in range(rng.randint(1, 3)):
            i, move = (
                rng.randrange(2),
                rng.choice(["append"] * 4 + ["stray", "view"] + ["if", "loop"] * 2 * (depth < 2)),
            )
            if move == "append":
                tips[i] = self.append(tips[i], seen)
            elif move == "stray":
                seen.append(self.append(rng.choice(seen), seen))
                tips[i] = rng.choice([tips[i]] * 3 + [rng.choice(seen), tips[i].slice_axis(self.axis, 1, CAPACITY)])
            elif move == "view":
                other = (self.axis + 1) % 3
                longer = nox.cat([each.transpose(self.axis, other) for each in (tips[i], self.x)], other)
                tips[i] = longer.transpose(self.axis, other)
            elif move == "if":
                sides = [functools.partial(self.side, tips, seen, depth)] * 2
                *tips, extra = cond(self.flags[rng.randrange(4)] > 0, *sides)
                seen.append(extra)
            else:
                tips = self.loop(tips, seen, depth)
            seen += tips
        return tips

    def append(self, value, seen):
        parts = [self.rng.choice([self.x, self.summary(self.rng.choice(seen))]) for _ in range(self.rng.randint(1, 2))]
        return nox.cat([value, *parts], self.axis)

    def side(self, tips, seen, depth):
        seen = list(seen)
        return *(self.block(tips, seen, depth + 1) if self.rng.random() < 0.7 else tips), self.rng.choice(seen)

    def loop(self, tips, seen, depth):
        rng, loop = self.rng, nox.Loop(self.flags[self.rng.randrange(4)])
        loop.init_inputs = [*tips, rng.choice(seen)]
        for carry in range(3):
            loop.grow(carry, self.axis, rng.choice([CAPACITY - 4, 2 * CAPACITY]))
        with loop, loop.body() as body:
            inner = [*seen, *body.inputs]
            following = self.block(list(body.inputs)[:2], inner, depth + 1)
            for value in (*following[:: rng.choice([1, 1, 1, 1, -1])], rng.choice(inner)):
                body.add_output(value)
        seen.append(loop.outputs[2])
        return loop.outputs[:2]


def outcome(module, inputs):
    try:
        results = dict(module(*inputs))
    except (nox.DomainError, nox.InputError):
        results = None
    return results, dict(module.state)


def compare(seed, **options):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    axis = rng.randrange(3)

    def shape(length, batch="batch"):
        return (*(batch, 2)[:axis], length, *(batch, 2)[axis:])

    states = {name: nox.Tensor(name, shape(f"{name}_past"), "int64") for name in "ab"}
    domain = {"batch": (1, 3), "new": (0, 2), "a_past": (0, CAPACITY), "b_past": (0, CAPACITY)}
    with nox.Graph(domain=domain, state_tensors=states) as graph:
        x, flags = graph.add_input(nox.Tensor("x", shape("new"), "int64")), nox.Tensor("flags", (5,), "int64")
        program, seen = Program(rng, axis, x, graph.add_input(flags)), [graph.get_state(name) for name in states]
        tips = program.block(seen, seen, 0)
        if seed % 3 == 2:  # a last branch may replace them
            sides = [lambda: tuple(program.append(tip, seen) for tip in tips), lambda: tuple(rng.sample(seen, 2))]
            tips = cond(flags[0] > 0, *rng.sample(sides, 2))
        for name, value in zip(states, tips):
            graph.set_state(name, value)
        graph.add_output(sum(map(program.summary, rng.sample(seen, 3))), "summary")
        graph.add_output(rng.choice(seen), "whole")
        graph.add_output(flags.index_select(0, flags[4:]), "fails_late")
    modules = nox.compile(graph, **options), nox.compile(graph, backend="reference")
    for _ in range(3):
        batch, past = rng.randint(1, 3), {f"{name}_past": rng.randint(0, 2) for name in states}
        for module in modules:
            module.reset_state(**past)
        for _ in range(4):
            inputs = [torch.randint(1, 99, shape(rng.randint(0, 2), batch), generator=generator)]
            inputs.append(torch.tensor([*(rng.randint(0, 2) for _ in range(4)), rng.choice([0, 0, 0, 9])]))
            torch.testing.assert_close(*(outcome(module, inputs) for module in modules))
    return sum(slot.growing_axis is not None for slot in modules[0].compiled.executable.state_slots)


@pytest.mark.parametrize(("backend", "seeds"), [("c", range(4)), ("triton", range(8, 9))])
def test_random_appends_match_the_reference(backend, seeds):
    assert sum(compare(seed, backend=backend, debug=seed % 2 == 0) for seed in seeds), "no state lay in place"


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        print(number, compare(number, backend=(*sys.argv[3:], "c")[0], debug=number % 2 == 0), flush=True)
