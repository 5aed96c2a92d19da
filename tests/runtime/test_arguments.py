import numpy as np
import pytest
import torch

import nox
from tests.support import M, N, trace

TABLE = torch.arange(40.0).view(10, 4)
GOOD = {"x0": torch.tensor([[1, 2, 3]]), "x1": torch.ones(1, 3, 4)}


def lookup_graph():
    domain = nox.Domain({N: (1, 4), M: [2, 3, 6]}, [N * M <= 12])
    return trace(lambda ids, x: nox.embedding(ids, TABLE) + x, ((N, M), "int64"), (N, M, 4), domain=domain)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_CALLS = [
    ({"x0": GOOD["x0"]}, nox.InputError, "'x1' is missing"),
    ({**GOOD, "mask": 1}, nox.InputError, "'mask' is unknown"),
    ({**GOOD, "x0": GOOD["x0"].int()}, nox.InputError, "'x0' has the type torch.int32, but must be int64"),
    ({**GOOD, "x1": np.ones((1, 3, 4))}, nox.InputError, "'x1' has the type float64"),
    ({**GOOD, "x1": "text"}, nox.InputError, "'x1' is a str"),
    ({**GOOD, "x1": torch.ones(1, 3, 4).to_sparse()}, nox.InputError, "'x1' holds no ordinary dense data"),
    ({**GOOD, "x1": freed(torch.ones(1, 3, 4))}, nox.InputError, "'x1' holds no ordinary dense data"),
    ({**GOOD, "x1": torch._efficientzerotensor(1, 3, 4)}, nox.InputError, "'x1' holds no ordinary dense data"),
    ({**GOOD, "x1": 10**5000}, nox.InputError, "'x1' is an int of over 40 digits"),
    ({**GOOD, "x1": torch.ones(3, 4)}, nox.ShapeError, "'x1' has rank 2"),
    ({**GOOD, "x1": torch.ones(1, 3, 5)}, nox.ShapeError, "axis 2 of the input 'x1' is 5"),
    ({**GOOD, "x1": torch.ones(1, 2, 4)}, nox.ShapeError, "M is 3 on axis 1 of the input 'x0'"),
    ({"x0": ids(5, 2), "x1": torch.ones(5, 2, 4)}, nox.DomainError, "N is 5 .* allows 1 to 4"),
    ({"x0": ids(1, 4), "x1": torch.ones(1, 4, 4)}, nox.DomainError, r"M is 4 .* only \[2, 3, 6\]"),
    ({"x0": ids(3, 6), "x1": torch.ones(3, 6, 4)}, nox.DomainError, r"M\*N <= 12"),
    ({**GOOD, "x0": torch.tensor([[1, 10, 3]])}, nox.InputError, "embedding: index 10 is out of range .* size 10"),
    ({**GOOD, "x0": torch.tensor([[-11, 0, 0]])}, nox.InputError, "index -11 is out of range"),
    ({**GOOD, "x0": torch.tensor([[0, 0, 2**62]])}, nox.InputError, f"index {2**62} is out of range"),
]


def test_each_bad_call_names_its_cause_and_the_next_good_one_works(target):
    module = nox.compile(lookup_graph(), **target)
    for inputs, error, message in BAD_CALLS:
        with pytest.raises(error, match=message):
            module(**inputs)
        assert torch.equal(module(**GOOD)["y0"].cpu(), TABLE[GOOD["x0"]] + 1)


def test_an_unbounded_dim_is_refused_with_a_domain_to_paste():
    graph = trace(lambda x: x + 1, (N, M), domain={N: (1, 4)})
    for stage in (nox.plan, nox.compile):
        with pytest.raises(nox.DomainError, match=r"\['M'\] have no bound.*'M': \(1, 128\)"):
            stage(graph)


def test_an_arena_too_large_for_the_device_is_refused_but_can_be_planned():
    graph = trace(lambda x: (x @ x.T) @ x, (N, 8), domain={N: (1, 10**7)})
    assert nox.plan(graph).arena_bytes["cpu"] >= 4 * 10**14
    with pytest.raises(nox.DeviceError, match=r"the arena needs .* narrow the domain"):
        nox.compile(graph)


def test_inputs_may_be_arrays_numbers_or_tensors_of_any_strides(target):
    module = nox.compile(trace(lambda x, k: x * k, (N, 3), (), domain={N: (1, 8)}), **target)
    base = np.arange(48, dtype=np.float32).reshape(8, 6)
    frozen = np.broadcast_to(base[0, :3], (4, 3))
    tracked = torch.ones(2, 3, requires_grad=True)
    for x in (
        base[::-2, 1:4],
        base[:3, :3].T,
        frozen,
        base[:2, :3].astype(">f4"),
        torch.from_numpy(base)[:, ::2],
        tracked,
    ):
        expected = torch.tensor(x.tolist()) * 2
        assert torch.equal(module(x, 2)["y0"].cpu(), expected)
        assert torch.equal(module.run([x, np.float32(2)])["y0"].cpu(), expected)


def test_an_array_of_one_element_may_have_any_stride():
    module = nox.compile(trace(lambda x: x * 2, (1,)), backend="reference")
    record = np.array([(3, 1)], dtype=[("x", "f4"), ("flag", "u1")])
    assert [module(x)["y0"].item() for x in (record["x"], np.float32([3])[::-1])] == [6, 6]


def test_a_dim_inside_a_formula_is_solved_for_and_an_ambiguous_one_refused():
    module = nox.compile(trace(lambda x: x + 1, (2 * N + 1, M // 2), domain={N: (1, 9), M: (2, 64)}))
    assert module(torch.zeros(7, 5))["y0"].shape == (7, 5)
    with pytest.raises(nox.DomainError, match="no point of the domain"):
        module(torch.zeros(6, 5))
    module = nox.compile(trace(lambda x: x * M, (M // 2,), domain={M: (2, 64)}))
    with pytest.raises(nox.DomainError, match="do not decide M"):
        module(torch.zeros(5))


def test_out_is_filled_even_where_it_overlaps_an_input_or_is_strided(target):
    module = nox.compile(trace(lambda x: x.flip(0) + 1, (N,), domain={N: (1, 99)}), **target)
    x = torch.arange(50.0)
    expected = x.flip(0) + 1
    for out in (torch.empty(50), torch.empty(100)[::2], x):
        assert module.run([x], out={"y0": out})["y0"].data_ptr() == out.data_ptr()
        assert torch.equal(out, expected)
    with pytest.raises(nox.ShapeError, match=r"has shape \[49\]"):
        module.run([x], out=[torch.empty(49)])


def test_an_out_that_data_sizes_comes_back_trimmed():
    module, out = nox.compile(trace(lambda x: x[x > 0], (6,))), torch.zeros(6)
    assert module.run([torch.tensor([1.0, -1, 2, -2, 3, -3])], out=out)["y0"].tolist() == [1, 2, 3] == out[:3].tolist()


def test_tensorflows_spelling_of_a_name_finds_inputs_and_outputs():
    module = nox.compile(trace(lambda x: x + 1, (1,)), backend="reference")
    assert module.run({"x0:0": torch.ones(1)})["y0:0"].item() == 2
    with pytest.raises(nox.InputError, match="'x0:1' is unknown"):
        module.run({"x0:1": torch.ones(1)})
