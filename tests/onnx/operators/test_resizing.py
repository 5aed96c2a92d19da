import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import nox
from tests.onnx.operators.one_node import check, f32, fed, floats, i64, ints, load, model_of
from tests.onnx.support import assert_same, onnx_runtime, parse, results

POINTS = [{"h": 4, "w": 5}, {"h": 10, "w": 7}, {"h": 9, "w": 16}]
IMAGE = floats(1, 2, "h", "w")
ALIGNMENTS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def standard(inputs, **options):
    """The standard's own evaluator, which works in float64, so that ties fall where the definition puts them."""
    evaluator = ReferenceEvaluator(model_of("Resize", inputs, **options))
    return lambda x: evaluator.run(None, {"x0": x})


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_blending_follows_each_alignment(mode, alignment):
    check("Resize", [IMAGE, None, f32([1, 1, 1.5, 0.75])], POINTS, mode=mode, coordinate_transformation_mode=alignment)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("alignment", ["half_pixel", "asymmetric"])
def test_nearest_breaks_ties_as_asked(alignment, rounding):
    options = {"coordinate_transformation_mode": alignment, "nearest_mode": rounding}
    check("Resize", [IMAGE, None, f32([1, 1, 0.5, 2])], POINTS, **options)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialiasing_widens_with_a_symbolic_scale(mode, exclude_outside):
    inputs, options = [IMAGE, None, None, i64([3, 8])], {"mode": mode, "exclude_outside": exclude_outside}
    options |= {"antialias": 1, "axes": [2, 3]}
    check("Resize", inputs, POINTS, oracle=standard(inputs, **options), **options)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_the_aspect_ratio_is_kept_whichever_axis_decides(policy):
    options = {"mode": "linear", "axes": [3, 2], "keep_aspect_ratio_policy": policy}
    inputs = [IMAGE, None, None, i64([7, 6])]
    check("Resize", inputs, POINTS, oracle=standard(inputs, **options), **options)


@pytest.mark.parametrize("given", [f32, fed])
def test_a_crop_fills_what_lies_outside(given):
    inputs = [IMAGE, given([0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9]), None, i64([1, 2, 5, 4])]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check("Resize", inputs, POINTS, mode="linear", **options)


def test_an_axis_that_keeps_its_size_is_still_cropped():
    """The standard's formula has no exception for it, though ONNX Runtime copies such an axis."""
    inputs = [fed([0, 10, 20, 30, 40]), f32([0.25, 0.75]), None, i64([5])]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    check("Resize", inputs, oracle=lambda _: [f32([10, 15, 20, 25, 30])], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets_keep_their_own_positions(mode):
    check("Upsample", [IMAGE], POINTS, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check("Upsample", [IMAGE, f32([1, 1, 3, 2.5])], POINTS, opset=9, mode=mode)
    check("Resize", [IMAGE, f32([1, 1, 0.75, 1.5])], POINTS, opset=10, mode=mode)


def test_opset_11_gives_empty_tensors_for_unused_inputs():
    inputs = [IMAGE, f32([]), f32([]), i64([1, 2, 8, 4])]
    check(
        "Resize", inputs, POINTS, opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"
    )


def test_a_scale_need_not_be_a_binary_fraction():
    check("Resize", [IMAGE, None, f32([1, 1, 0.7, 1 / 3])], POINTS, mode="linear")


def test_the_extent_is_the_scale_times_the_old_one_in_float32():
    """1.3 makes 13 of 10, but 116 of 90."""
    check("Resize", [floats(1, 1, 90, "w"), None, f32([1, 1, 1.3, 1.3])], [{"w": 10}, {"w": 90}], mode="linear")


def test_scales_and_sizes_may_come_from_data():
    check("Resize", [IMAGE, None, fed([1.5, 0.5])], POINTS, axes=[2, 3], mode="linear", max_data_dim=32)
    check("Resize", [IMAGE, None, fed([1.5, 0.5])], POINTS, axes=[2, 3], mode="linear", antialias=1, max_data_dim=32)
    check("Resize", [IMAGE, None, None, fed([8, 4], np.int64)], POINTS, axes=[2, 3], mode="cubic", max_data_dim=32)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_asymmetric_positions_may_have_scales_from_data(mode):
    check("Upsample", [IMAGE, fed([1, 1, 2, 1.5])], POINTS, opset=9, mode=mode, max_data_dim=32)


def test_sizes_may_follow_the_shape_of_another_tensor():
    nodes = [
        helper.make_node("Shape", ["like"], ["sizes"]),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ]
    declared = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, (1, 2, *s)) for n, s in (("x", "hw"), ("like", "pq"))
    ]
    graph = helper.make_graph(nodes, "pyramid", declared, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=10)
    module, rng = nox.compile(nox.load_onnx(model, domain=dict.fromkeys("hwpq", (1, 20)))), np.random.default_rng(0)
    for source, target in [((3, 4), (7, 7)), ((20, 1), (6, 20)), ((5, 5), (5, 1))]:
        feeds = {"x": rng.random((1, 2, *source), np.float32), "like": np.zeros((1, 2, *target), np.float32)}
        np.testing.assert_allclose(module.run(feeds)["y"], onnx_runtime(model)(feeds)[0], atol=1e-5)


def test_integers_are_rounded_and_saturated():
    inputs = [ints(1, 1, "h", "w", high=255, dtype=np.uint8), None, f32([1, 1, 2, 1])]
    check("Resize", inputs, POINTS, oracle=standard(inputs, mode="cubic"), mode="cubic")


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [([], "either scales or sizes"), ([None, f32([2, 2])], "needs 4 scales"), ([None, f32([1, 1, 0, 1])], "positive")],
)
def test_bad_scales_are_refused(inputs, problem):
    with pytest.raises(nox.NoxError, match=problem):
        load(model_of("Resize", [IMAGE, *inputs]), POINTS)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_of_opset_16(mode, padding):
    inputs = [IMAGE, floats(1, "w", 3, 2, low=-1.6, high=1.6)]
    check("GridSample", inputs, POINTS, opset=16, mode=mode, padding_mode=padding)


def test_affine_grid_with_a_size_from_data():
    check("AffineGrid", [floats(2, 2, 3), fed([2, 1, 4, 5], np.int64)], opset=20, max_data_dim=8)


def test_a_scale_is_the_float32_that_it_is_and_sizes_are_exact():
    """In float32, 9 / 0.6 is a little less than 15."""
    options, x = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, np.arange(20, dtype="f")
    for parameters, pixel in (([f32([0.6])], 14), ([None, i64([12])], 15)):
        module = nox.compile(load(model_of("Resize", [floats(20), None, *parameters], **options)), backend="reference")
        assert module(x)["y0"][9] == pixel


@pytest.mark.parametrize("alignment", [*ALIGNMENTS, "tf_half_pixel_for_nn"])
def test_nearest_takes_the_pixels_of_onnx_runtime_at_any_scale(alignment):
    rng = np.random.default_rng(0)
    for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
        options = {"coordinate_transformation_mode": alignment, "nearest_mode": rounding}
        model = model_of("Resize", [floats("n"), None, floats(1)], **options)
        graph, oracle = load(model, [{"n": 10}, {"n": 60}], max_data_dim=200), onnx_runtime(model)
        module = nox.compile(graph, backend="c" if rounding == "floor" else "reference")
        for _ in range(25):
            feeds = {"x0": np.arange(rng.integers(10, 60), dtype="f"), "x2": f32([rng.integers(3, 60) / 20])}
            np.testing.assert_array_equal(module.run(feeds)["y0"], oracle(feeds)[0], err_msg=f"{rounding} {feeds}")


def test_opset_10_rounds_a_float32_position():
    check("Resize", [floats(1, 1, "h", "w"), f32([1, 1, 0.7, 1.2])], [{"h": 40, "w": 30}], opset=10)


@pytest.mark.parametrize("options", [{"mode": "nearest"}, {"mode": "linear"}, {"mode": "linear", "antialias": 1}])
def test_scales_that_change_no_extent_copy_the_input(options):
    check("Resize", [IMAGE, None, f32([1, 1, 1.2, 1.1])], [*POINTS, {"h": 4, "w": 16}], **options)


def test_the_edges_of_a_crop_are_float32():
    """As a float32, 0.7 is a little less than that, but ten times it is 7."""
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": "floor"}
    check("Resize", [floats(11), f32([0.7, 0.9]), None, i64([3])], **options)


@pytest.mark.parametrize("target", ["Identity(fixed)", "Cast<to = 1>(sizes)"])
def test_scales_of_a_target_over_the_shape_give_onnx_runtimes_size_within_a_bound(target):
    """In float32, `31 / w * w` falls short of 31 for some `w`."""
    model = parse(f"""m (float[1, 1, 2, w] x, float[1, 1, 2, t] like) => (y) <float[4] fixed = {{1, 1, 2, 31}}> {{
        sizes = Shape(like)  target = {target}  shape = Shape(x)  own = Cast<to = 1>(shape)  scales = Div(target, own)
        resized = Resize(x, "", scales)  y = Softmax(resized)
    }}""")
    graph = nox.load_onnx(model, domain={"w": (1, 64), "t": (1, 64)})
    assert nox.plan(graph).arena_bytes["cpu"] < 4096
    module, oracle, widths = nox.compile(graph, backend="reference"), onnx_runtime(model), set()
    for w in range(1, 65):
        feeds = {"x": np.arange(2 * w, dtype=np.float32).reshape(1, 1, 2, w), "like": np.zeros((1, 1, 2, 31), "f")}
        assert_same(results(module, **feeds), expected := oracle(feeds))
        widths.add(expected[0].shape[-1])
    assert widths == {30, 31}
