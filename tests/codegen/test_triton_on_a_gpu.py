"""The cases of tests/codegen/triton/ as machine code on a GPU. The quantised ones have their own test there."""

import pytest
import torch

import nox
from nox.codegen.triton import build, frame, printer
from nox.codegen.triton.gpus import own_gpu
from nox.codegen.triton.spec import Settings, Variant
from nox.dtypes import DataType
from nox.errors import CompileError, InputError
from nox.ir.scalar_ops import SCALAR_OPS
from nox.runtime import arguments
from nox.runtime.cuda.gpu import CudaDevice
from nox.runtime.cuda.launch import LoadedKernel
from nox.symbolic.domain import Domain
from tests.codegen.triton import cases
from tests.codegen.triton.attention_cases import ATTENTION
from tests.codegen.triton.cases import GENERIC
from tests.codegen.triton.conv_cases import CONVS
from tests.codegen.triton.fused_cases import FUSED
from tests.codegen.triton.long_row_cases import LONG_ROWS
from tests.codegen.triton.mask_cases import MASKS
from tests.codegen.triton.matmul_cases import MATMULS
from tests.codegen.triton.quantised_cases import QUANTISED
from tests.codegen.triton.test_triton_scalars import assert_identical, results_beside_expected
from tests.support import assert_results, trace

pytestmark = pytest.mark.gpu
CASES = cases.CASES | QUANTISED | MATMULS | FUSED | ATTENTION | LONG_ROWS | CONVS | MASKS
ULPS = 8  # CUDA allows its float32 functions up to 4, and NumPy's vectorised ones as many


def test_one_kernel_runs():
    module = nox.compile(trace(lambda x: x + 1, (4,)), device="cuda")
    assert_results(module(torch.arange(4.0)), torch.arange(1.0, 5))


def launch_on_the_gpu(launch, inputs):
    gpu, device = own_gpu("cuda"), arguments.torch_device("cuda")
    printed = printer.print_kernel(launch, "ops", Settings(Domain(), (gpu,), variant=Variant((32,), 1)))
    (built,) = build.build_cubins([(printed, gpu)])
    outputs = [torch.empty(len(inputs[0]), dtype=slot.dtype.torch, device=device) for slot in launch.kernel.slots[2:]]
    inputs = [x.to(device) for x in inputs]
    with CudaDevice("cuda", {}, [], debug=False) as cuda:
        LoadedKernel(built.cubin, cuda.queue)(printed.grid, *inputs, *outputs)
    return [x.cpu() for x in outputs]


@pytest.mark.parametrize("dtype", DataType, ids=str)
def test_scalar_ops_and_conversions_agree_with_their_reference(dtype):
    """Only what IEEE 754 does not require to be rounded exactly may differ. All that is wrong is listed."""
    wrong = []
    for found, expected, what in results_beside_expected(dtype, launch_on_the_gpu):
        op = what.partition("(")[0]
        try:
            if found.is_floating_point() and op != "remainder" and op in SCALAR_OPS and SCALAR_OPS[op].cost >= 16:
                limits = torch.finfo(found.dtype)
                rtol = limits.eps * (ULPS if found.itemsize > 2 else 1)
                torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol * limits.tiny, equal_nan=True)
            else:
                assert_identical(found, expected, what)
        except AssertionError as error:
            wrong.append((what, " ".join(str(error).split())[:300]))
    if wrong:
        pytest.fail(f"{wrong[0][1]}\nwrong: {[what for what, _ in wrong]}")


@pytest.mark.parametrize("name", GENERIC)
def test_schedules_match_the_reference(name):
    GENERIC[name].check(device="cuda")


@pytest.mark.parametrize("name", [name for name in CASES if name not in GENERIC])
def test_templates_match_the_reference(name):
    CASES[name].check(device="cuda")


@pytest.mark.parametrize("function", [lambda x, i: x[i], lambda x, i: x.t() @ x + x[i].sum(0)])
def test_a_bad_index_is_reported_and_the_next_call_works(function):
    module = nox.compile(trace(function, (10, 64), ((90,), "int64")), device="cuda")
    x, good = torch.randn(10, 64), torch.randint(-10, 10, (90,))
    for bad in (10, -11, 2**40):
        with pytest.raises(InputError, match=f"index {bad} "):
            module(x, good.index_fill(0, torch.tensor([77]), bad))
    assert_results(module(x, good), function(x, good), 1e-4, 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_wide_indices_give_the_same_results(name, monkeypatch):
    monkeypatch.setattr(frame, "NARROW_LIMIT", 0)
    CASES[name].check(CASES[name].points[:1], device="cuda")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("choice", [1, -1])
def test_candidates_of_tuning_give_the_same_results(name, choice, monkeypatch):
    def only_the_chosen(launch, settings):
        options = printer.candidates(launch, settings)
        return [(1, options[choice % len(options)])]

    monkeypatch.setattr(printer, "schedules", only_the_chosen)
    try:
        CASES[name].check(CASES[name].points[:1], device="cuda")
    except CompileError as error:
        if "bytes of shared memory" not in str(error):
            raise
        pytest.skip("tuning drops a candidate that does not fit in shared memory")
