"""The files of an export, as a C programmer meets them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import nox
from nox.graph.custom_op import Op
from tests.export.support import STRICT, make, python_side, run
from tests.support import N, trace

TABLE = torch.arange(12.0).view(6, 2)


def lookup(scale=1):
    with nox.Graph(domain={N: (1, 4)}, state_tensors={"rows": nox.Tensor("rows", (2,))}) as graph:
        rows = nox.constant(TABLE * scale)[nox.Tensor("ids", (N, 2), "int64").sum(1)]
        nox.set_state("rows", total := nox.get_state("rows") + rows.sum(0))
        graph.add_output(rows, "found")
        graph.add_output(total, "total")
    return nox.compile(graph)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    return [make(lookup(scale).export_c(root / name, name)) for scale, name in ((1, "one"), (2, "two"))]


PROGRAM = r"""
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "one.h"
#include "two.h"

#define ALIGNED __attribute__((aligned(ONE_ALIGNMENT)))
static char weights[2][ONE_WEIGHT_BYTES + 64] ALIGNED, arenas[3][(ONE_ARENA_BYTES + 127) / 64 * 64] ALIGNED;
#define REFUSED(call, status, text) assert((call) == status && strstr(one_message(&a), text))

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) assert(fread(weights[i - 1], 1, ONE_WEIGHT_BYTES, fopen(paths[i], "rb")));
    one_instance a, b;
    two_instance c;
    int64_t ids[] = {1, 1, 0, 5};
    float found[ONE_OUT_FOUND_BYTES / 4], total[2];
    one_input in[] = {{ids, {2, 2}}}, state;
    one_output out[] = {{found, sizeof found, {0}}, {total, sizeof total, {0}}};

    REFUSED(one_init(&a, weights[1], ONE_WEIGHT_BYTES, arenas[0], ONE_ARENA_BYTES, 1), ONE_ERROR_WEIGHTS, "not those");
    REFUSED(one_init(&a, weights[0], ONE_WEIGHT_BYTES - 1, arenas[0], ONE_ARENA_BYTES, 1), ONE_ERROR_WEIGHTS, "bytes");
    REFUSED(one_init(&a, weights[0], ONE_WEIGHT_BYTES, arenas[0], ONE_ARENA_BYTES - 1, 1), ONE_ERROR_ARENA, "needs");
    REFUSED(one_init(&a, weights[0], ONE_WEIGHT_BYTES, arenas[0] + 8, ONE_ARENA_BYTES, 1), ONE_ERROR_ARENA, "aligned");
    REFUSED(one_call(&a, in, out), ONE_ERROR_ARGUMENT, "has not succeeded");

    memset(arenas, 0x7b, sizeof arenas);
    assert(!one_init(&a, weights[0], ONE_WEIGHT_BYTES, arenas[0], ONE_ARENA_BYTES, 1));
    assert(!one_init(&b, weights[0], ONE_WEIGHT_BYTES, arenas[1], ONE_ARENA_BYTES, 1));
    assert(!two_init(&c, weights[1], TWO_WEIGHT_BYTES, arenas[2], TWO_ARENA_BYTES, 1));
    assert(!one_get_state(&a, ONE_STATE_ROWS, &state) && !state.data);
    assert(!one_call(&a, in, out) && out[0].shape[0] == 2 && found[2] == 10 && total[0] == 14);

    out[0].bytes = 15;
    REFUSED(one_call(&a, in, out), ONE_ERROR_OUTPUT, "output 0 needs 16 bytes, but has room for 15");
    assert(!one_size_outputs(&a, in, out) && out[0].bytes == 16);
    out[0].data = ids;
    REFUSED(one_call(&a, in, out), ONE_ERROR_ARGUMENT, "overlaps");
    out[0].data = found, in[0].data = NULL;
    REFUSED(one_call(&a, in, out), ONE_ERROR_ARGUMENT, "input 0 is null");
    in[0].data = ids, in[0].shape[0] = INT64_MIN;
    REFUSED(one_call(&a, in, out), ONE_ERROR_DOMAIN, "N is -9223372036854775808");
    in[0].shape[0] = 2;
    assert(!one_call(&a, in, out) && total[0] == 28);
    assert(!one_call(&b, in, out) && total[0] == 14);

    assert(!one_get_state(&a, ONE_STATE_ROWS, &state) && !one_set_state(&b, ONE_STATE_ROWS, &state));
    assert(!one_call(&b, in, out) && total[0] == 42);
    state.shape[0] = 1 << 20;
    REFUSED(one_set_state(&a, ONE_STATE_ROWS, &state), ONE_ERROR_SHAPE, "no room");
    REFUSED(one_get_state(&a, ONE_STATES, &state), ONE_ERROR_ARGUMENT, "no state 1");

    two_input other_in[] = {{ids, {2, 2}}};
    two_output other_out[] = {{found, sizeof found, {0}}, {total, sizeof total, {0}}};
    assert(!two_call(&c, other_in, other_out) && total[0] == 28);
    return 0;
}
"""


@pytest.mark.parametrize("compiler", ["cc -x c -std=c99", "c++ -x c++"])
def test_two_models_link_into_one_program_whose_mistakes_are_reported(folders, compiler, tmp_path):
    (source := tmp_path / "main.c").write_text(PROGRAM)
    libraries = [x for each in folders for x in (f"-I{each}", each / f"lib{each.name}.a")]
    run(*compiler.split(), *STRICT.split(), source, "-x", "none", *libraries, "-lm", "-o", tmp_path / "main")
    run(tmp_path / "main", *(each / "weights.bin" for each in folders))


def test_the_library_has_its_own_names_no_variables_and_no_heap(folders):
    symbols = [line.split()[-2:] for line in run("nm", folders[0] / "libone.a").splitlines() if " " in line]
    assert all(name.startswith("one_") for kind, name in symbols if kind == "T")
    assert not [name for kind, name in symbols if kind in "bBdDC"]
    needed = {name for kind, name in symbols if kind == "U" and not name.startswith(("one_", "_"))}
    assert needed <= {"memcmp", "memcpy", "memmove", "memset"}


def runner(folder, *arguments):
    command = [folder / "one_run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_runner_reads_and_writes_npy_files(folders, order, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[1, 2], [0, 5], [0, 0]], order=order))
    assert runner(folders[0], folders[0] / "weights.bin", tmp_path / "new/out", tmp_path / "ids.npy").returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "new/out/0.npy"), TABLE[[3, 5, 0]])
    np.testing.assert_array_equal(np.load(tmp_path / "new/out/1.npy"), TABLE[[3, 5, 0]].sum(0))


def test_the_runner_names_each_cause_and_exits_with_2(folders, tmp_path):
    good, weights = np.zeros((2, 2), np.int64), folders[0] / "weights.bin"
    arrays = {
        "good": good,
        "int32": good.astype(np.int32),
        "flat": good[0],
        "far": good + 3,
        "swapped": good.astype(">i8"),
    }
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    (tmp_path / "short.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-1])
    (tmp_path / "text.npy").write_text("1, 2, 3, 4, 5, 6")
    for given, file, cause in [
        (weights, "int32", "has the type '<i4', but the model takes int64"),
        (weights, "swapped", "has the type '>i8'"),
        (weights, "flat", "has rank 1"),
        (weights, "far", "index 6 is out of range"),
        (weights, "short", "cut short"),
        (weights, "text", "no .npy file"),
        (weights, "missing", "No such file"),
        (folders[1] / "weights.bin", "good", "not those"),
    ]:
        done = runner(folders[0], given, tmp_path / "out", tmp_path / f"{file}.npy")
        assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "out").exists()
    assert "usage:" in runner(folders[0], weights).stderr
    assert "cannot write" in runner(folders[0], weights, tmp_path / "good.npy", tmp_path / "good.npy").stderr


def test_the_python_file_needs_only_numpy(folders):
    script = (
        "import sys; sys.modules.update(torch=None, nox=None); import one; "
        "print(one.Model()(ids=[[1, 1]])['found'].tolist())"
    )
    assert run(sys.executable, "-B", "-c", script, cwd=folders[0]).strip() == "[[4.0, 5.0]]"
    side = python_side(folders[0], "one")
    for bad, cause in (([[0.5, 1]], "float64 values"), ([1], "rank 2"), (np.full((1, 2), 2**63, np.uint64), "uint64")):
        with pytest.raises(side["Error"], match=cause):
            side["Model"]()(bad)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_builds_the_same(folders, tmp_path):
    run("cmake", "-S", folders[0], "-B", tmp_path, f"-DCMAKE_C_FLAGS={STRICT}", "-DONE_OPENMP=ON")
    run("cmake", "--build", tmp_path)
    model = python_side(folders[0], "one")["Model"](library=tmp_path / "libone.so")
    assert model([[2, 1]])["found"].tolist() == [[6, 7]]
    assert (tmp_path / "libone.a").exists() and (tmp_path / "one_run").exists()


def test_fast_math_is_refused(folders, tmp_path):
    with pytest.raises(AssertionError, match="fast math"):
        make(shutil.copytree(folders[0], tmp_path / "copy"), cflags="-Ofast")


class Reverse(Op):
    def execute_(self, inputs, outputs):
        outputs[0].copy_(inputs[0].flip(0))


REVERSE = """
#include "model.h"
int model_op_reverse(const model_view *in, const model_view *out, void *user) {
    const float *x = in->data;
    for (int64_t i = 0, n = in->shape[0]; i < n; i++) ((float *)out->data)[i] = x[(n - 1 - i) * in->strides[0]];
    return x[0] < 0 && !user ? 7 : 0;
}
"""


def test_a_custom_op_is_a_function_that_the_user_links_in(tmp_path):
    with nox.Graph(domain={N: (1, 9)}) as graph:
        graph.add_op(op := Reverse([nox.Tensor("x", (N, 2))[:, 1]]))
        graph.add_output(op.outputs[0] + 1, "y")
    folder = make(nox.compile(graph).export_c(tmp_path))
    assert (folder / "libmodel.a").exists() and not (folder / "model_run").exists()
    (folder / "ops.c").write_text(REVERSE)
    side = python_side(make(folder, "OPS=ops.c"))
    assert side["Model"]()([[0, 1], [2, 3]])["y"].tolist() == [4, 2]
    with pytest.raises(side["Error"], match="model_op_reverse returned 7"):
        side["Model"]()([[0, -1]])


def test_exporting_again_replaces_only_its_own_files(tmp_path):
    graph = trace(lambda x: x + 1, (4,))
    nox.compile(graph, arch=["native", "portable"]).export_c(tmp_path)
    (tmp_path / "main.c").write_text("mine")
    shutil.copy(tmp_path / "model.c", tmp_path / "backup.c")
    module = nox.compile(graph, arch="portable")
    module.export_c(tmp_path)
    assert sorted(x.name for x in tmp_path.glob("*.c")) == [
        *("backup.c", "main.c", "model.c", "model_kernels_portable.c", "model_run.c")
    ]
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(nox.InputError, match="no part of an earlier export named other"):
        module.export_c(tmp_path, "other")
    assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(nox.InputError, match=r"would overwrite .*Makefile"):
        module.export_c(tmp_path)


@pytest.mark.parametrize("name", ["", "2go", "a-b", "../up", "nox", "NOX_x", None])
def test_a_name_must_suit_c(name, tmp_path):
    with pytest.raises(nox.InputError, match="cannot start C symbols"):
        nox.compile(trace(lambda x: x + 1, (4,))).export_c(tmp_path, name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"backend": "triton"}, "'triton' on cpu"), ({"backend": "reference"}, "'reference'"), ({"debug": True}, "debug")],
)
def test_only_the_c_back_end_is_exported(options, cause, tmp_path):
    with pytest.raises(nox.UnsupportedError, match=cause):
        nox.compile(trace(lambda x: x + 1, (4,)), **options).export_c(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_operator_that_runs_in_torch_is_refused_by_name(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.special.chebyshev_polynomial_t(x, 3)

    with pytest.warns(UserWarning, match="chebyshev"):
        module = nox.compile(nox.from_torch(Net(), (torch.zeros(3),)))
    with pytest.raises(nox.UnsupportedError, match=r"chebyshev_polynomial_t.* run in torch"):
        module.export_c(tmp_path)
