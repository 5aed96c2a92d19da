import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import nox
from nox.graph.custom_op import Op
from nox.runtime import executable, instance
from tests.faults.support import diary, in_child, note, state_of
from tests.support import N, assert_results, trace


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_eight_threads_lose_no_update_of_the_state_and_get_only_their_own_errors(eager_switching):
    module = nox.compile(diary())

    def work(thread):
        for _ in range(25):
            with pytest.raises(nox.InputError, match=f"index {10 + thread} "):
                note(module, -1, at=10 + thread)
            yield note(module, thread) - thread - 1
            assert module.state["seen"].min() >= 0

    with ThreadPoolExecutor(8) as pool:
        counts = [count for each in pool.map(lambda thread: list(work(thread)), range(8)) for count in each]
    assert sorted(counts) == list(range(1, 201))
    assert module.state["seen"].long().bincount().tolist() == [25] * 8


def test_eight_threads_build_and_compile_at_once(cache, eager_switching):
    def work(thread):
        def function(x):
            return (x.T.reshape(-1, 4) * (thread % 2 + 2)).softmax(-1)

        x = torch.randn(thread + 1, 4)
        assert_results(nox.compile(trace(function, (N, 4), domain={N: (1, 8)}))(x), function(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sorted(path.suffix for path in cache.iterdir() if path.suffix != ".py") == [".library"] * 2


class Gate(Op):
    """Holds the calls of other threads than the main one."""

    reached, opened = threading.Event(), threading.Event()

    def infer_shape(self):
        self.outputs[0].set_shape(self.inputs[0].shape)

    def infer_dtype(self):
        self.outputs[0].set_dtype(self.inputs[0].dtype)

    def execute_(self, inputs, outputs):
        if threading.current_thread() is not threading.main_thread():
            self.reached.set()
            self.opened.wait()
        outputs[0].copy_(inputs[0])


def test_a_child_forked_while_another_thread_is_inside_a_call_has_the_state_from_before_it():
    with diary() as graph:
        graph.add_output(graph.add_op(Gate([graph.outputs[0]])).outputs[0], "gated")
    module = nox.compile(graph)
    note(module, 1, 2)

    def child():
        assert note(module, 5) == 9 and state_of(module) == ([5, 1, 2], 3)

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(note, module, 7)
        try:
            assert Gate.reached.wait(60)
            module.instance._fault_words[0].fill_(1)  # as if that call had met a bad index
            in_child(child)
        finally:
            module.instance._fault_words[0].zero_()
            Gate.opened.set()
    assert call.result() == 11 and state_of(module) == ([7, 1, 2], 3)


def test_no_child_sees_half_of_a_commit():
    states = {name: nox.Tensor(name, (1 << 20,)) for name in "ab"}
    with nox.Graph(state_tensors=states) as graph:
        for name in states:
            graph.set_state(name, graph.get_state(name) + 1)
    module, done = nox.compile(graph, threads=1), threading.Event()

    def work():
        while not done.is_set():
            module()

    def child():
        module()
        a, b = module.state.values()
        assert a.min() == a.max() == b.min() == b.max()

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(work)
        try:
            for _ in range(8):
                in_child(child)
        finally:
            done.set()
    calls.result()


def test_a_child_leaves_torchs_threads_alone_only_if_no_module_may_have_started_them(monkeypatch):
    def child(expected):
        assert torch.get_num_threads() == expected

    before = torch.get_num_threads()
    monkeypatch.setattr(instance, "_has_loaded", False)
    torch.set_num_threads(2)
    try:
        in_child(child, 2)
        nox.compile(diary(), backend="reference")
        in_child(child, 1)
    finally:
        torch.set_num_threads(before)


def test_sending_a_module_to_another_process_leaves_its_weights_where_its_kernels_read_them(tmp_path, monkeypatch):
    weight = torch.randn(100_000)
    compiled = nox.compile(trace(lambda x: x * weight, (len(weight),)))
    compiled.save(tmp_path / "model.nox")
    monkeypatch.setattr(executable, "_PICKLED_BYTES", 70_000)

    def child(module):
        address = module.compiled.executable.weights.blobs["cpu"].data_ptr()
        received = pickle.loads(ForkingPickler.dumps(module))
        assert module.compiled.executable.weights.blobs["cpu"].data_ptr() == address
        assert all(torch.equal(each(torch.ones_like(weight))["y0"], weight) for each in (module, received))

    for module in (compiled, nox.load(tmp_path / "model.nox")):
        in_child(child, module)


def test_a_callers_arena_that_has_moved_is_refused():
    module = nox.compile(diary(), arena=(arena := torch.empty(1 << 20, dtype=torch.uint8)))
    note(module, 1)
    arena.share_memory_()
    with pytest.raises(nox.InputError, match="has moved"):
        note(module, 2)
    assert state_of(module) == ([1], 1)


def test_a_call_during_the_modules_own_call_is_refused_and_one_on_a_clone_works():
    class Caller(Gate):
        def execute_(self, inputs, outputs):
            outputs[0].fill_(note(waiting.pop(), 100) if waiting else 0)

    waiting = []
    with diary() as graph:
        graph.add_output(graph.add_op(Caller([graph.outputs[0]])).outputs[0], "inner")
    module = nox.compile(graph)
    waiting.append(module)
    with pytest.raises(nox.UnsupportedError, match="during its own call"):
        note(module, 1)
    waiting.append(module.clone())
    assert note(module, 1) == 3 and state_of(module) == ([1], 1)
