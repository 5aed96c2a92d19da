"""The CUDA layer on real cubins and the real cuda-bindings, above a stand-in driver. No GPU takes part."""

import threading

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

import nox
from nox.codegen.triton import build
from nox.codegen.triton.spec import GPU_SPECS, Parameter, PrintedKernel
from nox.graph.custom_op import Op
from nox.module import warm_up
from nox.runtime.cuda import graphs
from nox.runtime.cuda.gpu import CAPABILITIES, CudaDevice, index_of
from nox.runtime.cuda.launch import LoadedKernel
from tests.codegen.triton.quantised_cases import QUANTISED
from tests.runtime.stand_in_torch import stand_in, without_a_driver
from tests.support import N, assert_results, trace

pytestmark = without_a_driver
DOMAIN = {N: (0, 40)}


def chain(x, y):
    """Three or more kernels, with an input read at both ends."""
    return (x.softmax(1).softmax(0) + y).softmax(1) * x


def compile_chain(**options):
    return nox.compile(trace(chain, (N, 8), (N, 8), domain=DOMAIN), **{"device": "cuda", **options})


def around_cublas(x):
    """A run whose graph holds for one shape."""
    return chain(x.exp() @ torch.eye(8).double(), x)


def call(module, n=3):
    x, y = torch.randn(2, n, 8)
    results = module(x, y)
    assert_results(results, chain(x, y))
    return x, y, results


def new_stream(driver, index=0):
    handle = next(driver.handles)
    driver.stream_devices[handle] = index
    return torch.cuda.ExternalStream(handle, index)


def test_no_shape_or_alignment_builds_or_loads_anything(driver):
    module = compile_chain()
    loaded = len(driver.functions)
    for n in (1, 16, 37, 0):
        call(module, n)
    x = torch.randn(25)[1:].view(3, 8)
    assert_results(module(x, x), chain(x, x))
    assert len(driver.functions) == loaded == len(module.kernels)
    assert driver.count("replay") == 5


def test_a_quantised_matmul_is_launched_for_few_rows_and_for_many(driver):
    QUANTISED["int4 weights"].check(device="cuda")


def test_a_repeated_shape_is_replayed_on_new_addresses(driver):
    module, kept = compile_chain(), []
    same = torch.randn(3, 8)
    kept.append(module(same, same))  # so it is recorded with one tensor for both inputs
    driver.log.clear()
    kept += [call(module) for _ in range(3)]
    assert (driver.count("replay"), driver.count("launch")) == (3, 0) and driver.count("update") >= 6
    assert_results(kept[0], chain(same, same))


def test_unchanged_addresses_need_no_update(driver):
    module, (x, y, out) = compile_chain(gears=[{N: 3}]), torch.randn(3, 3, 8).unbind()
    x, y, out = x.clone(), y.clone(), out.clone()
    for _ in range(2):
        driver.log.clear()
        assert_results(module.run([x.normal_(), y], out=[out]), chain(x, y))
    assert (driver.count("replay"), driver.count("update")) == (1, 0)


def test_the_cache_of_graphs_around_library_calls_is_bounded_and_does_not_churn(driver, monkeypatch):
    monkeypatch.setattr(graphs, "CAPACITY", 2)
    monkeypatch.setattr(graphs, "IDLE_RUNS", 8)
    module = nox.compile(trace(around_cublas, ((N, 8), "float64"), domain=DOMAIN), device="cuda")
    driver.executes = False
    for n in [1, 2, 3, 4] * 8:
        module(torch.zeros(n, 8).double())
    assert driver.count("instantiate") == 2
    for _ in range(12):
        module(torch.zeros(9, 8).double())
    assert driver.count("instantiate") == 3 and len(driver.executables) == len(driver.graphs) == 2


def test_a_call_waits_for_the_last_one_only_on_another_stream(driver):
    module, side = compile_chain(gears=[{N: 3}]), new_stream(driver)
    call(module)
    driver.log.clear()
    with torch.cuda.stream(side):
        call(module)
        call(module, 2)
    call(module)
    work = [entry for entry in driver.log if entry[0] in ("wait", "replay", "launch")]
    own = side.cuda_stream
    assert list(dict.fromkeys(work)) == [
        ("wait", own, 0),
        ("replay", own),
        ("wait", 0, own),
        ("replay", 0),
    ]
    assert driver.count("wait") == 2 and ("protect", own) in driver.log


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_new_thread_gets_the_context_of_the_right_gpu(driver, device):
    module, done = compile_chain(device=device, gears=[{N: 3}]), []
    thread = threading.Thread(
        target=lambda: done.extend([call(module), call(module), torch.cuda.current_stream().index])
    )
    thread.start()
    thread.join()
    assert done[2:] == [0] and {f.device for f in driver.functions.values()} == {index_of(device)}


def test_a_graph_spans_two_gpus_and_the_cpu(driver):
    def net(x):
        near = nox.copy_to(x + 1, "cuda").softmax(1)
        far = nox.copy_to(near, "cuda:1").softmax(0)
        return nox.copy_to(nox.copy_to(far, "cuda") * near, "cpu") - x

    x = torch.randn(3, 8)
    near = (x + 1).softmax(1)
    module = nox.compile(trace(net, (N, 8), domain=DOMAIN))
    assert_results(module(x), near.softmax(0) * near - x)
    assert {function.device for function in driver.functions.values()} == {0, 1}


def test_the_caller_can_capture_a_call(driver):
    module, graph = compile_chain(gears=[{N: 3}]), torch.cuda.CUDAGraph()
    x, y, _ = call(module)
    with torch.cuda.stream(new_stream(driver)):
        graph.capture_begin()
        results = module(x, y)
        graph.capture_end()
    x.normal_()
    graph.replay()
    assert_results(results, chain(x, y))


def test_a_failed_launch_is_named_and_the_next_call_works(driver):
    module, x = nox.compile(trace(lambda x: x + 1, (4,)), device="cuda"), torch.randn(4)
    driver.failing["cuLaunchKernel"] = 701
    with pytest.raises(nox.DeviceError, match=r"LAUNCH_OUT_OF_RESOURCES to the launch of .*_kernel"):
        module(x)
    driver.failing.clear()
    assert_results(module(x), x + 1)


def test_runs_in_a_loop_are_replayed_with_the_right_counter(driver):
    def net(x):
        loop = nox.Loop(max_iter=N)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            body.add_output(chain(body.inputs[0], x[loop.iteration]))
        return loop.outputs[0]

    module = nox.compile(trace(net, (N, 8), domain={N: (1, 4)}), device="cuda")
    for x in torch.randn(2, 2, 8):
        assert_results(module(x), chain(chain(x, x[0]), x[1]))
    assert (driver.count("replay"), driver.count("instantiate")) == (4, 1)


@pytest.mark.parametrize("tf32", [False, True])
def test_convs_reach_cudnn_channels_last_and_are_replayed(driver, tf32):
    first, second, bias = torch.randn(4, 3, 3, 3), torch.randn(4, 4, 3, 3), torch.randn(4)

    def net(ops):
        return lambda x: ops.conv2d(ops.relu(ops.conv2d(x, first, bias)), second, bias)

    module = nox.compile(trace(net(nox), (2, 3, 5, 5)), device="cuda", tf32=tf32)
    module.warm_up()
    x = torch.randn(2, 3, 5, 5)
    assert_results(module(x), net(F)(x), atol=1e-4)
    assert driver.convs == [(torch.channels_last, False, tf32)] * 4 and driver.count("replay") == 1


@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        ((2, 4, 7), (1, 4, 3), "float32"),
        ((1, 2, 3, 4, 1), (4, 2, 2, 2, 1), "float16"),
        ((2, 3, 4, 4), (2, 3, 2, 2), "float64"),
    ],
)
def test_torch_copies_no_operand_of_cudnn(driver, x, w, dtype):
    weight, data = torch.randn(w).to(getattr(torch, dtype)), torch.randn(x).to(getattr(torch, dtype))
    module = nox.compile(trace(lambda x: nox.conv(x, weight), (x, dtype)), device="cuda")
    expected = getattr(F, f"conv{len(x) - 2}d")(data.double(), weight.double()).to(data.dtype)
    assert_results(module(data), expected, rtol=1e-3)
    assert len(driver.convs) == 1


def test_a_library_call_on_an_input_stays_outside_graphs(driver):
    def net(x, w):
        return chain(x @ w, x) @ w

    module = nox.compile(trace(net, ((3, 8), "float64"), ((8, 8), "float64")), device="cuda")
    kept = [(torch.randn(3, 8).double(), torch.randn(8, 8).double()) for _ in range(3)]
    for x, w in kept:
        assert_results(module(x, w), net(x, w))
    assert len(module.library_calls) == 2 and driver.count("replay") == 3


def test_a_library_call_writes_into_an_out_tensor_that_was_made_in_inference_mode(driver):
    module = nox.compile(trace(lambda x: x @ x, ((8, 8), "float64")), device="cuda")
    with torch.inference_mode():
        x, out = torch.randn(2, 8, 8).double()
    module.run([x], out=[out])
    torch.testing.assert_close(out, x @ x)


def test_wide_integers_and_more_than_48_kib_of_shared_memory_reach_the_kernel(driver):
    source = """
@triton.jit
def wide(x, out, small, large):
    tile = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    square = tl.dot(tl.load(x + tile), tl.load(x + tile))
    tl.store(out + tile, square.to(tl.int64) + small + large)
"""
    kinds = {"x": "*fp16", "out": "*i64", "small": "i32", "large": "i64"}
    printed = PrintedKernel("wide", source, tuple(Parameter(*each, 1, "dim") for each in kinds.items()), (1,), 8, 1)
    (built,) = build.build_cubins([(printed, GPU_SPECS["sm_90"])])
    x, out = torch.eye(128).half(), torch.zeros(128, 128, dtype=torch.int64)
    with CudaDevice("cuda", {}, [], debug=False) as gpu:
        LoadedKernel(built.cubin, gpu.queue)((1,), x, out, -7, 2**40)
    assert built.cubin.shared_bytes > 48 * 1024
    assert out.equal(x.long() + 2**40 - 7)


@pytest.mark.parametrize(
    ("gpu", "built", "chosen"),
    [
        (90, [80, 90], 90),
        (86, [80, 90], 80),
        (89, [80, 86], 86),
        (90, [80], None),
        (80, [86], None),
        (103, [100], None),
    ],
)
def test_only_cubins_that_the_gpu_can_run_are_loaded(monkeypatch, gpu, built, chosen):
    with stand_in(monkeypatch, divmod(gpu, 10)) as driver:
        module = nox.compile(trace(lambda x: x + 1, (4,)), arch=[f"sm_{n}" for n in built])
        if chosen is None:
            with pytest.raises(nox.DeviceError, match=f"built for sm_{built[0]}.*arch='sm_{gpu}'"):
                module(torch.zeros(4))
        else:
            assert_results(module(torch.zeros(4)), torch.ones(4))
            assert all(f".target sm_{chosen}" in function.built.ptx for function in driver.functions.values())


@pytest.mark.parametrize(("gpu", "advice"), [(75, "sm_80 or newer, so compile with device='cpu'"), (110, "no arch")])
def test_the_advice_never_names_an_arch_that_is_refused(monkeypatch, gpu, advice):
    with stand_in(monkeypatch, divmod(gpu, 10)):
        module = nox.compile(trace(lambda x: x + 1, (4,)), arch="sm_90")
        with pytest.raises(nox.DeviceError, match=advice) as caught:
            module(torch.zeros(4))
    assert "arch=" not in str(caught.value)
    assert [f"sm_{n}" for n in CAPABILITIES] == list(GPU_SPECS)


def test_a_cubin_that_needs_more_shared_memory_than_the_gpu_has_is_refused(driver):
    binary = compile_chain().compiled.executable.binaries["cuda"]
    (build,) = binary.architectures
    greedy = replace(build, kernels=[replace(build.kernels[0], shared_bytes=228 * 1024)])
    with pytest.raises(nox.DeviceError, match=r"227\.0 KiB of shared memory"):
        replace(binary, architectures=[greedy]).load(None)


def test_debug_launches_through_triton(driver):
    call(compile_chain(debug=True))
    assert not driver.functions and not driver.count("launch")


def test_a_cache_is_appended_to_in_replays_and_kept_by_a_warm_up(driver):
    cache = nox.Tensor("cache", (2, "past", 4))
    with nox.Graph(domain={"past": (0, 3)}, state_tensors={"cache": cache}) as graph:
        graph.set_state("cache", longer := nox.cat([cache, nox.Tensor("x", (2, 1, 4))], 1))
        graph.add_output(longer.sum(1).softmax(0), "y")
    module = nox.compile(graph, device="cuda")
    for _ in range(graphs.SIGHTINGS + 1):
        module.reset_state()
        driver.log.clear()
        parts = torch.randn(2, 3, 4)
        for n in range(3):
            assert_results(module(parts[:, n : n + 1]), parts[:, : n + 1].sum(1).softmax(0))
    assert (driver.count("replay"), driver.count("launch")) == (3, 0)
    module.warm_up([{"past": 1}])
    with pytest.raises(nox.DomainError, match="the state 'cache' reaches 4"):
        module(parts[:, :1])
    assert torch.equal(module.state["cache"].cpu(), parts)


def test_warming_up_captures_graphs_and_keeps_state_and_effects(driver):
    calls, weight = [], torch.randn(8, 8).double()

    class Note(Op):
        def execute_(self, inputs, outputs):
            calls.append(outputs[0].copy_(inputs[0]))

    total = nox.Tensor("total", (8,), "float64")
    with nox.Graph("test", domain=nox.Domain({N: (1, 40)}, [N * N <= 30]), state_tensors={"total": total}) as graph:
        graph.add_op(note := Note([nox.Tensor("x", (N, 8), "float64")]))
        y = chain(note.outputs[0] @ weight, note.outputs[0])
        graph.set_state("total", graph.get_state("total") + y.sum(0) + 1)
        graph.add_output(y, "y")
    module = nox.compile(graph, device="cuda")
    module.state["total"] = torch.full((8,), 3.0).double()
    module.warm_up()
    module.warm_up([{N: 2}])
    assert not calls and module.state["total"].eq(3).all()
    assert module.library_workspace["cuda"] == warm_up.LibraryWorkspace(2**21, 512)
    for n in (5, 2):
        driver.log.clear()
        x = torch.randn(n, 8).double()
        assert_results(module(x), chain(x @ weight, x))
        assert driver.count("replay") == 1 and driver.count("launch") == 1  # the commit of the state


def test_warming_up_ends_where_zeros_would_loop_for_ever(driver, monkeypatch):
    def net(x):
        loop = nox.Loop(max_iter=None)
        loop.init_inputs = [x]
        with loop, loop.body() as body:
            body.add_output(body.inputs[0] * (1 + around_cublas(body.inputs[0])))
            loop.continue_if(body.inputs[0].sum() < 4)
        return loop.outputs[0]

    monkeypatch.setattr(warm_up, "MAX_LAUNCHES", 10)
    module = nox.compile(trace(net, ((2, 8), "float64")), device="cuda")
    module.warm_up()
    assert driver.count("launch") + driver.count("replay") == 11 and driver.count("replay")
    x = torch.ones(2, 8).double()
    assert_results(module(x), x * (1 + around_cublas(x)))


def test_tuning_picks_the_fastest_variant_once(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path))
    graph, timed = trace(lambda x: x.softmax(1), (N, 256), domain={N: (1, 4096)}), {}

    def cost(work):  # the second variant to be timed is the fastest
        return 1 if timed.setdefault(work.function.printed, len(timed)) == 1 else 2

    driver.executes, driver.cost = False, cost
    tuned = nox.compile(graph, device="cuda", tune=True)
    winner, launches = list(timed)[1], len(driver.log)
    (entry,) = tuned.compiled.executable.binaries["cuda"].kernels
    assert (tuned.kernels[0].source, entry.num_warps) == (
        winner.source.replace(winner.name, entry.name),
        winner.num_warps,
    )
    assert nox.compile(graph, device="cuda", tune=True).source == tuned.source
    assert not any(entry[0] in ("launch", "replay") for entry in driver.log[launches:])
    driver.executes, x = True, torch.randn(3, 256)
    assert_results(tuned(x), x.softmax(1))


def test_graphs_can_be_turned_off(driver, monkeypatch):
    monkeypatch.setenv("NOX_CUDA_GRAPHS", "0")
    module = compile_chain(gears=[{N: 3}])
    for _ in range(graphs.SIGHTINGS + 1):
        call(module)
    assert driver.count("replay") == 0 < driver.count("launch")


def test_an_artifact_runs_and_is_profiled_on_another_gpu(driver, tmp_path):
    weight, x = torch.randn(4, 2, 3, 3), torch.randn(3, 2, 8, 8)

    def net(x):
        return nox.copy_to(nox.conv2d(nox.copy_to(x + 1, "cuda"), weight).softmax(1), "cpu")

    nox.compile(trace(net, (N, 2, 8, 8), domain=DOMAIN)).save(tmp_path / "first")
    nox.load(tmp_path / "first", device="cuda:1").save(tmp_path / "moved")
    driver.functions.clear()
    module = nox.load(tmp_path / "moved")
    module.warm_up([{N: 3}])
    assert_results(module(x), F.conv2d(x + 1, weight).softmax(1))
    assert len(module.profile([x], repeats=1).kernels) == module.stats.launches
    assert {function.device for function in driver.functions.values()} == {1}


def test_a_moved_module_keeps_its_weights_and_not_those_of_one_compiled_with_it(driver, tmp_path):
    x, weights = torch.randn(8), {"cuda": torch.randn(8), "cuda:1": torch.randn(8)}
    graphs = {
        device: trace(lambda x, device=device: nox.copy_to(x, device) * weights[device], (8,)) for device in weights
    }
    nox.compile_together(graphs)["cuda"].save(tmp_path)
    assert_results(nox.load(tmp_path, device="cuda:1")(x), x * weights["cuda"])
