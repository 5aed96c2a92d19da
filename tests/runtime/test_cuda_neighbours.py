"""What a CUDA module does to the rest of its process: other threads, torch's state, and memory. No GPU takes part."""

import contextlib
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import nox
from tests.runtime.stand_in_torch import without_a_driver
from tests.runtime.test_cuda_layer import call, compile_chain, new_stream
from tests.support import N, assert_results, trace

pytestmark = without_a_driver
FILTERS, MATRIX = torch.eye(2).double().view(2, 2, 1, 1) + 0.5, torch.eye(4).double() + 0.1


def net(ops):
    """One run: a kernel on the input, cuDNN, cuBLAS, and three kernels of which the last reads the input again."""
    return lambda x: (ops.conv2d(x * 2, FILTERS) @ MATRIX).softmax(3).softmax(2).softmax(3) * x


def compile_net():
    return nox.compile(trace(net(nox), ((1, 2, 4, 4), "float64")), device="cuda")


def call_net(module, driver):
    """Gives how many library calls and replays the host made."""
    x = torch.randn(1, 2, 4, 4).double()
    driver.log.clear()
    assert_results(module(x), net(F)(x))
    return driver.count("library"), driver.count("replay")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def capturing(driver):
    """The caller's own capture, in torch's default mode. It raises if something broke it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(new_stream(driver)):
        graph.capture_begin()
        yield
        graph.capture_end()


def test_other_threads_may_synchronize_and_draw_while_a_call_builds_its_graph(driver):
    could_draw = []

    def synchronize_and_draw():
        torch.cuda.synchronize()
        could_draw.append(not driver.generator_is_captured)

    module, driver.meanwhile = compile_net(), lambda: in_another_thread(synchronize_and_draw)
    assert [call_net(module, driver) for _ in range(3)] == [(2, 0), (2, 1), (2, 1)]
    assert could_draw and all(could_draw) and not driver.stream_devices


def test_warming_up_brings_library_calls_into_the_graph_while_other_threads_draw(driver):
    module, could_draw = compile_net(), []
    call_net(module, driver)
    driver.meanwhile = lambda: could_draw.append(not driver.generator_is_captured)
    module.warm_up()
    module.warm_up()
    assert driver.count("begin capture") == 2 and all(could_draw)
    assert call_net(module, driver) == (0, 1) and not driver.count("launch")
    assert len(driver.graphs) == len(driver.executables) == 1
    assert module.library_workspace["cuda"].graph_pool_bytes == 2 * 2**21


@pytest.mark.parametrize("cause", ["synchronize", "child graph", "allocator"])
def test_a_failed_capture_warns_falls_back_and_leaves_torch_usable(driver, monkeypatch, cause):
    def synchronize():
        with contextlib.suppress(RuntimeError):
            in_another_thread(torch.cuda.synchronize)

    module = compile_net()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="stay outside CUDA graphs") as caught:
        if cause == "synchronize":
            patch.setattr(driver, "meanwhile", synchronize)
        elif cause == "child graph":
            patch.setitem(driver.failing, "cuGraphAddChildGraphNode", 801)
        else:
            patch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
        module.warm_up()
    assert [each.filename for each in caught] == [__file__]
    assert not (driver.captures or driver.generator_is_captured or driver.allocator.routes)
    assert torch.cuda.current_stream().cuda_stream == 0 and len(driver.graphs) == 1
    assert call_net(module, driver) == (2, 1)
    module.warm_up()
    assert call_net(module, driver) == (0, 1)


def test_an_interrupt_ends_the_capture(driver):
    def interrupt():
        if driver.captures:
            raise KeyboardInterrupt

    module, driver.meanwhile = compile_net(), interrupt
    with pytest.raises(KeyboardInterrupt):
        module.warm_up()
    assert not (driver.captures or driver.allocator.routes or driver.graphs)
    assert [call_net(module, driver) for _ in range(2)] == [(2, 0), (2, 1)]


def test_a_graph_that_cannot_be_built_is_replaced_by_launches(driver):
    module = compile_chain(gears=[{N: 3}])
    driver.failing["cuGraphInstantiateWithFlags"] = 2
    with pytest.warns(UserWarning, match="launched singly.*OUT_OF_MEMORY"):
        call(module)
    call(module)
    assert not driver.graphs and driver.count("launch") == 2 * module.stats.launches


def test_loading_building_and_freeing_leave_another_threads_capture_intact(driver):
    def use_and_drop():
        with torch.cuda.stream(new_stream(driver)):
            module = compile_chain(gears=[{N: 3}])
            call(module)
            call(module)

    with capturing(driver):
        in_another_thread(use_and_drop)
    assert driver.count("replay") == 2 and not driver.functions


def test_modules_that_come_and_go_leave_one_stream_and_its_workspace(driver):
    for _ in range(3):
        module = compile_net()
        module.warm_up()
        call_net(module, driver)
        del module
        gc.collect()
        assert not (driver.functions or driver.graphs or driver.executables)
        assert len(driver.stream_devices) == len(driver.allocator.reserved_pools()) == 1


def test_clones_share_cubins_until_the_last_goes_but_never_workspace(driver):
    module = compile_net()
    modules = [module, module.clone(), pickle.loads(pickle.dumps(module))]
    for module in modules:
        module.warm_up()
    assert len(driver.functions) == len(module.kernels)
    assert len(driver.stream_devices) == 3 and len(driver.allocator.reserved_pools()) == 6
    del modules
    gc.collect()
    assert call_net(module, driver) == (0, 1) and len(driver.executables) == 1


def test_nothing_is_freed_or_handed_on_while_the_gpu_works_on_it(driver):
    module = compile_net()
    module.warm_up()
    driver.is_busy = True
    del module
    gc.collect()
    module = compile_net()
    module.warm_up()
    assert len(driver.executables) == len(driver.stream_devices) == 2
    driver.is_busy = False
    module.clone()
    assert len(driver.executables) == 1 and call_net(module, driver) == (0, 1)


def test_a_module_that_is_dropped_during_a_capture_is_freed_later(driver):
    module = compile_net()
    with capturing(driver):
        del module
        gc.collect()
        assert driver.functions
    module = compile_chain()
    assert len(driver.functions) == len(module.kernels)


def test_a_first_call_on_another_stream_waits_for_all_that_loading_wrote(driver):
    class NoteWrites(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function._schema.is_mutable:
                driver.log.append(("write", torch.cuda.current_stream().cuda_stream))
            return function(*arguments, **(options or {}))

    total = nox.Tensor("total", (2,))
    with nox.Graph(state_tensors={"total": total}) as graph:
        graph.set_state("total", found := total + nox.Tensor("x", (4,))[nox.Tensor("at", (2,), "int64")])
        graph.add_output(found, "y")
    module, side = nox.compile(graph, device="cuda"), new_stream(driver)
    for load in (module.clone, lambda: pickle.loads(pickle.dumps(module))):
        driver.log.clear()
        with NoteWrites():
            loaded = load()
        with torch.cuda.stream(side):
            loaded(torch.ones(4), torch.tensor([0, 1]))
        order = [entry[0] for entry in driver.log if entry[0] in ("write", "record", "wait", "launch")]
        assert "write" in order and order[: order.index("launch")][-2:] == ["record", "wait"]
