"""What only a real GPU can show. Each has a twin above the stand-in driver."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import nox
from nox.runtime import libraries
from nox.runtime.cuda import graphs
from tests.support import N, assert_results, trace

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*CUDA graph")]  # a fallback would hide a fault
DOMAIN, SPEC = {N: (0, 64)}, (N, 8, 6, 6)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
FILTERS, MATRIX = torch.randn(2, 8, 8, 3, 3, generator=torch.Generator().manual_seed(0)) / 8, torch.eye(6)[:, :5] + 0.1


def net(ops):
    """cuDNN, cuBLAS and kernels in one run, with the input read at both ends."""
    return lambda x: (
        (ops.conv2d(ops.relu(ops.conv2d(x, FILTERS[0], padding=1)), FILTERS[1], padding=1) @ MATRIX) + x[..., 1:]
    )


def compiled(**options):
    return nox.compile(trace(net(nox), SPEC, domain=DOMAIN), **{"device": "cuda", **options})


def calls(module, sizes, device="cuda"):
    """All results are held, so that each has a new address, and are read only at the end, so that calls overlap."""
    inputs = [torch.randn(n, *SPEC[1:]) for n in sizes]
    for x, results in [(x, module(x.to(device))) for x in inputs]:
        assert_results(results, net(F)(x), atol=1e-4)


@pytest.mark.parametrize("is_warmed_up", [False, True])
def test_graphs_follow_moving_inputs_and_outputs(is_warmed_up):
    module = compiled(gears=[{N: 2}])
    if is_warmed_up:
        module.warm_up()
    calls(module, [2, 5, 0, 64] * 6)
    assert len(module.instance.code["cuda"].graphs) >= 3


def test_evicting_a_graph_leaves_the_others_workspace_intact(monkeypatch):
    monkeypatch.setattr(graphs, "CAPACITY", 2)
    monkeypatch.setattr(graphs, "IDLE_RUNS", 1)
    module = compiled()
    for n in range(2, 8):
        module.warm_up([{N: n}, {N: 1}])
        calls(module, [n, 1] * 4)
        torch.cuda.empty_cache()


def test_calls_on_different_streams_take_turns():
    module, streams = compiled(), [torch.cuda.Stream() for _ in range(3)]
    inputs = torch.randn(12, 64, *SPEC[1:])
    on_gpu, results = inputs.cuda(), []
    torch.cuda.synchronize()
    for i, x in enumerate(on_gpu):
        with torch.cuda.stream(streams[i % 3]):
            torch.cuda._sleep(1_000_000 * (i % 2))
            results.append(module(x))
    torch.cuda.synchronize()
    for x, found in zip(inputs, results):
        assert_results(found, net(F)(x), atol=1e-4)


def test_clones_run_side_by_side_in_threads():
    def work(module):
        with torch.cuda.stream(torch.cuda.Stream()):
            module.warm_up([{N: 7}])
            calls(module, [7] * 10)

    module = compiled()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [module, module.clone(), module.clone()]))


def test_another_thread_may_synchronize_and_draw_during_calls():
    def disturb():
        while not done.is_set():
            torch.randn(8, device="cuda")
            torch.cuda.synchronize()

    module, done = compiled(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            calls(module, [*range(1, 9)] * 4)
        finally:
            done.set()
    other.result()


def test_a_failed_capture_leaves_the_module_and_torch_usable(monkeypatch):
    def disturbed(*arguments, real=libraries.matmul, **options):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool, contextlib.suppress(RuntimeError):
                pool.submit(torch.cuda.synchronize).result()
        real(*arguments, **options)

    monkeypatch.setattr(libraries, "matmul", disturbed)
    module = compiled()
    with pytest.warns(UserWarning, match="stay outside CUDA graphs"):
        module.warm_up([{N: 3}])
    calls(module, [3] * 4)
    assert torch.randn(64, device="cuda").std() > 0
    torch.cuda.empty_cache()


def test_dropped_modules_leave_no_memory_behind():
    def reserved_after_one_more():
        module = compiled()
        module.warm_up()
        calls(module, [64])
        del module
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    reserved = [reserved_after_one_more() for _ in range(4)]
    assert reserved[-1] <= reserved[0]


def test_a_module_can_be_used_and_dropped_while_another_thread_captures():
    def use_and_drop():
        with torch.cuda.stream(side):
            modules.pop()(x)
            gc.collect()

    x, side, graph = torch.ones(3, 8, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    modules = [nox.compile(trace(lambda x: x.softmax(1).softmax(0).softmax(1), (3, 8)), device="cuda")]
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        doubled = x * 2
        pool.submit(use_and_drop).result()
    graph.replay()
    assert doubled.eq(2).all()


def test_the_caller_can_capture_a_call():
    module, x, graph = compiled(), torch.zeros(3, *SPEC[1:], device="cuda"), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        results = module(x)
    x.normal_()
    graph.replay()
    assert_results(results, net(F)(x.cpu()), atol=1e-4)


def test_torchs_globals_do_not_lower_the_precision():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        calls(compiled(), [64])  # cuDNN's own default is TF32 already
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_after_warming_up_a_call_allocates_only_its_output():
    module, x = compiled(), torch.randn(64, *SPEC[1:], device="cuda")
    module.warm_up()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    module(x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    assert list(module.library_workspace) == ["cuda"]


@pytest.mark.parametrize("option", ["tune", "debug"])
def test_options_leave_the_results_alone(option):
    calls(compiled(**{option: True}), [1, 3])


@two_gpus
def test_the_second_gpu_works_while_the_first_is_current():
    calls(compiled(device="cuda:1"), [3] * 5, "cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_gpus)])
def test_a_graph_crosses_devices(other):
    def crossing(x):
        near = nox.copy_to(x * 2, "cuda").softmax(1)
        far = nox.copy_to(near, other).softmax(0)
        return nox.copy_to(nox.copy_to(far, "cuda") * near, "cpu") - x

    module = nox.compile(trace(crossing, (N, 8), domain=DOMAIN))
    for x in (torch.randn(n, 8) for n in (64, 3, 3, 3, 3, 0)):
        near = (x * 2).softmax(1)
        assert_results(module(x), near.softmax(0) * near - x)
