"""What is saved comes back, and its sources can be edited."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch
from safetensors.torch import load_file

import nox
from nox.graph.custom_op import Op
from tests.support import M, N, assert_results, trace

WEIGHT = torch.linspace(-1, 1, 8 * 16).reshape(8, 16)


def dense_layer(**options):
    domain = nox.Domain({N: (1, 9), M: [2, 4, 6]}, [N * M <= 40, sympy.Or(sympy.Eq(M % 4, 2), N // 2 < 3)])
    return nox.compile(trace(lambda x: nox.relu(x @ WEIGHT, name="act"), (N, M // 2, 8), domain=domain), **options)


def scaled(**options):
    return nox.compile(trace(lambda x: x * 1.25, (N,), domain={N: (1, 9)}), **options)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = dense_layer(gears=[{N: 1, M: 2}]), tmp_path_factory.mktemp("artifact") / "model.nox"
    module.save(path)
    return module, path


def test_a_loaded_module_is_the_one_that_was_saved(saved):
    module, path = saved
    loaded = nox.load(path, threads=1)
    for x in (torch.randn(1, 1, 8), torch.randn(5, 3, 8)):
        assert_results(loaded(x), torch.relu(x @ WEIGHT))
    for part in ("inputs", "outputs", "source", "kernels", "library_calls", "plan"):
        assert getattr(loaded, part) == getattr(module, part), part
    assert loaded.compiled.executable.signature == module.compiled.executable.signature
    assert loaded.compiled.executable.binaries == module.compiled.executable.binaries
    assert repr(loaded.compiled.program) == repr(module.compiled.program)
    assert (loaded.domain.ranges, loaded.domain.constraints) == (module.domain.ranges, module.domain.constraints)
    assert loaded.stats.compilations == 0
    with pytest.raises(nox.DomainError, match="no point of the domain"):
        loaded(torch.zeros(9, 3, 8))


def test_saving_a_loaded_module_gives_the_same_files(saved, tmp_path):
    def contents(folder):
        return {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*") if each.is_file()}

    nox.load(saved[1]).save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved[1])


def test_weights_are_aligned_safetensors_and_are_mapped(saved):
    module, path = saved
    file, blob = path / "cpu" / "weights.safetensors", nox.load(path).compiled.executable.weights.blobs["cpu"]
    assert torch.equal(load_file(file)["weights"], module.compiled.executable.weights.blobs["cpu"])
    assert blob.data_ptr() % 256 == 0
    if sys.platform == "linux":
        spans = [line.split()[0].split("-") for line in Path("/proc/self/maps").open() if str(file) in line]  # noqa: SIM115
        assert any(int(low, 16) <= blob.data_ptr() < int(high, 16) for low, high in spans)


def test_loading_needs_no_compiler_and_none_of_its_libraries(saved, tmp_path):
    script = f"""
import pickle, sys, torch, nox
module = pickle.loads(pickle.dumps(nox.load({str(saved[1])!r}).clone()))
module.warm_up()
print(float(module(torch.ones(2, 1, 8))["y0"].sum()), len(module.kernels), module.plan.arena_bytes)
assert not [name for name in ("onnx", "jinja2", "sympy", "triton", "nox.ir") if name in sys.modules]
assert module.domain.volume() and module.inputs and "onnx" not in sys.modules and "jinja2" not in sys.modules
"""
    environment = {**os.environ, "PATH": "", "CC": "", "NOX_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[0]) == pytest.approx(float(torch.relu(torch.ones(2, 8) @ WEIGHT).sum()))


@pytest.mark.parametrize(
    "options", [{"backend": "c"}, {"backend": "triton"}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)]
)
def test_state_starts_at_zero_and_faults_are_still_found(options, tmp_path):
    with nox.Graph("counter", state_tensors={"total": nox.Tensor("total", (2,))}) as graph:
        picked = nox.index_select(nox.Tensor("x", (4,)), 0, nox.Tensor("at", (2,), "int64"))
        graph.set_state("total", total := graph.get_state("total") + picked)
        graph.add_output(total, "sum")
    module, x = nox.compile(graph, **options), torch.arange(4.0)
    module(x, torch.tensor([1, 1]))
    module.save(tmp_path)
    loaded = nox.load(tmp_path)
    assert loaded(x, torch.tensor([1, 3]))["sum"].tolist() == [1, 3]
    with pytest.raises(nox.InputError, match="index 7"):
        loaded(x, torch.tensor([7, 0]))
    assert loaded(x, torch.tensor([2, 2]))["sum"].tolist() == [3, 5]


def test_the_reference_pickles_but_refuses_to_be_saved(tmp_path):
    module = scaled(backend="reference")
    assert pickle.loads(pickle.dumps(module))(torch.ones(2))["y0"].tolist() == [1.25, 1.25]
    with pytest.raises(nox.UnsupportedError, match="reference back end"):
        module.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("backend", "pattern"), [("c", "cpu/kernels/*.c"), ("triton", "module.py")])
def test_an_edited_kernel_runs_after_a_rebuild(backend, pattern, tmp_path):
    scaled(backend=backend).save(tmp_path)
    (source,) = tmp_path.glob(pattern)
    edit(source, "1.25", "3.0")
    source.write_bytes(b"\xef\xbb\xbf\r\n" + source.read_bytes().rstrip().replace(b"\n", b"\r\n"))  # as on Windows
    with pytest.raises(nox.ModelError, match="rebuild=True"):
        nox.load(tmp_path)
    rebuilt = nox.load(tmp_path, rebuild=True)
    assert rebuilt(torch.ones(2))["y0"].tolist() == [3, 3]
    assert [kernel.launches for kernel in rebuilt.profile([torch.ones(2)], repeats=1).kernels] == [1]
    rebuilt.save(tmp_path)
    assert nox.load(tmp_path)(torch.ones(1))["y0"].tolist() == [3]


def test_a_mistake_in_an_edit_names_its_file_and_line(tmp_path):
    scaled().save(tmp_path)
    (source,) = tmp_path.glob("cpu/kernels/*.c")
    source.write_text(f"\n\nnot C at all\n{source.read_text()}")
    with pytest.raises(nox.CompileError, match=f"{source.name}:3"):
        nox.load(tmp_path, rebuild=True)
    (tmp_path / "module.py").write_text("\ndef (")
    with pytest.raises(nox.CompileError, match=r"line 2 of .*module\.py"):
        nox.load(tmp_path, rebuild=True)


def test_edited_host_code_runs_but_is_not_profiled_by_stale_lines(tmp_path):
    scaled().save(tmp_path)
    edit(tmp_path / "module.py", "        return (y0,)", "        y0 += 1\n        return (y0,)")
    rebuilt = nox.load(tmp_path, rebuild=True)
    assert rebuilt(torch.ones(1))["y0"].tolist() == [2.25]
    with pytest.raises(nox.UnsupportedError, match="edited"):
        rebuilt.profile([torch.ones(1)])


class Affine(Op):
    def __init__(self, inputs, **settings):
        super().__init__(inputs)
        self.settings = settings

    def execute_(self, input_tensors, output_tensors):
        output_tensors[0].copy_(self.settings["function"](input_tensors[0]) * self.settings["scale"])


def with_custom_op(kind=Affine, **settings):
    with nox.Graph("custom", domain={N: (1, 4)}) as graph:
        graph.add_output(graph.add_op(kind([nox.Tensor("x", (N, 2))], **settings)).outputs[0], "y")
    return nox.compile(graph)


def test_a_custom_op_comes_back_by_import_path_with_its_attributes(tmp_path):
    plain = {"a": (1, [None, True, "é"], {2: -np.inf}), "b": b"\0", "c": {torch.int8, nox.DataType.BOOL}, "d": N // 2}
    arrays = {"scale": torch.tensor([2.0, 3.0]), "table": np.arange(6).reshape(2, 3).T, "one": np.float32(1)}
    with_custom_op(function=torch.neg, plain=plain, **arrays).save(tmp_path)
    loaded = nox.load(tmp_path)
    assert loaded(torch.ones(1, 2))["y"].tolist() == [[-2, -3]]
    op = loaded.compiled.executable.externals[0].op
    assert (type(op), op.settings["plain"], op.outputs[0].shape) == (Affine, plain, (N, 2))
    np.testing.assert_array_equal(op.settings["table"], arrays["table"], strict=True)
    assert type(op.settings["one"]) is np.float32


def test_a_custom_op_that_could_not_come_back_is_refused(tmp_path, monkeypatch):
    class Local(Affine):
        pass

    for module, problem in [
        (with_custom_op(Local), "top level"),
        (with_custom_op(function=lambda x: x), "top level"),
        (with_custom_op(thing=object()), "attribute 'settings'"),
    ]:
        with pytest.raises(nox.UnsupportedError, match=problem):
            module.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    with_custom_op().save(tmp_path)
    monkeypatch.delitem(globals(), "Affine")
    with pytest.raises(nox.ModelError, match="needs Affine from the module"):
        nox.load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux")
def test_cubins_are_saved_moved_and_rebuilt_with_no_gpu(tmp_path):
    from nox.loading import open_artifact

    module = scaled(arch=["sm_80", "sm_90"])
    module.save(tmp_path)
    assert ".target sm_90" in next(tmp_path.glob("cuda/sm_90/*.ptx")).read_text()
    loaded = open_artifact(tmp_path).compiled
    assert loaded.executable.binaries == module.compiled.executable.binaries
    assert loaded.kernels == module.kernels
    if not torch.cuda.is_available():
        with pytest.raises(nox.DeviceError, match="built for sm_80, sm_90"):
            nox.load(tmp_path)
    with pytest.raises(nox.DeviceError, match="device='cpu'"):
        nox.load(tmp_path, device="cpu")
    moved = open_artifact(tmp_path, device="cuda:1").compiled.executable
    assert "'cuda'" not in repr([moved.signature, moved.arena_bytes, *moved.weights.blobs, *moved.binaries])

    edit(tmp_path / "module.py", "1.25", "3.0")
    (rebuilt,) = open_artifact(tmp_path, rebuild=True).compiled.kernels
    assert "0f3fa00000" in module.kernels[0].ptx.lower() and "0f40400000" in rebuilt.ptx.lower()  # 1.25 and 3.0


def test_a_name_that_is_not_valid_unicode_is_saved_and_loaded(tmp_path):
    name = "x\udc80"  # as `os.fsdecode` gives for a stray byte
    with nox.Graph(domain={name: (1, 4)}) as graph:
        graph.add_output(nox.neg(nox.Tensor(name, (name,)), name=f"{name} negated"), "y")
    nox.compile(graph).save(tmp_path / "model.nox")
    assert nox.load(tmp_path / "model.nox").run({name: torch.ones(2)})["y"].tolist() == [-1, -1]
