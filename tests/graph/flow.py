"""If and Loop as functions, which keeps the tests' programs short."""

import nox
from tests.support import as_tuple

INT, BOOL = ((), "int64"), ((), "bool")


def cond(condition, then, otherwise):
    with nox.If(condition) as branch:
        for opener, function in ((branch.then, then), (branch.else_, otherwise)):
            with opener() as graph:
                for result in as_tuple(function()):
                    graph.add_output(result)
    return branch.outputs


def repeat(iterations, starts, step, grow=None):
    """`step` takes the loop and the carries, and gives their next values."""
    loop = nox.Loop(iterations)
    loop.init_inputs = starts
    if grow:
        loop.grow(*grow)
    with loop, loop.body() as body:
        for result in as_tuple(step(loop, *body.inputs)):
            body.add_output(result)
    return loop.outputs


def lists(outputs):
    return [tensor.tolist() for tensor in outputs.values()]
