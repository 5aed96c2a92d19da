"""A quick seeded slice of `python -m tests.fuzz`. `--planted` shows that it catches faults."""

from dataclasses import replace

import pytest

from tests.fuzz import checks, generator


def compared(case, check):
    message, count = checks.examine(case, check)
    assert message is None, f"\n{case}\n{message}"
    return count


def on_two_architectures(case):
    """Each further one would cost a build of the microkernels."""
    return replace(case, options=case.options | {"arch": "x86-64-v3"}) if "arch" in case.options else case


@pytest.mark.parametrize(
    "moves",
    [
        "permute reshape slice_axis rearrange arithmetic",
        "pad concatenate rearrange reshape unary",
        "reduce permute reshape arithmetic normalise",
        "loop branch state arithmetic permute reduce",
        "loop reduce arithmetic",
        "matmul permute rearrange normalise",
    ],
    ids=["views", "masks", "rows", "control", "loops", "stored"],
)
def test_generated_c_agrees_with_torch_where_few_kinds_of_op_meet(moves):
    assert compared(on_two_architectures(generator.generate(0, graphs=6, only=[moves])), "c")


@pytest.mark.parametrize("seed", [0, 1, 2, 4])
def test_generated_c_agrees_with_torch(seed):
    case = on_two_architectures(generator.generate(seed))
    assert compared(case, "c") == compared(case, "reference") > 0


def test_an_export_agrees_with_torch():
    case = generator.generate(3, graphs=2, large=0, only=["loop branch state sized_by_data custom"], steps=(3, 4))
    assert all(part in str(case) for part in ("set_state", "= for ", "= if ", "reverse_axes"))
    assert compared(case, "exported c")


@pytest.mark.parametrize("seed", range(100, 103))
def test_generated_triton_agrees_with_torch(seed):
    assert compared(generator.generate(seed, graphs=2, large=0), "triton")


@pytest.mark.parametrize("seed", range(200, 202))
def test_an_imported_model_and_onnx_runtime_agree_with_torch(seed):
    case = generator.generate(seed, graphs=6, large=0)
    assert compared(case, "onnx on reference") >= compared(case, "onnxruntime") > 0


@pytest.mark.parametrize("seed", range(300, 302))
def test_the_regions_for_tensorrt_agree_with_torch_as_onnx(seed):
    moves = "matmul convolve attend reduce slice_axis pad arithmetic unary loop branch"
    assert compared(generator.generate(seed, graphs=6, large=0, only=[moves]), "regions on reference")
