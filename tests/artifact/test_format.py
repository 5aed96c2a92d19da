"""Each format must load in every later release.

The `format` folders hold artifacts from the first release of each, without their built code. Never write them anew:
if a test here fails, then users' artifacts have stopped loading too.
"""

import inspect
import json
import pkgutil
import shutil
import struct
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nox
from nox import symbolic as S
from nox.artifact import externals, folder
from nox.artifact import manifest as records
from nox.artifact.manifest import ObjectRecord
from nox.runtime.formats import USED_BY_MODULES
from tests.sharding.team import on_ranks

FORMAT1, FORMAT2, FORMAT3 = (Path(__file__).parent / f"format{n}" for n in (1, 2, 3))

TABLE = torch.arange(64.0) / 64
HEADER = b'{"weights": {"dtype": "U8", "shape": [256], "data_offsets": [0, 256]}}'.ljust(248)

CALLED_BY_OLD_KERNELS = """
    acos acosh asin asinh atan atan2 atanh checked cos cosh dot erf exp expm1 floor_div floor_mod fmod from_bfloat16
    integer_power load log log1p maximum minimum overlap pow quotient reduce_add reduce_max reduce_min reduce_mul
    remainder round shift_left shift_right sin sinh sort_key steps store tan tanh to_bfloat16
    awaited bank decoded flushed_exp2 fma is_last nibbles picked places repeated scan_max share
"""


def first_release(backend, tmp_path):
    path = shutil.copytree(FORMAT1 / backend, tmp_path / "old")
    (path / "cpu").mkdir(exist_ok=True)
    (path / "cpu" / "weights.safetensors").write_bytes(struct.pack("<Q", 248) + HEADER + TABLE.numpy().tobytes())
    return path


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_an_artifact_of_the_first_release_still_runs(backend, tmp_path):
    module, at = nox.load(first_release(backend, tmp_path), rebuild=True), torch.tensor([3, -1, 0, 40, 7])
    torch.testing.assert_close(module(at)["picked"], TABLE[at].exp())
    with pytest.raises(nox.InputError, match="index 64"):
        module(torch.tensor([64]))
    with pytest.raises(nox.DomainError, match=r"2\*N <= 12"):
        module(torch.zeros(7, dtype=torch.int64))
    torch.testing.assert_close(module(at)["sum"], 2 * TABLE[at].exp().sum())
    assert module.domain.volume() == 6 and module.inputs["at"].shape[0].is_integer
    assert "grow" in module.kernels[0].ops
    module.save(tmp_path / "again")
    timed = nox.load(tmp_path / "again").profile([at], repeats=1).kernels
    assert [kernel.name for kernel in timed] == module.kernels.keys() and all(kernel.bytes > 0 for kernel in timed)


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


@pytest.mark.parametrize(("path", "names"), USED_BY_MODULES.items())
def test_the_runtime_still_takes_the_calls_of_old_modules(path, names):
    old, parameters = names.split(), list(inspect.signature(pkgutil.resolve_name(path)).parameters.values())
    assert [each.name for each in parameters[: len(old)]] == old
    assert all(each.default is not each.empty for each in parameters[len(old) :])


def test_the_runtime_still_has_the_functions_of_old_kernels():
    from nox.runtime import triton_math

    assert not [name for name in CALLED_BY_OLD_KERNELS.split() if not callable(getattr(triton_math, name, None))]


def test_a_custom_op_may_hold_a_factory_under_its_old_path():
    assert (
        externals.read(
            ObjectRecord("nox.ops.base:Op", {"name": "op", "f": ["import", "nox.api.factories.activations:relu"]})
        ).op.f
        is nox.relu
    )


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_an_old_artifact_without_its_outputs_is_refused(backend, tmp_path):
    manifest = json.loads((path := first_release(backend, tmp_path) / "manifest.json").read_text())
    manifest["signature"]["outputs"] = []
    path.write_text(json.dumps(manifest | {"checksum": folder._seal(manifest)}))
    with pytest.raises(nox.ModelError, match="lists 0 outputs"):
        nox.load(path.parent, rebuild=True)


def test_every_kind_of_dim_keeps_its_record():
    n = S.symbol("n", 1, 9)
    found = S.symbol("found", 0, n * 2, "bound")
    written = ["symbol", "n", 1, 9, "dim"]
    assert records.read_dim(["sum", [3, written, ["div", written, 2]], [-1]]) == 3 * n * (n // 2) - 1
    assert records.read_dim(["symbol", "found", 0, ["sum", [2, written]], "bound"]) == found
    for dim in (7, n % 4, S.minimum(found, 5) * n, S.maximum(n - 3, 2), S.eq(n, 4) + S.ge(found, n)):
        assert records.read_dim(records.write_dim(dim)) == dim


def test_a_generator_of_format_3_still_generates_and_calls_torch():
    """Its activation is a Chebyshev polynomial, which runs in torch. The tokens are those that transformers gave."""
    pytest.importorskip("transformers")
    generator = nox.generation.load(Path(__file__).parent / "format3-generator")
    ids, mask = torch.tensor([[3, 9, 4, 7], [0, 5, 11, 2]]), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
    tokens = generator.generate(ids, mask, max_new_tokens=6, repetition_penalty=1.5)
    assert tokens[:, 4:].tolist() == [[1, 15, 5, 15, 4, 15], [13, 8, 15, 4, 15, 4]]
    assert generator.modules["decoder"].plan.fallback_bytes > 0


def test_an_artifact_of_format_3_keeps_its_rounds_its_split_keys_and_its_narrow_cache():
    module, weights = nox.load(Path(__file__).parent / "format3-rounds"), (torch.arange(128.0).view(16, 8) % 7 - 3) / 64
    module.state["cache"] = past = torch.randn(70, 8).half().float()
    result = module(x=(x := torch.randn(1, 16)), last=2.0)["y"]
    cache = torch.cat([past, *((x + step) @ weights for step in range(3))])
    torch.testing.assert_close(module.state["cache"], cache, rtol=0, atol=2e-3)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(cache[-1:], cache, cache), rtol=0, atol=2e-3)


def train_on(mesh):
    """The step was saved after one batch of ones."""
    step = nox.load(Path(__file__).parent / "format3-ranks", mesh=mesh, rebuild=True)
    weight, batches = (
        (torch.arange(6.0) / 4).requires_grad_(),
        [torch.ones(3, 6), torch.randn(4096, 6), torch.randn(1, 6)],
    )
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.5)
    for x in batches:
        optimizer.zero_grad()
        (loss := (x * weight - 1).square().mean()).backward()
        optimizer.step()
        if x is not batches[0]:
            torch.testing.assert_close(step(x)["loss"], loss)
        torch.testing.assert_close(step.state["weight"], weight)


def test_a_step_of_format_3_trains_on_with_its_momentum_on_two_ranks():
    on_ranks(2, train_on)
