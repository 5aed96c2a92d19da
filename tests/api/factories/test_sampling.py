from tests.api.factories.twins import assert_like_torch, assert_refused, each

CASES = [
    f"T.grid_sample(image, T.stack([x, y], -1), {mode!r}, {padding})"
    for mode in ("nearest", "bilinear", "bicubic")
    for padding in ("'zeros', True", "'border', False", "'reflection', True")
]
CASES += [
    "T.affine_grid(T.stack([x[..., 0], y[..., 1]], 1), (n, 1, h, w), True)",
    "T.grid_sample(volume, T.affine_grid(image[:, :3, 0, :4], (n, 1, 2, m, 3), False), align_corners=False)",
]


@each(CASES)
def test_sampling_matches_torch(case):
    assert_like_torch([case])


def test_generated_code_samples_alike():
    assert_like_torch(CASES, "c")


def test_a_grid_needs_a_coordinate_for_each_axis():
    assert_refused("T.grid_sample(image, T.stack([x, y, x], -1))", "the grid does not fit")
