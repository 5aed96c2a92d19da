"""Operators that nox lacks run in torch."""

import subprocess
import sys
import warnings

import pytest
import torch

import nox
from nox.frontends.pytorch import op_map
from tests.frontends.pytorch.support import assert_matches, imported, model_of

ROWS = {"shapes": {"x": ("n", 4)}, "domain": {"n": (1, 9)}}


@torch.library.custom_op("nox_tests::positives", mutates_args=())
def positives(x: torch.Tensor, times: int) -> torch.Tensor:
    return x[x > 0] * times


@positives.register_fake
def _(x, times):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("nox_tests::shift_", mutates_args=("x",))
def shift_(x: torch.Tensor, by: float) -> None:
    x.add_(by)


def rows(n):
    return torch.randn(n, 4, generator=torch.Generator().manual_seed(n))


def gram(x):
    return x.T @ x + torch.eye(4)


def lacking(self, x):
    return torch.linalg.cholesky(gram(x)).relu() + torch.special.bessel_j0(x).sum(0)


def quietly_imported(model, **options):
    with pytest.warns(UserWarning, match="run in torch"):
        return imported(model, **ROWS, **options)


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
def test_one_warning_names_the_operators_and_the_module_lists_them(backend):
    model = model_of(lacking)
    with pytest.warns(UserWarning) as warned:
        module = imported(model, backend=backend, **ROWS)
    (message,) = [str(each.message) for each in warned]
    assert "aten.linalg_cholesky" in message and "aten.special_bessel_j0" in message
    assert warned[0].filename.endswith("support.py")
    for n in (1, 5, 9):
        assert_matches(module, model, rows(n))
    if backend != "reference":
        names = {call.name for call in module.library_calls}
        assert {"aten.linalg_cholesky.default", "aten.special_bessel_j0.default"} <= names


def test_torch_compile_warns_once_however_often_it_compiles():
    torch._dynamo.reset()
    model = model_of(lacking)
    compiled = torch.compile(model, backend="nox", dynamic=True, fullgraph=True, options={"backend": "reference"})
    with warnings.catch_warnings(record=True, action="always") as warned, torch.no_grad():
        for n in (3, 7, 40):
            torch.testing.assert_close(compiled(rows(n)), model(rows(n)))
    assert sum("run in torch" in str(each.message) for each in warned) == 1


def test_without_the_fallback_all_missing_operators_are_listed_and_can_be_added(monkeypatch):
    model = model_of(lambda self, x: torch.special.bessel_j0(x) + torch.special.airy_ai(x))
    listed = r"aten\.special_airy_ai.*aten\.special_bessel_j0.*fallback=True"
    with pytest.raises(nox.UnsupportedError, match=listed):
        nox.from_torch(model, torch.ones(2), fallback=False)
    torch._dynamo.reset()
    with pytest.raises(nox.UnsupportedError, match=listed), torch.no_grad():
        torch.compile(model, backend="nox", options={"fallback": False})(torch.ones(2))
    monkeypatch.setitem(op_map, "aten.special_bessel_j0", nox.neg)
    monkeypatch.setitem(op_map, "aten.special_airy_ai", nox.square)
    assert imported(model, torch.ones(1), fallback=False)(torch.tensor([3.0]))["output"].item() == 6


def test_an_operator_whose_function_refuses_runs_in_torch_and_leaves_no_trace(monkeypatch):
    def refuse(x):
        x.index_select(0, nox.arange(x.dims[0]) + 1).sum().cast("int64").reshape(()) + x[x.dims[0] - 2]
        raise nox.UnsupportedError("not these arguments; use others")

    monkeypatch.setitem(op_map, "aten.sin", refuse)
    model = model_of(lambda self, x: x.sin() + 1)
    with pytest.warns(UserWarning, match=r"aten\.sin\.default \(not these arguments\)"):
        module = imported(model, **ROWS)
    assert_matches(module, model, rows(1))


def test_a_function_that_refuses_leaves_the_state_as_it_was(monkeypatch):
    def refuse(x):
        graph = x.graph.root
        graph.add_state("calls", nox.Tensor("calls", (), "float32"), 5.0)
        nox.update_state("calls", nox.get_state("calls") + x.sum())
        raise nox.UnsupportedError("not these arguments; use others")

    monkeypatch.setitem(op_map, "aten.sin", refuse)
    model = model_of(lambda self, x: (x + 1).sin())
    with pytest.warns(UserWarning, match="not these arguments"):
        module = imported(model, **ROWS)
    assert_matches(module, model, rows(2))
    assert module.state["calls"].item() == 5


def test_it_saves_loads_and_reports_its_memory(tmp_path):
    model = model_of(lacking)
    quietly_imported(model, backend="c").save(tmp_path / "model")
    loaded = nox.load(tmp_path / "model")
    assert_matches(loaded, model, rows(6))
    assert loaded.plan.fallback_bytes == 9 * 4 * 4
    assert "outside the arena" in repr(loaded.plan)


@pytest.mark.slow
def test_loading_without_the_library_of_a_custom_operator_names_it(tmp_path):
    model = model_of(lambda self, x: positives(x, 2))
    quietly_imported(model, backend="c", max_data_dim=36).save(tmp_path / "model")
    code = f"import nox, torch; nox.load({str(tmp_path / 'model')!r})(torch.ones(2, 4))"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ModelError: the module calls torch.ops.nox_tests.positives.default, which is not registered" in failure


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_size_that_depends_on_data_needs_a_bound_and_keeps_to_it(backend):
    model = model_of(lambda self, x: positives(x, x.shape[0]).cumsum(0))
    with pytest.raises(nox.UnsupportedError, match=r"nox_tests\.positives.*nothing bounds it.*max_data_dim"):
        nox.from_torch(model, **ROWS)
    module = quietly_imported(model, backend=backend, max_data_dim=20)
    for x in (rows(3), -rows(2).abs(), rows(5).abs()):
        assert_matches(module, model, x)
    with pytest.raises(nox.DomainError, match="extent of 24, but max_data_dim is 20"):
        module(rows(6).abs())


def test_arguments_that_are_equal_in_python_stay_apart():
    def forward(self, x):
        counts = (x * 3).long()
        return [torch.special.chebyshev_polynomial_t(x, n) for n in (2, 3)], torch.special.zeta(counts.abs() + 2, 1.5)

    assert_matches(quietly_imported(model_of(forward), backend="c"), model_of(forward), rows(4))


def test_a_custom_operator_may_write_to_an_operand():
    def forward(self, x):
        doubled = x * 2
        shift_(doubled, 0.5)
        return doubled + x

    assert_matches(quietly_imported(model_of(forward), backend="c"), model_of(forward), rows(3))


def test_complex_values_pass_between_operators_in_torch():
    model = model_of(lambda self, x: torch.linalg.inv(torch.complex(gram(x), gram(x).flip(0))).imag)
    assert_matches(quietly_imported(model, backend="c"), model, rows(5))


def test_an_operator_on_constants_runs_once_at_import():
    model = model_of(lambda self, x: x @ torch.linalg.inv(self.matrix), matrix=gram(rows(3)))
    module = imported(model, backend="c", fallback=False, **ROWS)
    assert not module.library_calls
    assert_matches(module, model, rows(2))


@pytest.mark.parametrize("route", ["from_torch", "compile"])
def test_an_operator_that_fails_in_torch_raises_and_changes_no_state(route):
    def forward(self, x):
        self.calls.add_(1)
        return torch.linalg.cholesky(x.T @ x + torch.eye(4) * x[0, 0]).sum() * 0 + self.calls

    torch._dynamo.reset()
    model = model_of(forward, calls=torch.zeros(()))
    with pytest.warns(UserWarning, match="run in torch"), torch.no_grad():
        run = imported(model, backend="c", **ROWS) if route == "from_torch" else torch.compile(model, backend="nox")
        with pytest.raises(nox.InputError, match="positive-definite"):
            run(-torch.ones(2, 4))
        result = run(torch.ones(2, 4))
    assert (result["output"] if route == "from_torch" else result).item() == 1
