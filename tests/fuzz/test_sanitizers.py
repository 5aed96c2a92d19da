"""A slice of `python -m tests.fuzz --sanitize`, and proof that it sees an overrun inside the arena."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import nox
from nox.codegen.c import template
from nox.codegen.c.body import CBody
from nox.codegen.export.unit import Unit
from tests.fuzz import checks, generator, sanitizers
from tests.fuzz.workers import Died, Worker
from tests.support import N, trace

HERE = "tests.fuzz.test_sanitizers"
TEMPLATE_MOVES = ["project", "convolve_widely", "attend", "suppress", "reduce_segments", "attend_in_segments"]
TEMPLATE_MOVES += ["multiply_quantised", "multiply_by_quantised", "quantised_conv", "along_rows", "walk_trees"]
TEMPLATE_MOVES += [*["attend_to_cache"] * 4, "multiply_by_blocks", "multiply_by_widened"]
TEMPLATE_MOVES += ["multiply_by_given", "multiply_both_ways", *["invert_bottleneck"] * 4]
GRADIENT_MOVES = ["attend", "convolve_by_given"]


@pytest.fixture(scope="module")
def worker():
    if not (environment := sanitizers.environment()):
        pytest.skip("the C compiler has no sanitizer runtime")
    with Worker(environment | {"TRITON_INTERPRET": "0"}) as worker:
        yield worker


def examine_templates(case):
    """What is wrong, and the templates that the case never reached."""
    with mock.patch("nox.codegen.c.printed.print_template", wraps=template.print_template) as printer:
        message, _ = checks.examine(case, "sanitized c")
    reached = {type(call.args[0].kernel.template.op) for call in printer.call_args_list}
    return message, [kind.__name__ for kind in template.TEMPLATES._templates if kind not in reached]


@pytest.mark.slow
def test_no_template_leaves_its_buffers(worker):
    """Which template a move reaches depends on what it draws, so it takes cases until all have run."""
    left = None
    for seed in range(4, 10):
        cases = [
            generator.generate(seed, len(moves), large=0, only=moves, steps=(1, 1), gradients=moves is GRADIENT_MOVES)
            for moves in (TEMPLATE_MOVES, GRADIENT_MOVES)
        ]
        for case, options in itertools.product(cases, ({"threads": 3}, {"threads": 1, "arch": "x86-64-v3"})):
            message, unreached = worker.call(f"{HERE}.examine_templates", replace(case, options=options))
            assert message is None, f"\n{case}\n{message}"
            left = set(unreached) if left is None else left & set(unreached)
        if not left:
            break
    assert not left


@pytest.mark.parametrize("moves", ["loop state sized_by_data unary", "pad concatenate gather scatter reduce integer"])
def test_no_generic_kernel_leaves_its_buffers(worker, moves):
    case = generator.generate(0, 3, large=0, only=[moves], steps=(3, 6))
    message, count = worker.call("tests.fuzz.checks.examine", case, "sanitized c")
    assert message is None and count, f"\n{case}\n{message}"


def test_an_export_keeps_to_the_memory_that_it_asks_for(worker):
    case = generator.generate(10, 2, large=0, only=["loop branch state sized_by_data custom"], steps=(3, 4))
    message, count = worker.call("tests.fuzz.checks.examine", case, "sanitized exported c")
    assert message is None and count, f"\n{case}\n{message}"


def examine_with_small_arena(case):
    with mock.patch.object(Unit, "arena_bytes", 64):
        return checks.examine(case, "sanitized exported c")


@pytest.mark.slow
def test_an_export_that_asks_for_too_little_is_caught(worker):
    with pytest.raises(Died, match="AddressSanitizer"):
        worker.call(f"{HERE}.examine_with_small_arena", generator.generate(1, 2, large=0, only=["state reduce"]))


def run_with_overrun(compile):
    """A kernel writes one element past what the call needs, in a buffer that is planned for more."""

    def stores(body, stores, right=CBody.stores):
        right(body, stores)
        if body.kernel.template:
            body.line(f"{body.slots[stores[0].slot]}[dim_N] = 0;")

    with mock.patch.object(CBody, "stores", stores):
        module = compile(trace(lambda x: x.cumsum(0).amax(), (N,), domain={N: (1, 100)}))
    return module(torch.ones(5))["y0"].item()


def test_an_overrun_that_stays_inside_the_arena_is_caught(worker):
    assert run_with_overrun(nox.compile) == 5
    with pytest.raises(Died, match=r"(?s)heap-buffer-overflow.*WRITE of size 4.*"):
        worker.call(f"{HERE}.run_with_overrun", sanitizers.compile)
