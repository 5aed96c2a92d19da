import numpy as np
import pytest

from tests.onnx.operators.one_node import Feed, check, f32, fed, floats, i64, ints, load, model_of, weights

BOXES = [{"b": 1, "n": 0}, {"b": 1, "n": 1}, {"b": 2, "n": 40}, {"b": 3, "n": 17}]
IMAGES = [{"h": 4, "w": 4, "r": 0}, {"h": 5, "w": 4, "r": 1}, {"h": 9, "w": 12, "r": 6}]


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("threshold", [None, f32([0.6]), fed([2.0])], ids=["all", "some", "none"])
def test_suppression_is_per_sample_and_class(centred, threshold):
    inputs = [floats("b", "n", 4, low=0.1), floats("b", 3, "n", low=0), i64([4]), fed([0.2]), threshold]
    check("NonMaxSuppression", inputs, BOXES, opset=10, center_point_box=centred)


def test_equal_scores_keep_the_earlier_box():
    inputs = [
        floats("b", "n", 4),
        ints("b", 2, "n", high=2, dtype=np.float32),
        fed([2**62], np.int64),
        f32([0.3]),
        f32([0]),
    ]
    check("NonMaxSuppression", inputs, BOXES)


def test_without_a_limit_nothing_is_selected():
    check("NonMaxSuppression", [floats("b", "n", 4), floats("b", 2, "n")], BOXES)


def test_a_known_limit_bounds_the_result():
    model = model_of("NonMaxSuppression", [floats(1, 5000, 4), floats(1, 2, 5000), i64([10])])
    assert load(model).outputs[0].max_size == 2 * 10 * 3 * 8


def regions(rng, shape, sizes):
    corner = rng.uniform(-4, 12, (shape[0], 2))
    return np.concatenate([corner, corner + rng.uniform(0.1, 25, corner.shape)], 1)


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 10},
        {"opset": 16, "sampling_ratio": 2},
        {"opset": 16, "sampling_ratio": 3, "coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 16, "mode": "max"},
    ],
    ids=str,
)
def test_roi_align_with_regions_that_leave_the_image(options):
    inputs = [floats(2, 3, "h", "w"), Feed(("r", 4), np.float32, regions), ints("r", high=1)]
    check("RoiAlign", inputs, IMAGES, output_height=2, output_width=3, spatial_scale=0.5, **options)


def test_deform_conv_with_groups_and_a_mask():
    offsets, mask = floats(2, 2 * 9 * 2, "h", "w", low=-2, high=2), floats(2, 2 * 9, "h", "w")
    inputs = [floats(2, 4, "h", "w"), weights(6, 2, 3, 3), offsets, weights(6), mask]
    check("DeformConv", inputs, IMAGES, group=2, offset_group=2, pads=[2, 1, 2, 1], dilations=[2, 1])


def test_col2im_adds_overlapping_blocks():
    inputs = [floats("w", 2 * 6, 3 * 6), i64([6, 7]), i64([2, 3])]
    check("Col2Im", inputs, IMAGES, strides=[2, 1], pads=[1, 0, 1, 1], dilations=[2, 1])


def test_max_unpool_lets_the_last_index_win():
    inputs = [floats(1, 2, "h", "w"), ints(1, 2, "h", "w", high=30)]
    check("MaxUnpool", inputs, IMAGES, opset=9, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 0])
