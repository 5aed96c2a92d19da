"""How often the host waits for a GPU: in loops that end by data, and for checks of indices. No GPU takes part."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import nox
from tests.runtime.stand_in_torch import without_a_driver
from tests.runtime.test_cuda_layer import new_stream
from tests.support import N, assert_results, trace

TABLE = torch.arange(40.0)


def counting(iterations, longest=None):
    """Looks up 0, 1, 2... while they are below the input. Any iteration after the last would show, or fail."""

    def net(stop):
        loop = nox.Loop(iterations)
        loop.init_inputs = [nox.zeros((), dtype="int64"), nox.zeros((0,))]
        loop.grow(1, 0, up_to=longest or 100)
        with loop, loop.body() as body:
            index, kept = body.inputs
            found = nox.constant(TABLE)[index]
            loop.continue_if(index + 1 < stop)
            body.add_output(index + 1)
            body.add_output(nox.cat([kept, found[None]]))
        return loop.outputs[0], loop.outputs[1]

    return trace(net, ((), "int64"))


@pytest.mark.parametrize("iterations", [None, 20, 50])
def test_a_loop_ends_at_its_own_iteration_wherever_that_falls_in_a_round(iterations):
    module = nox.compile(counting(iterations), backend="triton")
    assert "launch ahead" in module.source
    for stop in (1, 7, 8, 9, 17, 40):
        count = min(stop, iterations or stop)
        assert_results(module(stop), (torch.tensor(count), TABLE[:count]))


def test_only_the_iterations_that_ran_can_fail():
    module = nox.compile(counting(50, longest=11), backend="triton")
    assert_results(module(11), (torch.tensor(11), TABLE[:11]))
    with pytest.raises(nox.DomainError, match="reaches 12"):
        module(12)
    with pytest.raises(nox.InputError, match=r"index 4\d is out of range"):
        nox.compile(counting(None), backend="triton")(10**9)


def test_the_host_computes_nothing_for_an_iteration_past_the_last():
    def net(x):
        loop = nox.Loop(5)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            total = body.inputs[0] + nox.constant(TABLE)[N * 12 // (5 - loop.iteration)]
            with nox.If(loop.iteration % 2 == 0) as branch:
                with branch.then() as graph:
                    graph.add_output(nox.constant(TABLE)[:1])
                with branch.else_() as graph:
                    graph.add_output(nox.constant(TABLE)[:3])
            total = total + branch.output.sum()
            loop.continue_if(total.sum() < 1000)
            body.add_output(total)
        return loop.outputs[0]

    module = nox.compile(trace(net, (N,), domain={N: (1, 8)}), backend="triton")
    assert "launch ahead" in module.source
    assert_results(module(torch.zeros(1)), torch.tensor([2.0 + 3 + 4 + 6 + 12 + 2 * 3]))


def test_a_saved_loop_and_its_profile_run_in_rounds_too(tmp_path):
    nox.compile(counting(50), backend="triton").save(tmp_path)
    module = nox.load(tmp_path)
    assert_results(module(10), (torch.tensor(10), TABLE[:10]))
    assert sum(kernel.launches for kernel in module.profile([10], repeats=1).kernels) == module.stats.launches


@without_a_driver
@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 1}])
def test_a_decoded_token_is_one_graph_launch_and_the_host_seldom_waits(driver, settings):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    generator = nox.generation.compile(model, context=64, device="cuda")
    generator.warm_up()
    driver.log.clear()
    tokens = generator.generate(prompt, max_new_tokens=48, **settings)
    assert tokens.tolist() == model.generate(prompt, max_new_tokens=48).tolist()
    assert driver.count("replay") == 48 + 1 and driver.count("launch") <= 2  # and those around the loop
    assert driver.count("host waits") <= 48 // 8 and not driver.count("instantiate")
    streamed = []
    streamer = SimpleNamespace(put=streamed.append, end=lambda: None)
    generator.generate(prompt, max_new_tokens=4, streamer=streamer, **settings)
    assert [each.tolist() for each in streamed[1:]] == tokens[:, 3:7].T.tolist()


def lookup(**options):
    def net(indices):
        return nox.constant(TABLE)[indices].softmax(0).cumsum(0) * 2

    graph = trace(net, ((N,), "int64"), domain={N: (1, 8)})
    return nox.compile(graph, device="cuda", **options), lambda indices: TABLE[indices].softmax(0).cumsum(0) * 2


@without_a_driver
def test_by_default_a_call_waits_and_reports_a_bad_index(driver):
    module, _ = lookup()
    with pytest.raises(nox.InputError, match="index 77"):
        module(torch.tensor([1, 77]))
    module.check_indices()


@without_a_driver
@pytest.mark.parametrize("gears", [None, [{N: 2}]])
def test_a_deferred_bad_index_outlasts_later_calls_and_is_reported_once(driver, gears, tmp_path):
    module, expected = lookup(defer_index_checks=True, gears=gears)
    module.save(tmp_path)
    module, good = nox.load(tmp_path), torch.tensor([1, 2, 3])
    module(torch.tensor([1, 77]))
    assert_results(module(good), expected(good))
    driver.failing = dict.fromkeys(("cuLaunchKernel", "cuGraphLaunch"), 701)
    with pytest.raises(nox.DeviceError):
        module(good)
    driver.failing = {}
    assert not driver.count("host waits")
    module.warm_up()
    with pytest.raises(nox.InputError, match="index 77 is out of range for an axis of size 40"):
        module.check_indices()
    module.check_indices()


@without_a_driver
def test_a_deferred_bad_index_is_reported_although_a_gear_has_other_lookups(driver):
    def net(first, second):
        with nox.If(N > 2) as branch:
            with branch.then() as graph:
                graph.add_output(nox.constant(TABLE[:9])[first])
            with branch.else_() as graph:
                graph.add_output(nox.zeros((N,)))
        return branch.output + nox.constant(TABLE)[second]

    graph = trace(net, ((N,), "int64"), ((N,), "int64"), domain={N: (1, 8)})
    module = nox.compile(graph, device="cuda", gears=[{N: 2}], defer_index_checks=True)
    for length, first, second, size in ((3, 0, 77, 40), (3, 77, 0, 9), (2, 0, 77, 40)):
        module(torch.full((length,), first), torch.full((length,), second))
        with pytest.raises(nox.InputError, match=f"index 77 is out of range for an axis of size {size}"):
            module.check_indices()


@without_a_driver
def test_a_call_with_deferred_checks_can_be_captured(driver):
    (module, expected), graph = lookup(defer_index_checks=True), torch.cuda.CUDAGraph()
    indices = torch.tensor([1, 2, 3])
    module(indices)
    with torch.cuda.stream(new_stream(driver)):
        graph.capture_begin()
        results = module(indices)
        graph.capture_end()
    indices[0] = 9
    graph.replay()
    assert_results(results, expected(indices))
    indices[0] = -50
    graph.replay()
    with pytest.raises(nox.InputError, match="index -50"):
        module.check_indices()


@without_a_driver
def test_checks_cannot_be_deferred_in_an_arena_that_others_use(driver):
    with pytest.raises(nox.UnsupportedError, match="drop arena= or defer_index_checks"):
        lookup(defer_index_checks=True, arena=torch.zeros(1 << 16, dtype=torch.uint8))
