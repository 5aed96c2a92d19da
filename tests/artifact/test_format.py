"""Each format must load in every later release.

The `format` folders hold artifacts from the first release of each, without their built code. Never write them anew:
if a test here fails, then users' artifacts have stopped loading too.
"""

import dataclasses
import inspect
import json
import re
import shutil
import struct
from pathlib import Path

import pytest
import torch

import nox
from nox import symbolic as S
from nox.artifact import records
from nox.memory.plan import Plan, PlannedBuffer
from nox.runtime import libraries, storage
from nox.runtime.compiled import Compiled
from nox.runtime.cpu.native import Native
from nox.runtime.cuda.gpu import Cubins
from nox.runtime.cuda.launch import Cubin
from nox.runtime.executable import Executable, Slot
from nox.runtime.faults import Faults
from nox.runtime.instance import Instance
from nox.runtime.listing import Cost, KernelInfo, Site
from nox.runtime.signature import Signature, TensorSpec
from nox.runtime.triton_device import Device, Entry
from tests.support import trace

FORMAT1, FORMAT2, FORMAT3 = (Path(__file__).parent / f"format{n}" for n in (1, 2, 3))

TABLE = torch.arange(64.0) / 64
HEADER = b'{"weights": {"dtype": "U8", "shape": [256], "data_offsets": [0, 256]}}'.ljust(248)

CALLED_BY_OLD_MODULES = {
    storage.typed: "data dtype",
    storage.strided: "base offset shape strides",
    storage.integers: "tensor dtype",
    storage.Transfers: "staging_bytes",
    storage.Transfers.__call__: "self source target",
    Faults: "words sites",
    Faults.check: "self",
    Native.make_frame: "self layout addresses",
    Native.run: "self name",
    Native.threads: "self",
    Native.scratch: "self thread_bytes",
    Native.check_accesses: "self kernel",
    Device.using: "self arenas weights",
    Device.launcher: "self kernel",
    Device.run: "self steps dims tensors",
    Device.make_current: "self",
    Device.check_accesses: "self kernel buffers",
    Device.violation.func: "self",
    libraries.conv: "x weight out padding stride dilation groups tf32",
    libraries.matmul: "x y out tf32",
}
CALLED_BY_OLD_KERNELS = """
    acos acosh asin asinh atan atan2 atanh checked cos cosh dot erf exp expm1 floor_div floor_mod fmod from_bfloat16
    integer_power load log log1p maximum minimum overlap pow quotient reduce_add reduce_max reduce_min reduce_mul
    remainder round shift_left shift_right sin sinh sort_key steps store tan tanh to_bfloat16
"""
SAVED_FIELDS = {
    Compiled: "executable plan kernels library_calls compilations recipes quantization",
    Executable: "source signature arena_bytes weights binaries externals state_slots fault_slots sites initial_state",
    Signature: "inputs outputs state values constraints indirect",
    TensorSpec: "name dims dtype device channels_last",
    Slot: "device offset_bytes size_bytes growing_axis",
    Site: "lines costs is_native",
    Cost: "name ops bytes operations",
    KernelInfo: "name source ops ptx cubin registers spill_bytes shared_bytes",
    Plan: "arena_bytes lower_bound_bytes unshared_bytes weight_bytes buffers thread_scratch_bytes",
    PlannedBuffer: "name device offset max_bytes size dims first_step end_step",
    Entry: "types num_warps num_stages",
    Cubin: "name image types hidden_pointers threads shared_bytes",
    Cubins: "entries builds uses_cudnn debug",
}


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_an_artifact_of_the_first_release_still_runs(backend, tmp_path):
    path = shutil.copytree(FORMAT1 / backend, tmp_path / "old")
    (path / "cpu").mkdir(exist_ok=True)
    (path / "cpu" / "weights.safetensors").write_bytes(struct.pack("<Q", 248) + HEADER + TABLE.numpy().tobytes())
    module, at = nox.load(path, rebuild=True), torch.tensor([3, -1, 0, 40, 7])
    torch.testing.assert_close(module(at)["picked"], TABLE[at].exp())
    with pytest.raises(nox.InputError, match="index 64"):
        module(torch.tensor([64]))
    with pytest.raises(nox.DomainError, match=r"2\*N <= 12"):
        module(torch.zeros(7, dtype=torch.int64))
    torch.testing.assert_close(module(at)["sum"], 2 * TABLE[at].exp().sum())
    assert module.domain.volume() == 6 and module.inputs["at"].shape[0].is_integer
    assert "grow" in module.kernels[0].ops and len(module.compiled.executable.sites) == 2


def test_an_artifact_of_format_2_keeps_its_cache_and_its_state():
    module, x = nox.load(FORMAT2), torch.randn(2, 3)
    module.state["cache"] = x
    for calls in (1, 2):
        torch.testing.assert_close(module(x)["sums"], (calls + 1) * x.sum(1))
    with pytest.raises(nox.DomainError, match="reaches 12"):
        module(x)
    assert torch.equal(module.state["cache"], x.repeat(1, 3)) and module.state["calls"] == 2


def test_an_artifact_of_format_3_keeps_its_initial_state_its_scratch_and_a_key_of_its_own():
    module, x = nox.load(FORMAT3, rebuild=True, threads=2), torch.randn(40, 5000)
    assert module.state["level"].tolist() == [5, 7] and module.plan.thread_scratch_bytes > 0
    first, again = module(x), module.clone()(x)
    torch.testing.assert_close(first["classes"], x.tanh().softmax(-1))
    assert module.state["level"].tolist() == [10, 14]
    assert not torch.equal(first["noise"], again["noise"])


def test_an_old_artifact_is_saved_again_in_the_newest_format(tmp_path):
    nox.load(FORMAT2).save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "manifest.json").read_text())["format"] == 3
    assert nox.load(tmp_path / "saved")(torch.ones(2, 3))["sums"].tolist() == [3, 3]


def test_a_pickled_reference_module_of_the_first_release_still_calls_its_interpreter():
    compiled = nox.compile(trace(nox.relu, ("n",), domain={"n": (1, 4)}), backend="reference").compiled
    source = "import functools\ninstantiate = lambda arenas, *rest: {None: functools.partial(rest[2][0], arenas)}"
    old = Instance(dataclasses.replace(compiled.executable, source=source))
    assert old([torch.tensor([-1.0, 2.0])])[0].tolist() == [0, 2]


@pytest.mark.parametrize("function", CALLED_BY_OLD_MODULES, ids=lambda function: function.__qualname__)
def test_the_runtime_still_takes_the_calls_of_old_modules(function):
    old, parameters = CALLED_BY_OLD_MODULES[function].split(), list(inspect.signature(function).parameters.values())
    assert [each.name for each in parameters[: len(old)]] == old
    assert all(each.default is not each.empty for each in parameters[len(old) :])


def test_the_runtime_still_has_the_functions_of_old_kernels():
    from nox.runtime import triton_math

    assert not [name for name in CALLED_BY_OLD_KERNELS.split() if not callable(getattr(triton_math, name, None))]


def test_generated_code_imports_only_what_the_format_lists():
    printers = (Path(nox.__file__).parent / "codegen").resolve().rglob("*.py")
    printed = {line for path in printers for line in re.findall(r'"((?:from|import) nox[\w. ]*)"', path.read_text())}
    assert printed == {
        "from nox import errors",
        "from nox.runtime import storage",
        "from nox.runtime import triton_math as nm",
        "from nox.runtime.faults import Faults",
    }


@pytest.mark.parametrize("kind", SAVED_FIELDS, ids=lambda kind: kind.__name__)
def test_no_field_is_unknown_to_the_artifact(kind):
    """A new field must be written in nox/artifact, and read with a default for older artifacts. Then list it here."""
    assert [each.name for each in dataclasses.fields(kind) if each.name[0] != "_"] == SAVED_FIELDS[kind].split()


def test_every_kind_of_dim_keeps_its_record():
    n = S.symbol("n", 1, 9)
    found = S.symbol("found", 0, n * 2, "bound")
    written = ["symbol", "n", 1, 9, "dim"]
    assert records.read_dim(["sum", [3, written, ["div", written, 2]], [-1]]) == 3 * n * (n // 2) - 1
    assert records.read_dim(["symbol", "found", 0, ["sum", [2, written]], "bound"]) == found
    for dim in (7, n % 4, S.minimum(found, 5) * n, S.maximum(n - 3, 2), S.eq(n, 4) + S.ge(found, n)):
        assert records.read_dim(records.write_dim(dim)) == dim
