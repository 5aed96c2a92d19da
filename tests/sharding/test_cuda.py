"""Split programs for GPUs are built, and run in Triton's interpreter. Their collectives are gloo's."""

import itertools

import pytest
import torch
from torch import nn

import nox
import nox.training
from bench import counts, cubins
from nox.codegen.triton.spec import GPU_SPECS, Settings
from nox.compiler import pipeline
from nox.compiler.passes import run_passes
from nox.runtime import program as P
from nox.runtime.collectives import Agreement
from tests.sharding.models import assert_as_one_process, transformer_graph
from tests.sharding.team import on_ranks
from tests.training.support import ROWS, Classifier, adam, rows


def transformer(mesh):
    graph = transformer_graph(width=64, heads=4, shared=2, layers=1, vocabulary=64)
    return nox.compile(graph, mesh=mesh, arch="sm_90", dtype="float16", shard={"blocks.0.up.weight": 0})


def step(mesh):
    model = Classifier(nn.Linear(12, 8))
    return nox.training.compile(model, adam(model), rows(5), **ROWS, mesh=mesh, arch="sm_90")


def is_for_ranks(step):
    return isinstance(step, P.Call) and (step.external.is_collective or isinstance(step.external, Agreement))


def exchanges_of(program):
    # A CUDA graph would replay neither a collective nor a wait for one.
    replayed = [x for run in program.steps() if isinstance(run, P.Run) for x in P.walk(run.steps)]
    assert not any(is_for_ranks(x) or isinstance(x, P.Wait) for x in replayed)
    order = [x for x in program.steps() if is_for_ranks(x) or isinstance(x, P.CheckFaults)]
    after_checks = [after for x, after in itertools.pairwise(order) if isinstance(x, P.CheckFaults)]
    assert after_checks and all(isinstance(x.external, Agreement) for x in after_checks)
    return [x.name for x in order if isinstance(x, P.Call)]


def build(mesh, path):
    """To save time, rank 0 checks all schedules of the transformer's kernels, and rank 1 those of the step's."""
    jobs, real = [], pipeline.build
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "build", lambda given: jobs.extend(given) or real(given))
        modules = transformer(mesh), step(mesh)
    modules[1].save(path)
    job = jobs[mesh.get_rank()]
    settings = Settings(job.function.domain, (GPU_SPECS["sm_90"],))
    checked = cubins.check([counts.Lowered(job.function, run_passes(job)[0].steps, settings)], ["sm_90"])
    assert checked and {x for each in checked for x in each.problems} <= {cubins.NARROW_LOAD, cubins.NARROW_STORE}
    return [exchanges_of(module.compiled.program) for module in modules]


@pytest.mark.slow
def test_a_split_transformer_and_a_step_build_for_sm_90_without_spills(tmp_path):
    first, second = on_ranks(2, build, tmp_path / "m.nox")
    assert first == second
    assert "all_reduce" in first[0] and "reduce_scatter" in first[1]
    assert list((tmp_path / "m.nox/rank1").rglob("*.cubin"))


def decoding_graph():
    """Feeds back the likeliest token until that is 0, with a cache of what it has seen."""
    draw = torch.Generator().manual_seed(6)
    with nox.Graph(domain={"length": (0, 64)}, state_tensors={"cache": nox.Tensor("cache", ("length", 8))}) as graph:
        table = graph.add_const(nox.Tensor("table", (6, 8)), torch.randn(6, 8, generator=draw))
        head = graph.add_const(nox.Tensor("head", (8, 6)), torch.randn(8, 6, generator=draw))
        loop = nox.Loop(max_iter=6)
        loop.init_inputs = [nox.Tensor("token", (1,), "int64")]
        with loop:
            loop.grow("cache", 0, 64)
            with loop.body() as body:
                cache = nox.cat([body.get_state("cache"), table[body.inputs[0]]])
                body.set_state("cache", cache)
                token = (cache.sum(0, keepdim=True).sin() @ head).argmax(-1)
                tokens = loop.collect(token)
                loop.continue_if(token != 0)
                body.add_output(token)
        graph.add_output(tokens, "tokens")
    return graph


def decode(mesh):
    calls = [(torch.tensor([token]),) for token in (1, 4, 2)]
    module = assert_as_one_process(mesh, decoding_graph(), calls, backend="triton", shard={"cache": 1, "head": 0})
    before = module.state["cache"]
    with pytest.raises(nox.InputError, match="out of range"):
        module(torch.tensor([6]))
    assert torch.equal(module.state["cache"], before)
    return module.source, len(before)


def test_a_split_decoding_loop_runs_in_the_interpreter_and_is_not_launched_ahead():
    source, length = on_ranks(2, decode)[0]
    assert length == 3 + 2 + 6  # data ends the first two loops
    assert "launch ahead" in nox.compile(decoding_graph(), backend="triton").source
    assert "launch ahead" not in source
