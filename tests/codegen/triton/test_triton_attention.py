"""How attention is spread over programs. `attention_cases` has its values."""

import math
from dataclasses import replace

import pytest
import torch

import nox
from bench import cubins
from nox import symbolic as S
from nox.codegen.triton import printer
from nox.runtime.program import Launch
from tests.codegen.triton.attention_cases import ATTENTION, decoding, repeated
from tests.codegen.triton.cases import attend
from tests.codegen.triton.ptx_machine import emulated
from tests.codegen.triton.races import watched
from tests.support import M, N, assert_results, trace


def bert(dtype, width=64):
    def layer(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v, mask[:, None, None, :]).transpose(1, 2).flatten(2)

    return trace(layer, *[((N, M, 12, width), dtype)] * 3, ((N, M), dtype), domain={N: (1, 32), M: (1, 512)})


def llama(dtype, width=64):
    cache = ((M, N, 8, width), dtype)
    return trace(decoding, ((N, 32, 1, width), dtype), cache, cache, domain={N: (1, 32), M: (1, 8192)})


def launched(graph, *point):
    """The tile and the number of programs on an H100."""
    program = cubins.program_of(graph, architectures=["sm_90"])
    (launch,) = (step for step in program.steps if isinstance(step, Launch))
    settings = program.settings
    given = {settings.domain.symbol(dim): value for dim, value in zip((N, M), point)}
    values = {sym: S.evaluate(dim, given) for sym, dim in zip(launch.kernel.dims, launch.dims)}
    (variant,) = (each for when, each in printer.schedules(launch, settings) if S.evaluate(when, values))
    (grid,) = printer.print_kernel(launch, "kernel", replace(settings, variant=variant)).grid
    return variant.tile[0], S.evaluate(grid, values)


@pytest.mark.parametrize("dtype", cubins.DTYPES)
def test_small_calls_have_programs_for_most_processors_and_large_ones_high_tiles(dtype):
    assert [launched(bert(dtype), *point) for point in ((1, 128), (32, 512))] == [(16, 192), (64, 3072)]
    points = (1, 128), (1, 129), (1, 4096), (3, 4096), (32, 4096), (1, 64)
    assert [launched(llama(dtype), *point)[1] for point in points] == [128, 128, 128, 120, 256, 8]


@pytest.mark.parametrize("keys", [40, 129])
@pytest.mark.parametrize("form", ["repeated", "broadcast"])
def test_a_group_of_heads_reads_each_key_once_and_every_program_reads_some(form, keys):
    def grouped(q, k, v):
        return attend(q, repeated(k, 4), repeated(v, 4)) if form == "repeated" else attend(q, k, v, enable_gqa=True)

    inputs = torch.randn(1, 8, 2, 16), *torch.randn(2, 1, 2, keys, 16)
    module = nox.compile(trace(grouped, *(x.shape for x in inputs)), backend="triton")
    with watched() as launches:
        module(*inputs)
    (launch,), first = launches, inputs[1].data_ptr()
    counts = [sum(((x >= first) & (x < first + inputs[1].nbytes)).sum() for x in own) for own in launch.reads.values()]
    assert sum(counts) == inputs[1].nbytes and min(counts) > 0


@pytest.mark.parametrize("scale", [-0.5, 0.0, 2.0**-130, 0.3, 1e37])
def test_any_scale_gives_the_weights_of_the_scaled_scores(scale):
    def masked(ops, q, k, v):
        return ops.softmax((q @ k.t() * scale).masked_fill(ops.arange(70) % 3 == 0, -math.inf), -1) @ v

    inputs = (torch.randn(9, 8) * 3).round(), (torch.randn(70, 8) * 3).round(), torch.randn(70, 8)
    module = nox.compile(trace(lambda *x: masked(nox, *x), *(x.shape for x in inputs)), backend="triton")
    assert_results(module(*inputs), masked(torch, *inputs))


def test_a_weight_that_is_denormal_in_float32_still_counts():
    q, k, v = torch.ones(1, 1), torch.tensor([[0.0], [-88.0]]), torch.tensor([[0.0], [1e38]])
    module = nox.compile(trace(attend, q.shape, k.shape, v.shape), backend="triton")
    assert_results(module(q, k, v), torch.softmax(q @ k.t(), 1) @ v, 1e-4, 0)


@pytest.mark.slow
def test_the_built_kernel_merges_its_parts():
    with emulated():
        ATTENTION["decoding attention"].check([{N: 1, M: 70}], backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", cubins.DTYPES)
def test_every_tile_builds_without_spills(dtype):
    graphs = [bert(dtype), llama(dtype), llama(dtype, 128)]
    checked = cubins.check([cubins.program_of(graph) for graph in graphs])
    assert [each.problems for each in checked] == [[]] * 8
