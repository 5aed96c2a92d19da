import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import nox
from nox.onnx.operator import OPERATORS
from tests.cli.support import DIMS, NET, write_model
from tests.quantised.stored import dequantised
from tests.support import trace


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "nox", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in ("inspect", "verify", "draw"))
    assert not {"torch", "numpy", "sympy", "onnx"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_four_commands_give_a_verified_and_timed_artifact(noxc):
    assert "--dim batch=1:128 --dim seq=1:128" in noxc("inspect net.onnx").out
    assert "net.nox" in noxc(f"compile net.onnx {DIMS} --where 'batch*seq<=16'").out
    verified = noxc("verify net.onnx net.nox --json")
    points = {tuple(each["point"].values()) for each in verified["points"]}
    assert {(1, 2), (1, 8), (4, 2), (4, 3), (2, 8)} <= points and all(a * b <= 16 for a, b in points)
    assert {each["status"] for each in verified["points"]} == {"same"}
    (timed,) = noxc("bench net.nox --at batch=2,seq=8 --seconds 0 --json")["points"]
    assert timed["point"] == {"batch": 2, "seq": 8} and 0 < timed["p10_ms"] <= timed["median_ms"]
    facts = noxc("inspect net.nox --json")
    assert (facts["dims"], facts["where"]) == ({"batch": "1:4", "seq": "2,3,8"}, ["batch*seq <= 16"])
    assert facts["runs_here"] and facts["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", "seq"]}]


def test_inspect_lists_all_that_is_unsupported(noxc):
    write_model("odd.onnx", "odd (float[n] x) => (float[n] y) { [first] a = my.Odd(x) b = Relu(a) y = my.Rare(b) }")
    facts = noxc("inspect odd.onnx --json", status=1)
    assert facts["unsupported"] == {"my.Odd": ["first"], "my.Rare": ["y"]}
    assert (facts["ops"]["Relu"], facts["dims"], facts["inputs"][0]["shape"]) == (1, {"n": None}, ["n"])


def test_run_reads_and_writes_both_kinds_of_file(noxc):
    x = np.load("x.npy")
    noxc(f"compile net.onnx {DIMS}")
    np.savez("named.npz", gain=np.float32(2), x=x)
    np.savez("ordered.npz", x, np.float32(2))
    np.save("fortran.npy", np.asfortranarray(x).astype(">f4"))
    for arguments in ("named.npz", "ordered.npz", "--threads 1 x=x.npy gain=2", "gain=2 fortran.npy"):
        noxc(f"run net.nox {arguments} -o out/y.npz")
        np.testing.assert_allclose(np.load("out/y.npz")["y"], np.tanh(2 * x) + x, rtol=1e-5)
    noxc("run net.onnx x.npy -o y.npy --constant gain=3 --keep scaled")
    np.testing.assert_allclose(np.load("y.npy"), 3 * x)


def test_one_number_can_be_a_vector(noxc):
    write_model("neg.onnx", "neg (int64[n] x) => (int64[n] y) { y = Neg(x) }")
    assert noxc("run neg.onnx x=7 --backend reference").out.split() == ["y", "int64[1]", "-7"]


@pytest.mark.parametrize("device", ["cuda:256", "cuda:01", "cuda:99999999999"])
def test_a_gpu_that_torch_cannot_name_is_refused(noxc, device):
    assert "unknown device" in noxc(f"compile net.onnx {DIMS} --device {device}", status=2).err


def test_verify_names_the_first_node_that_differs(noxc, monkeypatch):
    monkeypatch.setitem(OPERATORS, ("", "Tanh"), lambda node, x: nox.sigmoid(x))
    facts = noxc(f"verify net.onnx {DIMS} --json", status=1)
    assert not facts["ok"] and (facts["first_node"]["node"], facts["first_node"]["op"]) == ("squash", "Tanh")


def test_verify_fails_for_an_artifact_of_another_model(noxc):
    noxc(f"compile net.onnx {DIMS}")
    write_model("other.onnx", NET.replace("Add", "Sub"))
    assert "made from another model" in noxc("verify other.onnx net.nox", status=1).out


def test_verify_does_not_pass_when_nothing_was_compared(noxc):
    write_model("pick.onnx", "pick (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }")
    assert "nothing was verified" in noxc("verify pick.onnx --fill at=9", status=1).out
    assert "agrees" in noxc("verify pick.onnx --fill at=-4:3").out


def test_state_shapes_and_constants_reach_the_importer_and_verify(noxc):
    text = "cell (float[] x, float[n] h, float k) => (float[n] y, float[n] g) { y = Mul(x, k) g = Add(h, y) }"
    write_model("cell.onnx", text)
    options = "--shape x=n --state h=g --constant k=0.5"
    facts = noxc(f"compile cell.onnx --dim n=1:5 --gear n=2 {options} --json")
    assert [[each["name"] for each in facts[role]] for role in ("inputs", "state", "outputs")] == [["x"], ["h"], ["y"]]
    assert "agrees" in noxc(f"verify cell.onnx cell.nox {options}").out
    assert "--constant" in noxc("verify cell.onnx cell.nox --state h=g", status=2).err


def test_draw_writes_the_graph_the_plan_and_the_report(noxc, tmp_path):
    noxc("draw net.onnx -o graph.dot")
    noxc(f"draw net.onnx {DIMS} --memory -o plan.svg")
    noxc(f"draw net.onnx {DIMS} -o report.html")
    for name, text in {"graph.dot": "squash: Tanh", "plan.svg": "<svg", "report.html": "<td>squash</td>"}.items():
        assert text in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.onnx", "cannot read 'absent.onnx'"),
        ("inspect x.npy", "a NumPy array"),
        ("inspect net.onnx --dim bach=1:2", "'bach'"),
        ("bench absent.nox", "does not exist"),
        ("compile net.onnx --dim batch=1:4", "--dim seq=1:128"),
        ("compile net.onnx --dim batch=1-4", "write a range"),
        (f"compile net.onnx {DIMS} --where batch>9", "no point"),
        (f"compile net.onnx {DIMS} --arch pentium", "unknown arch"),
        (f"compile net.onnx {DIMS} -o x.npy", "is no nox artifact"),
        (f"compile net.onnx {DIMS} --backend reference", "nothing to save"),
        (f"bench net.onnx {DIMS} --at batch=9,seq=2", "batch is 9"),
        (f"bench net.onnx {DIMS} --at batch=1", "each of the dims"),
        (f"bench net.onnx {DIMS} --fill x=big", "LOW:HIGH"),
        ("run net.onnx x.npy", "no array was given for gain"),
        ("run net.onnx x=net.onnx gain=1", "not a whole .npy"),
        ("run net.onnx x.npy x=x.npy", "twice"),
        ("run net.onnx x.npy gain=1 -o y.csv", ".npz"),
        ("draw net.onnx -o graph.gif", ".svg"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(noxc, line, message):
    assert message in noxc(line, status=2).err
    assert message in noxc(f"{line} --json", status=2)["error"]


def test_options_that_an_artifact_would_ignore_are_refused(noxc):
    noxc(f"compile net.onnx {DIMS}")
    assert "--dtype cannot apply" in noxc("bench net.nox --dtype float16", status=2).err


@pytest.fixture
def dense(noxc):
    """`noxc`, in a folder that also holds dense.onnx and 12 rows for it."""
    write_model("dense.onnx", "dense (float[batch, 64] x) => (float[batch, 32] y) { [layer] y = MatMul(x, w) }")
    model, rng = onnx.load("dense.onnx"), np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((64, 32), np.float32), "w"))
    onnx.save(model, "dense.onnx")
    np.savez("rows.npz", x=rng.standard_normal((12, 64), np.float32))
    np.save("stack.npy", rng.standard_normal((5, 2, 64), np.float32))
    return noxc


def test_a_quantised_artifact_is_reported_and_verified_as_such(dense):
    start = "compile dense.onnx --dim batch=1:4 --quantize"
    report = dense(f"{start} static-int8 --calibration rows.npz stack.npy --json")["quantization_report"]
    assert report["samples"] == 3 + 5 and 0 < report["output_errors"]["y"] < 0.03
    assert "int4 in groups of 16, read by layer" in dense(f"{start} int4 --group-size 16").out
    assert "quantised to int4" in dense("inspect dense.nox").out
    verified = dense("verify dense.onnx dense.nox --group-size 16 --fill x=1 --json")
    w = torch.tensor(onnx.numpy_helper.to_array(onnx.load("dense.onnx").graph.initializer[0]))
    rounded = dequantised(nox.quantize(trace(lambda x: x @ w, (1, 64)), "int4", group_size=16), w)
    error = pytest.approx(float((rounded - w).sum(0).norm() / w.sum(0).norm()), rel=1e-3)
    assert verified["quantization"] == "int4" and [each["error"] for each in verified["points"]][:2] == [error, error]
    assert "quantised to int4" in dense("verify dense.onnx dense.nox --group-size 16 --tolerance 0.001", status=1).out
    assert "layer: named in skip" in dense(f"{start} int8 --skip layer").out


@pytest.mark.parametrize("scheme", ["int4", "static-int8 --calibration rows.npz"])
def test_verify_fails_for_a_quantised_artifact_that_is_a_quarter_off(dense, scheme):
    dense(f"compile dense.onnx --dim batch=1:4 --quantize {scheme}")
    options = scheme.partition(" ")[2]
    assert "agrees" in dense(f"verify dense.onnx dense.nox {options}").out
    model = onnx.load("dense.onnx")
    (weights,) = model.graph.initializer
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * np.float32(1.25), "w"))
    onnx.save(model, "dense.onnx")
    assert "from the quantised graph" in dense(f"verify dense.onnx dense.nox {options}", status=1).out
    if options:
        assert "give the --calibration" in dense("verify dense.onnx dense.nox", status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--quantize int5", "static-int8"),
        ("--quantize static-int8", "--calibration FILE.npz"),
        ("--calibration rows.npz", "only with --quantize"),
        ("--quantize static-int8 --calibration x.npy", "calibration sample 0"),
        ("--quantize static-int8 --calibration empty.npz", "it is empty"),
    ],
)
def test_bad_quantising_options_are_refused(dense, options, message):
    np.savez("empty.npz", x=np.zeros((0, 64), np.float32))
    assert message in dense(f"compile dense.onnx --dim batch=1:4 {options}", status=2).err


HALVES = """halves (bfloat16[n, 2] x, bfloat16[2] gain) => (bfloat16[n, 2] y) {
    a = Cast<to = 1>(x)  b = Cast<to = 1>(gain)  c = Mul(a, b)  y = Cast<to = 16>(c)
}"""


def test_bfloat16_is_read_from_floats_or_its_own_bytes(noxc):
    write_model("halves.onnx", HALVES)
    x = np.float32([[1.5, -3], [1.001, 2**100]])
    np.save("floats.npy", x)
    np.save("own.npy", x.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)))
    np.save("gain.npy", np.load("own.npy")[0])
    np.savez("both.npz", x=np.load("own.npy"), gain=np.float64([1.5, -3]))
    for given in ("floats.npy gain=1.5,-3", "x=own.npy gain.npy", "both.npz", "own.npy --constant gain=gain.npy"):
        assert "bfloat16[2, 2]" in noxc(f"run halves.onnx {given} -o y.npy --backend reference").out
        assert np.load("y.npy").tolist() == [[2.25, 9], [1.5, -3 * 2**100]]
    np.save("bits.npy", np.load("own.npy").view(np.uint16))
    assert "save it as float32" in noxc("run halves.onnx bits.npy gain.npy", status=2).err
    np.save("stack.npy", x[:, None])
    done = noxc("compile halves.onnx --dim n=1:1 --quantize int8 --calibration stack.npy --constant gain=2,2 --json")
    assert done["quantization_report"]["samples"] == 2


@pytest.mark.parametrize("options", ["", "--constant gain=0.3,2"])
def test_a_model_with_bfloat16_inputs_and_outputs_is_verified(noxc, options):
    write_model("halves.onnx", HALVES)
    points = noxc(f"verify halves.onnx --dim n=1:3 {options} --json")["points"]
    assert {(each["status"], each["error"]) for each in points} == {("same", 0)}
