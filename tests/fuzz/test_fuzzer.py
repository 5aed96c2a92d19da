"""The fuzzer reaches everything, and reports what it meets."""

import itertools
import subprocess
import sys

import pytest

import nox
from nox.compiler import passes
from nox.graph.freeze import freeze
from nox.ir.control import Check, If, Loop, ReadDim
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ops import conv, conv_gradients, elementwise, external, marks, primitive, views
from tests.fuzz import checks, generator, planted, shrinker, subject
from tests.fuzz.workers import ROOT, Died, Worker

ABSTRACT = {primitive.ViewPrimitive, primitive.Decoder, primitive.Templated, conv.ConvGradient}
UNREACHABLE = {external.Transfer, conv_gradients.SizedConv}  # one needs a second device; one never enters a graph
UNREACHABLE |= {marks.CustomGradient, marks.Upstream}  # only an autograd.Function makes them, and no back end sees them
WITH_MANY_FORMS = ["convert", "unary", "smooth", "integer", "select"]
LOWERED = ["attend", "multiply_by_quantised", "tied_table", "state"]  # passes make some primitives of these
WITH_GRADIENTS = ["convolve", "attend detach"]


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


@pytest.mark.slow
def test_the_generator_reaches_every_primitive_scalar_op_and_type(monkeypatch):
    primitives = {kind for kind in subclasses(primitive.Primitive) if kind.__module__.startswith("nox.ops.")}
    missing = {*primitives, Check, If, Loop, ReadDim, external.Custom, *SCALAR_OPS, *nox.DataType}
    missing -= ABSTRACT | UNREACHABLE

    def note(function):
        for node in function.body.walk():
            missing.difference_update([type(node.op), *(value.dtype for value in node.outputs)])
            missing.discard(isinstance(node.op, elementwise.Map) and node.op.op)
        return function

    monkeypatch.setattr(passes, "lower", lambda function, *rest, lower=passes.lower: lower(note(function), *rest))
    for seed in range(40):
        moves = [(move, False) for move in (WITH_MANY_FORMS + LOWERED if seed else generator.BY_NAME)]
        for move, gradients in moves + [(move, True) for move in WITH_GRADIENTS]:
            if missing:
                steps = (30, 30) if move in WITH_MANY_FORMS else (3, 3)
                graph = subject.build(generator.generate(seed, 1, 0, [move], steps, gradients))
                note(freeze(graph))
                if move in LOWERED:
                    nox.plan(graph, backend="c")
    assert not missing, missing


def test_a_seed_always_gives_the_same_case():
    assert generator.generate(7, 2, large=0) == generator.generate(7, 2, large=False) != generator.generate(8, 2)


def test_a_mismatch_is_shrunk_to_a_few_lines(monkeypatch):
    def failure(case):
        return checks.examine(case, "reference")[0]

    right = views.Slice.evaluate
    monkeypatch.setattr(views.Slice, "evaluate", lambda op, x: right(op, x)[::-1].copy() if x.ndim else x)
    cases = (generator.generate(seed, only=["slice_axis unary permute"]) for seed in itertools.count())
    case = next(filter(failure, cases))
    small, message = shrinker.shrink(case, failure(case), failure)
    assert message.startswith("mismatch")
    assert len(small.body.lines()) <= 8 < len(case.body.lines())


def test_an_error_is_not_shrunk_into_that_of_another_op():
    def failure(case):
        return "ShapeError: flip: no fit" if ".flip(" in str(case) else "ShapeError: loop: no fit"

    cases = (generator.generate(seed, 1, large=0) for seed in itertools.count())
    case = next(each for each in cases if ".flip(" in str(each))
    small, message = shrinker.shrink(case, failure(case), failure)
    assert message == failure(case) == failure(small)
    assert len(small.body.lines()) < len(case.body.lines())


def test_a_worker_outlives_a_crash_and_a_hang():
    with Worker({"TRITON_INTERPRET": "0"}) as worker:
        with pytest.raises(Died, match=r"crash: exit status -11\n.*Segmentation fault"):
            worker.call("ctypes.string_at", 0)
        assert worker.call("math.gcd", 12, 18) == 6
        with pytest.raises(ZeroDivisionError):
            worker.call("operator.truediv", 1, 0)
        worker.patience_seconds = 0.1
        with pytest.raises(Died, match="hang"):
            worker.call("signal.pause")


def test_the_command_names_each_seed_that_hangs_and_goes_on():
    command = [sys.executable, "-m", "tests.fuzz", "--seed=5", "--graphs=8", "--jobs=1", "--hang-seconds=0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "failing seeds: [5, 6]" in done.stdout


@pytest.mark.parametrize("fault", planted.FAULTS, ids=lambda fault: fault.name)
def test_a_fault_can_still_be_planted(fault):
    source = (ROOT / fault.path).read_text()
    assert fault.planted_in(source) != source
