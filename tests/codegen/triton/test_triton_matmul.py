"""Which matmuls take the template, which schedule a call gets, and what that schedule reads."""

import pytest
import torch

import nox
from bench import counts, cubins
from nox.codegen.triton import printer
from nox.runtime.program import Launch
from tests.codegen.triton.matmul_cases import MATMULS, layer
from tests.codegen.triton.quantised_cases import I8, integer_linear, weights_of
from tests.codegen.triton.races import watched
from tests.support import N, assert_results, trace

HOPPER = ["sm_90"]


def linear(kind, k_size, width, rows):
    if kind == "int8":
        function, dtype = integer_linear(k_size, width), I8
    elif kind == "int4":
        weights = weights_of((width, k_size), (width, k_size // 32), 4, dtype=torch.float16, block_size=32)
        function, dtype = lambda x: nox.linear(x, weights()), "float16"
    else:
        function, dtype = layer(k_size, width, dtype=getattr(torch, kind)), kind
    return trace(function, ((N, k_size), dtype), domain={N: rows})


@pytest.mark.parametrize(
    ("dtype", "k_size", "width", "if_constant", "if_given"),
    [
        ("float16", 2048, 64, True, True),
        ("float32", 2304, 2304, True, True),
        ("float16", 3072, 768, True, False),
        ("bfloat16", 8192, 8, True, False),
        ("float16", 8, 50257, True, False),
        ("float32", 6, 64, False, False),
        ("float64", 64, 64, False, False),
    ],
)
def test_the_matmul_rule(dtype, k_size, width, if_constant, if_given):
    given = trace(nox.matmul, ((128, k_size), dtype), ((k_size, width), dtype))
    programs = [counts.program_of(graph) for graph in (linear(dtype, k_size, width, (1, 128)), given)]
    assert [counts.library_calls(*each) == 0 for each in zip(programs, ({"N": 9}, {}))] == [if_constant, if_given]


@pytest.mark.parametrize(
    ("rows", "heights"),
    [((1, 1), [1]), ((1, 8), [1, 16]), ((2, 300), [64]), ((1, 8192), [1, 64, 128]), ((4096, 8192), [128])],
)
def test_only_the_schedules_that_the_domain_reaches_are_built(rows, heights):
    program = counts.program_of(linear("float16", 256, 768, rows), architectures=HOPPER)
    (launch,) = (step for step in program.steps if isinstance(step, Launch))
    assert [variant.tile[0] for _, variant in printer.schedules(launch, program.settings)] == heights


@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "int4"])
def test_every_number_of_rows_has_programs_for_most_processors(kind):
    program = counts.program_of(linear(kind, 2048, 512, (1, 8192)), architectures=HOPPER)
    found = [count for n in (1, 2, 8, 33, 128, 700, 3100, 8192) for _, count in counts.programs(program, {"N": n})]
    assert len(found) == 8 and min(found) >= cubins.LEAST_PROGRAMS


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_few_rows_read_each_weight_once_and_no_program_is_idle(rows):
    module = nox.compile(linear("float16", 1000, 70, (1, 8)), backend="triton")
    with watched() as launches:
        module(torch.randn(rows, 1000).half())
    (launch,), (weights,) = launches, module.instance.executable.weights.on_devices(["cpu"]).values()
    start = weights.data_ptr()  # the matrix comes before the bias
    read = [sum(((start <= x) & (x < start + 140_000)).sum() for x in own) for own in launch.reads.values()]
    assert sum(read) == 140_000 and min(read) > 0 and len(read) == len(launch.order) > 1


def test_a_call_switches_to_large_tiles_once_they_fill_the_processors():
    graph = trace(layer(3, 8, 20), (N, 3, 70, 8), domain={N: (1, 40)})
    module, reference = nox.compile(graph, backend="triton"), nox.compile(graph, backend="reference")
    for count, programs in ((26, 26 * 3 * 3), (27, 27 * 3)):
        x = torch.randn(count, 3, 70, 8)
        with watched() as launches:
            assert_results(module(x), list(reference(x).values()))
        assert [(len(each.order), each.raced_bytes()) for each in launches] == [(programs, 0)]


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_tied_embedding_reads_the_packed_weights(dtype):
    table = torch.randn(1001, 64) / 8

    def tied(ids):
        return nox.linear(nox.constant(table)[ids], table)

    module = nox.compile(trace(tied, ((N,), "int64"), domain={N: (1, 4)}), backend="triton", dtype=dtype)
    assert not module.library_calls and module.plan.weight_bytes["cpu"] < table.numel() * (2.1 if dtype else 4.1)
    for ids in (torch.tensor([1000]), torch.tensor([3, 0, 77])):
        assert_results(module(ids), table[ids] @ table.t(), *[3e-3 if dtype else 1e-5] * 2)


@pytest.mark.slow
def test_every_schedule_builds_without_spills():
    graphs = [case.graph() for name, case in MATMULS.items() if "parts" in name]
    kinds = ("float32", "float16", "int8", "int4")
    graphs += [linear(kind, 4096, 1024, rows) for kind in kinds for rows in ((1, 8), (2, 8192))]
    checked = cubins.check(list(map(counts.program_of, graphs)))
    assert [(each.printed.source, each.gpu.name, each.problems) for each in checked if each.problems] == []
    streaming = [each for each in checked if "of one row" in each.printed.source and "4096" in each.printed.source]
    assert len(streaming) >= 2 * len(kinds) and all("cp.async" in each.built.ptx for each in streaming)
