"""Where C differs from Python: integers of 64 bits, one space of names, and files that outlive an export."""

import itertools

import numpy as np
import pytest
import sympy
import torch

import nox
from tests.export.support import STRICT, Twins, make, python_side, run
from tests.support import M, N, trace

LEAST, MOST = -(2**63), 2**63 - 1
QUICK = f"CFLAGS=-O0 {STRICT}"


def counted(net, folder, dtype="int64"):
    """`net` takes a vector and two integers."""
    with nox.Graph(domain={N: (0, 9)}, max_data_dim=50) as graph:
        x, a, b = map(graph.add_input, [nox.Tensor("x", (N,)), nox.Tensor("a", (), dtype), nox.Tensor("b", (), dtype)])
        graph.add_output(net(x, a, b), "y")
    return Twins(graph, folder, QUICK)


@pytest.mark.parametrize(
    ("net", "numbers"),
    [
        (lambda x, a, b: x.narrow(0, a, b), (1, MOST)),
        (lambda x, a, b: nox.pad(x, (a, b)), (LEAST, LEAST)),
        (lambda x, a, b: nox.arange(a, b), (LEAST, MOST)),
    ],
    ids=["narrow", "pad", "arange"],
)
def test_a_size_from_data_does_not_wrap_round(net, numbers, tmp_path):
    twins, x = counted(net, tmp_path), torch.randn(5)
    twins.refuse(x, *map(torch.tensor, numbers), match="does not fit in 64 bits")
    twins.agree(x, torch.tensor(1), torch.tensor(3))


def test_the_ends_of_int64_are_bounds_of_a_slice(tmp_path):
    twins = counted(lambda x, a, b: nox.cat([nox.slice_axis(x, 0, a, b, step) for step in (1, -2)]), tmp_path)
    for ends in itertools.product([LEAST, LEAST + 1, -2, 0, 3, MOST - 1, MOST], repeat=2):
        twins.agree(torch.randn(5), *map(torch.tensor, ends))


def test_the_ends_of_int64_are_steps_of_a_range(tmp_path):
    twins = counted(lambda x, a, b: nox.arange(7, a, b), tmp_path)
    for end, step in itertools.product([2, 10], [LEAST, -2, 2, MOST]):
        twins.agree(torch.zeros(0), torch.tensor(end), torch.tensor(step))


def test_a_large_uint64_is_no_negative_count(tmp_path):
    twins = counted(lambda x, a, b: nox.pad(x, (a, b)), tmp_path, "uint64")
    twins.refuse(torch.randn(5), np.array(2**64 - 1, np.uint64), np.array(0, np.uint64), match="exceeds any int64")


def test_a_constraint_does_not_wrap_round(tmp_path):
    domain = nox.Domain({N: (0, 2**40), M: (0, 2**40)}, [N * M <= 40])
    twins = Twins(trace(lambda x, y: x.sum() + y.sum(), (N, 0), (M, 0), domain=domain), tmp_path, QUICK)
    twins.refuse(torch.zeros(2**32, 0), torch.zeros(2**32, 0), match="does not fit in 64 bits")
    twins.agree(torch.zeros(8, 0), torch.zeros(5, 0))


def test_a_dim_that_only_state_has_does_not_hide_an_open_one(tmp_path):
    past = sympy.Symbol("past")
    with nox.Graph(domain={N: (2, 6), past: (0, 999)}, state_tensors={"kept": nox.Tensor("kept", (past,))}) as graph:
        nox.set_state("kept", kept := nox.cat([nox.get_state("kept"), nox.Tensor("x", (N // 2,))]))
        graph.add_output(kept.sum() + nox.arange(N), "y")
    twins = Twins(graph, tmp_path, QUICK)
    twins.refuse(torch.zeros(2), match="do not decide N")
    twins.agree(torch.randn(3))
    twins.agree(torch.randn(3))


def test_ports_whose_names_meet_in_c_stay_apart(tmp_path):
    with nox.Graph(state_tensors={"model_out": nox.Tensor("model_out", (1,))}) as graph:
        x, other = nox.Tensor("x/*", (1,)), nox.Tensor("X", (1,))
        nox.set_state("model_out", nox.get_state("model_out") + x)  # whose offset would be MODEL_OUT_AT
        for place, name in enumerate(["y", "y_bytes", "Y", "z_bytes", "z", "y_1", "at"]):
            graph.add_output(x * place + other, name)
    Twins(graph, tmp_path, QUICK).agree(torch.randn(1), torch.randn(1))


@pytest.mark.parametrize("name", ["string", "features", "Math", "numpy"])
def test_a_name_must_not_hide_a_file_of_the_system(name, tmp_path):
    with pytest.raises(nox.InputError, match="would hide"):
        nox.compile(trace(lambda x: x + 1, (4,))).export_c(tmp_path, name)


def test_a_library_that_was_not_built_again_is_refused(tmp_path):
    """Both models have the same weights. The name and the folder are awkward too."""
    folder = make(nox.compile(trace(lambda x: x.sin(), (4,))).export_c(tmp_path / "a b", "shape"), QUICK)
    nox.compile(trace(lambda x: x.cos(), (4,))).export_c(folder, "shape")
    side = python_side(folder, "shape")
    with pytest.raises(side["Error"], match="not those that were exported with this code"):
        side["Model"]()


def test_every_type_passes_through_both_ways_of_trying_an_export(tmp_path):
    with nox.Graph() as graph:
        for dtype in nox.DataType:
            graph.add_output(graph.add_input(nox.Tensor(f"in_{dtype}", (), dtype)), str(dtype))
    folder = make(nox.compile(graph).export_c(tmp_path), QUICK)
    arrays = [np.array(1, str(dtype).replace("bfloat", "uint")) for dtype in nox.DataType]
    arrays[1] = np.array(0x3F80, np.uint16)
    for place, array in enumerate(arrays):
        np.save(tmp_path / f"in{place}", array)
    run(folder / "model_run", "weights.bin", "out", *(f"in{place}.npy" for place in range(len(arrays))), cwd=folder)
    side = python_side(folder)
    for place, (array, found) in enumerate(zip(arrays, side["Model"]()(*arrays).values(), strict=True)):
        np.testing.assert_array_equal(found, array, strict=True)
        np.testing.assert_array_equal(np.load(folder / f"out/{place}.npy"), array, strict=True)
    with pytest.raises(side["Error"], match="bits of its bfloat16"):
        side["Model"]()(arrays[0], 1, *arrays[2:])
