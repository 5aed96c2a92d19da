import sys

import pytest
import tensorrt_rtx as trt
import torch
import torch.nn.functional as F

import nox
from bench.check import compare
from bench.models import MODELS
from bench.runtimes import Job, OnnxRuntime
from tests.runtime.stand_in_torch import without_a_driver
from tests.support import M, N, assert_results, trace

pytestmark = without_a_driver
W = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) / 4


def calls(module):
    return [call.name for call in module.library_calls]


def layer(**options):
    return nox.compile(trace(lambda x: (x @ W).relu(), (N, 16), domain={N: (0, 9)}), backend="tensorrt", **options)


def assert_matches_reference(module, graph, *inputs):
    assert_results(module(*inputs), list(nox.compile(graph, backend="reference")(*inputs).values()), atol=1e-4)


@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_a_real_model_is_one_engine(name, engines):
    model = MODELS[name]
    job = Job(name, model.source.fetch(model, "torchscript"), 1)
    module, oracle = nox.compile(job.graph(), backend="tensorrt", arch=["sm_80", "sm_89"]), OnnxRuntime(job)
    (engine,) = engines.built.values()
    assert calls(module) == ["tensorrt"] and engine.tools.capabilities == (80, 89)
    assert len(module.kernels) <= 3  # the embeddings, whose indices are checked
    for point in model.points([model.timed[0], *model.checked[:2]]):
        feeds = model.feeds(point)
        found = module.run({key: torch.from_numpy(x) for key, x in feeds.items()}).values()
        assert compare(found, list(oracle.bind(feeds)()), str(point)) < 1e-5


def test_a_detector_has_engines_before_and_after_its_suppression(engines):
    stem, head, second = torch.randn(8, 3, 3, 3) / 5, torch.randn(5, 8, 1, 1) / 3, torch.randn(4, 6)

    def detect(image):
        features = nox.max_pool2d(nox.silu(nox.conv2d(image, stem, stride=2, padding=1)), 3, 2, 1)
        found = nox.conv2d(features, head).reshape([5, -1]).transpose(0, 1)
        boxes = nox.cat([found[:, :2], found[:, :2] + found[:, 2:4].exp()], 1)
        kept = boxes[nox.nms(boxes, found[:, 4], 0.5)]
        return kept, (kept @ second).softmax(1)

    graph = trace(detect, (1, 3, N, M), domain={N: (4, 40), M: (4, 40)})
    module = nox.compile(graph, backend="tensorrt")
    assert calls(module) == ["tensorrt"] * 2 and module.kernels
    for height, width in [(4, 4), (17, 30), (40, 40)]:
        assert_matches_reference(module, graph, torch.randn(1, 3, height, width))


def test_a_loop_with_a_branch_and_state_runs_engines_between_its_own_steps(engines):
    state = {"total": nox.Tensor("total", (16,))}
    with nox.Graph("cell", domain={N: (1, 6)}, state_tensors=state) as graph:
        loop = nox.Loop(4)
        loop.init_inputs = [nox.Tensor("x", (N, 16))]
        with loop, loop.body() as body:
            cell = (body.inputs[0] @ W).tanh()
            with nox.If(cell.sum() > 0) as branch:
                with branch.then() as then:
                    then.add_output(cell @ W.T - 1, "through")
                with branch.else_() as otherwise:
                    otherwise.add_output(cell.cumsum(1).abs(), "around")
            body.add_output(branch.outputs[0], "next")
        nox.set_state("total", graph.add_output(nox.get_state("total") + loop.outputs[0].sum(0), "y"))
    module, reference = nox.compile(graph, backend="tensorrt"), nox.compile(graph, backend="reference")
    assert calls(module) == ["tensorrt"] * 2
    for rows in (1, 6, 3):
        x = torch.randn(rows, 16)
        assert_results(module(x), list(reference(x).values()), atol=1e-4)
    assert 12 < len(engines.runs) < 24
    assert len({run.workspace for run in engines.runs}) == 1
    assert module.library_workspace["cuda"].tensorrt_bytes == max(x.workspace_bytes for x in engines.built.values())


def test_engines_use_the_arena_and_the_callers_stream(engines):
    graph = trace(lambda x: (x.cumsum(0) @ W).cumsum(0), (N, 16), domain={N: (1, 9)})
    module, handle = nox.compile(graph, backend="tensorrt"), next(engines.driver.handles)
    engines.driver.stream_devices[handle] = 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle, 0)):
        assert_matches_reference(module, graph, torch.randn(5, 16))
    (run,), arena = engines.runs, module.instance.arenas["cuda"]
    assert run.stream == handle
    assert {at - arena.data_ptr() for at in run.at.values()} <= {each.offset for each in module.plan.buffers}


def test_a_gear_gets_a_profile_and_any_tensor_of_the_callers_works(engines):
    module = layer(gears=[{N: 4}])
    ((whole, gear),) = [each.profiles for each in engines.built.values()]
    assert (whole[0], whole[2], gear) == (((0, 16),), ((9, 16),), (((4, 16),),) * 3)
    for rows in (4, 9, 0, 4):
        x = torch.randn(rows * 16 + 4)[4:].view(rows, 16)
        assert_results(module(x), (x @ W).relu())
    assert [run.profile for run in engines.runs] == [1, 0, 1]


def test_a_bad_index_and_a_cache_stay_with_nox(engines):
    state = {"keys": nox.Tensor("keys", (M, 16))}
    with nox.Graph("decoder", domain={M: (0, 8)}, state_tensors=state) as graph:
        token = nox.embedding(nox.Tensor("id", (1,), "int64"), W) @ W
        nox.set_state("keys", keys := nox.cat([nox.get_state("keys"), token], 0))
        graph.add_output(nox.scaled_dot_product_attention(token, keys, keys) @ W, "y")
    module, reference = nox.compile(graph, backend="tensorrt"), nox.compile(graph, backend="reference")
    assert calls(module) == ["tensorrt"] * 2 and module.compiled.executable.state_slots[0].growing_axis == 0
    with pytest.raises(nox.InputError):
        module(torch.tensor([16]))
    for token in torch.tensor([[3], [7], [1]]):
        assert_results(module(token), list(reference(token).values()), atol=1e-4)


def test_float32_is_float32_unless_an_option_says_otherwise(engines, monkeypatch):
    allowed, real = [], trt.Builder.build_serialized_network

    def noting(builder, network, config):
        allowed.append(config.get_flag(trt.BuilderFlag.TF32))
        return real(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", noting)
    modules, x = [layer(), layer(tf32=True), layer(dtype="float16")], torch.randn(5, 16)
    assert allowed == [False, True, False]
    models = [each.model for each in engines.built.values()]
    assert [{x.data_type for x in each.graph.initializer if x.dims == [16, 16]} for each in models[::2]] == [{1}, {10}]
    assert_results(modules[2](x), F.relu(x @ W), atol=1e-2)


def test_engines_are_cached_saved_and_refused_elsewhere(engines, monkeypatch, tmp_path):
    layer().save(tmp_path / "layer.nox")
    assert layer().stats.compilations == 0 and len(engines.built) == 1
    x = torch.randn(3, 16)
    for options in ({}, {"rebuild": True}, {"device": "cuda:1"}):
        assert_results(nox.load(tmp_path / "layer.nox", **options)(x), (x @ W).relu())
    with monkeypatch.context() as patch, pytest.raises(nox.DeviceError, match=f"{trt.__version__}, but version 0.1 is"):
        patch.setattr(trt, "__version__", "0.1")
        nox.load(tmp_path / "layer.nox")
    with monkeypatch.context() as patch, pytest.raises(nox.DeviceError, match="but none is installed"):
        patch.setitem(sys.modules, "tensorrt_rtx", None)
        nox.load(tmp_path / "layer.nox")
    with pytest.raises(nox.DeviceError, match=r"engines were built for sm_80, but cuda is stand-in \(sm_89\)"):
        layer(arch="sm_80")(x)


def test_plain_tensorrt_is_used_where_it_is_the_one_installed(engines, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    x = torch.randn(3, 16)
    assert_results(layer()(x), (x @ W).relu())
    assert [(each.tools.package, each.tools.gpu_name) for each in engines.built.values()] == [("tensorrt", "stand-in")]
    with pytest.raises(nox.DeviceError, match="only for the GPU at hand"):
        layer(arch="sm_80")


def test_engines_build_with_no_gpu_for_the_architectures_that_the_package_has(tmp_path):
    layer(arch=["sm_80", "sm_89"]).save(tmp_path / "layer.nox")
    assert (tmp_path / "layer.nox/cuda/engines/0.plan").stat().st_size > W.nbytes
    with pytest.raises(nox.DeviceError, match="has no sm_90"):
        layer(arch="sm_90")


def test_a_clone_shares_the_engines_and_has_its_own_workspace(engines):
    module, x = layer(), torch.randn(3, 16)
    for each in (module, module.clone()):
        assert_results(each(x), (x @ W).relu())
    assert len(engines.loads) == 1 and engines.runs[0].workspace != engines.runs[1].workspace


def test_floats_that_become_indices_are_not_narrowed(engines):
    def look_up(x):
        position = x @ W.abs()
        return nox.embedding((position - nox.remainder(position, 1.0)).cast("int64"), torch.arange(9000.0)[:, None])

    graph, x = trace(look_up, (4, 16)), torch.rand(4, 16) * 1000
    assert_matches_reference(nox.compile(graph, backend="tensorrt", dtype="float16"), graph, x)


def test_a_state_is_still_updated_in_place(engines):
    with nox.Graph("moments", state_tensors={"sum": nox.Tensor("sum", (16, 16))}) as graph:
        y = graph.add_output(nox.Tensor("x", (4, 16)) @ W, "y")
        nox.update_state("sum", nox.get_state("sum") + y.transpose(0, 1) @ y)
    module, x = nox.compile(graph, backend="tensorrt"), torch.randn(4, 16)
    module(x), module(x)
    assert calls(module)[0] == "tensorrt"
    torch.testing.assert_close(module.state["sum"], 2 * (x @ W).T @ (x @ W), rtol=1e-5, atol=1e-4)
