"""What Triton's compiler makes of a kernel, which its interpreter cannot show: the PTX is run on the CPU."""

import pytest
import torch

import nox
from nox.codegen.triton.build import build_cubins
from nox.codegen.triton.spec import GPU_SPECS, Parameter, PrintedKernel
from tests.codegen.triton.ptx_machine import PtxKernel, emulated
from tests.support import assert_results, trace

BODIES = {
    "floor": "tl.store(x + i, nm.floor_div(i - n, 48) * 100 + nm.floor_mod(i - n, 48))",
    "racing": "tl.store(x + i, tl.load(x + 255 - i))",
}


@pytest.fixture(scope="module")
def kernels():
    parameters = (Parameter("x", "*i32", 16, "base"), Parameter("n", "i32", 16, "dim"))
    source = "@triton.jit\ndef {}(x, n):\n    i = tl.arange(0, 256)\n    {}\n"
    printed = [PrintedKernel(name, source.format(name, body), parameters, (1,), 2, 1) for name, body in BODIES.items()]
    return dict(zip(BODIES, map(PtxKernel, build_cubins([(each, GPU_SPECS["sm_80"]) for each in printed]))))


def test_a_run_of_negative_numbers_is_divided_one_by_one():
    def divisions(ops, start):
        run = ops.arange(512) + start * 16
        return ops.div(run, 16, rounding_mode="trunc") * 100 + run % 32

    with emulated():
        module = nox.compile(trace(lambda start: divisions(nox, start), ((), "int64")), backend="triton")
        assert_results(module(torch.tensor(-5)), divisions(torch, -5))


def test_a_run_of_negative_indices_rounds_down(kernels):
    found, run = torch.zeros(256, dtype=torch.int32), torch.arange(256) - 96
    kernels["floor"].launch((1,), found, 96)
    assert found.tolist() == (run // 48 * 100 + run % 48).tolist()


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [("racing", slice(None), "race"), ("floor", slice(1, None), "misaligned"), ("floor", slice(252), "out of bounds")],
)
def test_the_machine_sees_what_would_go_wrong_on_a_gpu(kernels, name, part, message):
    with pytest.raises(AssertionError, match=message):
        kernels[name].launch((1,), torch.zeros(260, dtype=torch.int32)[part], 0)
